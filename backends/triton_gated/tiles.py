"""The tiles of each kernel, from sweeps on Hopper. Other cards get those that fit."""

from typing import NamedTuple

import torch

from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine

from .._tiled.host.tiles import width_of
from .arguments import Variant

MOST_MEMBERS = 16  # more would leave too few programs
ROOMY = 160 * 1024  # bytes of shared memory for two stages of a portable scan
HOPPER_ROWS = 64
RELAY_TOKENS = 1024  # a shorter scan is over before a second program pays


class Kernels(NamedTuple):
    prepare: Variant
    square_features: Variant
    scan: Variant
    scan_both_ways: Variant
    within_chunks: Variant
    across_chunks: Variant
    by_feature: Variant
    hopper: bool = False  # for the two scans
    relay: bool = False  # two programs share each lane of its forward scan


def _states(call: Call) -> int:
    return (call.sequences or call.batch) * call.value_heads


def _variant(call: Call, machine: Machine) -> Variant:
    if (machine.sm or 0) < 80:
        precision, chunk = "ieee", 16
    elif call.dtype == torch.bfloat16:
        precision, chunk = "bf16", 64
    else:
        is_cut = call.dtype == torch.float16 or call.allow_tf32
        precision, chunk = "tf32" if is_cut else "tf32x3", 32
    per_feature, group = Feature.FEATURE_DECAY in call.features, call.value_heads // call.heads
    members = max(n for n in range(1, 2 if per_feature else MOST_MEMBERS + 1) if group % n == 0)
    dims, l2norm = (call.head_dim, call.value_dim), Feature.L2NORM in call.features
    return Variant(*dims, l2norm, per_feature, members, precision, chunk, *dims, warps=4, stages=1)


def _tiled(base: Variant, keys: int, values: int, **more: int | None) -> Variant:
    steps = min(keys, width_of(base.key_dim)), min(values, width_of(base.value_dim))
    return base._replace(key_step=steps[0], value_step=steps[1], **more)  # type: ignore[arg-type]


def for_steps(call: Call, machine: Machine, flipped: bool) -> Variant:
    base = _variant(call, machine)._replace(asserts=True, flipped=flipped, members=1)
    keys = width_of(call.head_dim)
    if flipped:
        return _tiled(base, keys, 8, warps=1)
    is_full = _states(call) >= machine.multiprocessors
    return _tiled(base, keys, 64 if is_full and keys <= 128 else 32)


def portable(call: Call, machine: Machine) -> Kernels:
    base, keys = _variant(call, machine), width_of(call.head_dim)
    side = base.chunk
    stages = 2 if machine.shared_memory >= ROOMY and keys <= 128 else 1
    if base.precision != "bf16":
        small, scan = _tiled(base, 32, 32), _tiled(base, keys, side)
        return Kernels(small, small, scan, scan, small, small, _tiled(base, 16, 32))
    # Three programs of `prepare` share a multiprocessor.
    prepare = _tiled(base, side if base.per_feature else 2 * side, side, registers=168)
    scan = _tiled(base, keys, side, stages=stages)
    return Kernels(
        prepare,
        _tiled(base, 2 * side, side, stages=2),
        scan,
        scan,
        # With some other tiles for these two, Triton 3.9 gets the gradient of the decay wrong.
        _tiled(base, 2 * side, 2 * side),
        _tiled(base, side, side, stages=2 if Feature.BETA in call.features else 3),
        _tiled(base, side // 2, side, stages=2),
    )


def choose(call: Call, machine: Machine) -> Kernels:
    """`portable`, with the scans for Hopper where they can run."""
    kernels, keys = portable(call, machine), width_of(call.head_dim)
    is_too_wide = keys > 128 and kernels.scan.per_feature and Feature.BETA in call.features
    if machine.sm != 90 or call.dtype != torch.bfloat16 or is_too_wide:
        return kernels
    one = kernels.scan._replace(key_step=max(keys, HOPPER_ROWS), value_step=HOPPER_ROWS, stages=2)
    lanes = _states(call) * -(-call.value_dim // HOPPER_ROWS)

    def scan(programs: int) -> Variant:
        if programs > machine.multiprocessors and keys <= 128 and call.value_dim > HOPPER_ROWS:
            return one._replace(value_step=2 * HOPPER_ROWS, registers=168)
        # With fewer registers two programs share a multiprocessor, if their stages are small.
        is_small = keys <= 64 or (keys == 128 and Feature.BETA not in call.features)
        return one._replace(registers=128 if is_small else 144 if keys == 128 else 160)

    relay = 2 * lanes <= machine.multiprocessors and (call.max_q or call.q_len) >= RELAY_TOKENS
    return kernels._replace(
        scan=scan(lanes), scan_both_ways=scan(2 * lanes), hopper=True, relay=relay
    )
