"""Device code: rows held as a tuple of tiles, side by side, so that 576 columns are not 1,024."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.constexpr_function
def _count(dim: int, part: int) -> int:
    return -(-dim // part)


@triton.constexpr_function
def _width(held: int, part: int, index: int) -> int:
    return min(part, max(16, 1 << (held - index * part - 1).bit_length()))


@triton.jit
def zeros(ROWS: tl.constexpr, DIM: tl.constexpr, HELD: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for index in tl.static_range(_count(DIM, C.part)):
        parts += (tl.zeros([ROWS, _width(HELD, C.part, index)], tl.float32),)
    return parts


@triton.jit
def load(
    rows: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, HELD: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """The parts of a row of HELD that cover DIM columns. What does not exist reads as zero."""
    parts: tl.tuple = ()
    for index in tl.static_range(_count(DIM, C.part)):
        cells, wanted = _cells(rows, exists, index * C.part, _width(HELD, C.part, index), DIM)
        parts += (tl.load(cells, wanted, 0.0),)
    return parts


@triton.jit
def leading(parts: tl.tuple, DIM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    kept: tl.tuple = ()
    for index in tl.static_range(_count(DIM, C.part)):
        kept += (parts[index],)
    return kept


@triton.jit
def scaled(parts: tl.tuple, factor: tl.tensor) -> tl.tuple:
    found: tl.tuple = ()
    for index in tl.static_range(len(parts)):
        found += (parts[index] * factor,)
    return found


@triton.jit
def store(
    rows: tl.tensor, exists: tl.tensor, parts: tl.tuple, DIM: tl.constexpr, C: tl.constexpr
) -> None:
    for index in tl.static_range(len(parts)):
        cells, wanted = _cells(rows, exists, index * C.part, parts[index].shape[1], DIM)
        tl.store(cells, parts[index].to(rows.dtype.element_ty), wanted)


@triton.jit
def add_to(
    rows: tl.tensor, exists: tl.tensor, tile: tl.tensor, FIRST: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Add one part, whose first column is FIRST, to rows that other programs add to as well."""
    cells, wanted = _cells(rows, exists, FIRST, tile.shape[1], DIM)
    tl.atomic_add(cells, tile, wanted, sem="relaxed")


@triton.jit
def inner_products(left: tl.tuple, right: tl.tuple, step: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """left @ right.T. `step` is any number that is not negative, and not known to the compiler."""
    products = tl.zeros([left[0].shape[0], right[0].shape[0]], tl.float32)
    for index in tl.static_range(len(left)):
        products = tl.dot(left[index], right[index].T, products, input_precision=C.precision)
        # Never taken. Where Triton sees one product feed another, it has both warp groups compute
        # all 64 rows. Behind a branch, each takes half of the columns.
        if C.halves and step < 0:
            products *= 2
    return products


@triton.jit
def add_products(totals: tl.tuple, tile: tl.tensor, right: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """totals + tile @ right, for a float32 tile."""
    left = tile.to(right[0].dtype)
    found: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        found += (tl.dot(left, right[index], totals[index], input_precision=C.precision),)
    return found


@triton.jit
def _cells(
    rows: tl.tensor, exists: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    wanted = tl.broadcast_to(exists[:, None], (exists.shape[0], WIDTH))
    if FIRST + WIDTH > DIM:
        wanted &= columns < DIM
    return rows[:, None] + columns, wanted
