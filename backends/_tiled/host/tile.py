"""A tile, and the three of a call."""

from typing import NamedTuple


class Tile(NamedTuple):
    own: int  # rows that a program keeps
    step: int  # columns that it takes at a time
    warps: int
    stages: int
    tma: bool = False  # for Hopper only: on Blackwell, some drivers misencode small tensors
    registers: int = 0  # a cap for each thread, to fit more programs on a multiprocessor
    value_parts: int = 1  # programs that share a row's output, each computing all its scores
    planes: bool = False
    hopper: bool = False
    own_stages: int = 1
    tma_store: bool = False
    lagging: bool = False
    lean: bool = False
    second_stages: int = 0  # if fewer than `stages`
    adds_queries: bool = False


class Tiles(NamedTuple):
    forward: Tile
    query_grad: Tile
    key_grad: Tile
