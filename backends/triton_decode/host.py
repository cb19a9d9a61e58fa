"""From tensors to one launch of the decode kernel."""

import functools
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.contract import flat, picks
from attn_dispatch.contract.backend import Inputs, Outputs, Runner
from attn_dispatch.contract.call import SCALES, Call
from attn_dispatch.contract.machine import Machine, machine_of
from attn_dispatch.contract.program import is_operand
from attn_dispatch.contract.strides import rows_like

from .._runtime import launch
from .._runtime.launch import View, view
from .._runtime.replay import Body, Recordings
from .._tiled.arguments import scoring_of
from .._tiled.functions import captured, generate
from .._tiled.host.lengths import assert_lengths
from .._tiled.host.readable import by_sequence_and_head, with_plain_rows
from .._tiled.latent.plan import serves
from . import latent
from .arguments import Cache, Options
from .kernel import decode
from .plan import DecodePlan, plan_for, rows_of
from .tiles import may_be_latent


def runner_for(call: Call, device: torch.device) -> Runner:
    """Neither a `Call` nor a recording knows whose memory a value is, so each run looks."""
    machine, looks = machine_of(device), may_be_latent(call)
    apart, shared = Recordings(), Recordings()

    def run(x: Inputs) -> Outputs:
        is_latent = looks and picks.is_latent(x)
        recordings = shared if is_latent else apart
        found = recordings.run(given := _tensors_of(x))
        if found is None:
            tensors = _readable(call, given, is_latent)

            def run_with(gluon: bool) -> Any:
                return launch.run(recordings, tensors, _body(call, machine, x, is_latent, gluon))

            gluon = is_latent and serves(call, machine, rows_of(call))
            found = launch.stepping_down(run_with, gluon, False)
        return Outputs(*found)

    return run


def compile_ahead(call: Call, x: Inputs) -> list[Future[Any]]:
    machine, is_latent = machine_of(x.query.device), may_be_latent(call) and picks.is_latent(x)
    body = _body(call, machine, x, is_latent, is_latent and serves(call, machine, rows_of(call)))
    return launch.compile_ahead(_readable(call, _tensors_of(x), is_latent), body)


def _tensors_of(x: Inputs) -> flat.Tensors:
    query, key, value, mask, bias, _, seqlens, slopes, sinks, _, extras = x
    usual = (query, key, value, mask, bias, slopes, sinks, *flat.seqlens_tensors(seqlens))
    if not extras:
        return usual
    return *usual, *map(extras.get, SCALES), *captured.operands_of(extras).values()


def _readable(call: Call, tensors: Any, is_latent: bool) -> flat.Tensors:
    query, key, value, *rest = tensors
    key = with_plain_rows(key)
    value = key[..., : call.value_dim] if is_latent else with_plain_rows(value)
    return with_plain_rows(query), key, value, *rest


def _body(call: Call, machine: Machine, x: Inputs, is_latent: bool, gluon: bool) -> Body:
    plan = plan_for(call, machine, is_latent, gluon)
    return functools.partial(_attend, call, plan, gluon, [*filter(is_operand, x.extras)])


def _attend(
    call: Call,
    plan: DecodePlan,
    gluon: bool,
    names: list[str],  # of the functions' operands, which end `rest`
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    *rest: Any,
) -> flat.Tensors:
    variant, sizes, programs, slots = plan
    seqlens, scales = rest[:3], map(by_sequence_and_head, rest[3:5] or (None, None))
    operands = dict(zip(names, rest[5:], strict=True))
    read = captured.for_forward(call, operands, query)
    variant = variant._replace(
        mask_mod=call.mask_mod and generate.mask(generate.typed(call.mask_mod, operands)),
        score_mod=call.score_mod and generate.score(generate.typed(call.score_mod, operands)),
    )
    rows = (call.batch, call.heads, call.q_len)
    output = rows_like(query, call.value_dim)
    lse = query.new_empty(rows, dtype=torch.float32) if call.return_lse else None
    if call.seqlens:
        assert_lengths(call, seqlens, len(key))
    first, second, third = seqlens
    cache = Cache(second, None, third, first, len(key)) if call.page_size else Cache(first, second)
    added = (None if each is None else launch.strided(each) for each in (mask, bias))
    options = Options._make((scoring_of(call, slopes, read), *added, sinks, *scales))
    if gluon:
        latent.attend(call, plan, view(query), view(key), cache, options, output, lse)
        return output, lse
    scratch = query.new_empty(call.kv_heads * slots * variant.slot_size, dtype=torch.float32)
    launch.launch(
        *(decode, (programs, 1, 1), variant, view(query), view(key), view(value), view(output)),
        *(lse, View(scratch, 0, slots * variant.slot_size, 0), cache, options, sizes),
    )
    captured.assert_indices(read)
    return output, lse
