"""A repair that writes a `mask_mod` out as a dense mask, for kernels that skip its hidden tiles."""

import math

import torch
from torch import Tensor

from attn_dispatch.contract import geometry
from attn_dispatch.contract.backend import Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call, Shape
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.program import is_operand, parse
from attn_dispatch.contract.requirements import Rule
from attn_dispatch.options.seqlens import KVLengths

from . import programs
from .listed import refuse_unlisted
from .repairs import Inner
from .strips import sequences_of

MOST_PAIRS = 2**28  # a byte each, and kept for the backward pass
SLICE_PAIRS = 2**24


def _own_shape(call: Call) -> Shape:
    """1 along what the function does not depend on."""
    assert call.mask_mod
    program = parse(call.mask_mod)
    return (
        call.batch if program.uses("b") or call.seqlens else 1,
        call.heads if program.uses("h") else 1,
        call.q_len if program.uses("p") or call.packed_queries else 1,
        call.kv_len,
    )


def _mask_shape(call: Call) -> Shape:
    shape = _own_shape(call)
    return tuple(map(max, shape, call.mask_shape or shape))


def _too_many_pairs(call: Call, _: Machine) -> int:
    pairs = math.prod(_mask_shape(call)) if call.mask_mod else 0
    return pairs if pairs > MOST_PAIRS else 0


MASK_MOD_FITS = Rule("seqlen", "a mask_mod whose mask has at most 2^28 elements", _too_many_pairs)


def seconds_to_write(call: Call, machine: Machine) -> float:
    """Each step on both queries and keys reads and writes a grid."""
    if not call.mask_mod:
        return 0.0
    program, pairs = parse(call.mask_mod), math.prod(_own_shape(call))
    grids = (step for step in program.steps if {"p", "j"} <= program.depends[step.name])
    moved = pairs * (2 + sum(2 * (step.dtype or torch.float32).itemsize for step in grids))
    launches = 20 + (8 + len(program.steps)) * math.ceil(pairs / SLICE_PAIRS)
    return moved / machine.bandwidth + launches * machine.launch


def write_mask_mod(call: Call, inner: Inner) -> Runner:
    if not call.mask_mod:
        return inner(call)
    positional = call.band != (None, None) or call.has_alibi
    masked = call.but(
        mask_mod=None,
        mask_shape=_mask_shape(call),
        align=call.align if positional else "top_left",
        operands=tuple(entry for entry in call.operands if not is_operand(entry[0])),
    )
    refuse_unlisted(masked, "write_mask_mod")
    run = inner(masked)

    def with_mask(x: Inputs) -> Outputs:
        mask = _written(call, x)
        extras = {name: t for name, t in x.extras.items() if not is_operand(name)}
        return run(x._replace(mask=mask if x.mask is None else mask & x.mask, extras=extras))

    return with_mask


def _written(call: Call, x: Inputs) -> Tensor:
    """Where a query and a key are of different sequences, it holds anything."""
    assert call.mask_mod
    program, shape, device = parse(call.mask_mod), _own_shape(call), x.query.device
    entries, heads, rows, keys = (torch.arange(size, device=device) for size in shape)
    sequences = sequences_of(call, x)
    mask = torch.empty(shape, dtype=torch.bool, device=device)
    step = max(1, SLICE_PAIRS // (shape[0] * shape[1] * shape[3]))
    for top in range(0, shape[2], step):
        row, sequence = rows[top : top + step], entries[:, None]
        if x.seqlens and not isinstance(x.seqlens, KVLengths) and x.seqlens.cu_q is not None:
            sequence = geometry.sequence_of(row, x.seqlens.cu_q)[0][None]
        own = sequences.at(sequence[:, None, :, None])
        p, j = own.p(row[:, None] - own.row), own.j(keys - own.origin)
        given = {"b": own.number, "h": heads.view(1, -1, 1, 1), "p": p, "j": j}
        mask[:, :, top : top + step] = programs.evaluate(program, given, x.extras)
    return mask
