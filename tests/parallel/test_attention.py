"""`parallel.attention` in real processes, against the float64 formula."""

import dataclasses
import functools
import itertools
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd.profiler import profile
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from attn_dispatch import parallel
from attn_dispatch.parallel.rehearse import Rehearsal
from tests.oracle import assert_gated_matches, assert_matches
from tests.parallel import calls
from tests.parallel.calls import on_shards
from tests.problems import qkv

STRATEGIES = ["ring", "all_to_all"]


def matches(table, name, strategy):
    tensors, options = getattr(calls, table)[name]()
    check = assert_gated_matches if table == "GATED" else assert_matches
    check(functools.partial(on_shards, strategy=strategy), *tensors, **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", calls.FOR_BOTH)
def test_softmax_matches_the_formula(world, name, strategy):
    world.run(matches, "FOR_BOTH", name, strategy)


@pytest.mark.parametrize("name", calls.FOR_ALL_TO_ALL)
def test_auto_serves_what_a_ring_cannot(world, name):
    world.run(matches, "FOR_ALL_TO_ALL", name, "auto")


@pytest.mark.parametrize("name", calls.LINEAR)
def test_linear_matches_the_formula(world, name):
    world.run(matches, "LINEAR", name, "auto")


@pytest.mark.parametrize("name", calls.GATED)
def test_gated_matches_the_formula(worlds, name):
    for size in (1, 2, 3, 4) if name == "gdn" else (4 if "rows" in name else 3,):
        worlds[size].run(matches, "GATED", name, "auto")


@torch.no_grad()
def gated_in_place():
    tensors, options = calls.gated(dtype=torch.float32, **calls.STATES)()
    output, final = ad.attention(*tensors, **options)
    options["linear"] = linear = dataclasses.replace(options["linear"], in_place=True)
    found, _ = on_shards(*tensors, unchecked_length=37, **options)
    torch.testing.assert_close((found, linear.state), (output, final))


def test_a_gated_state_is_written_in_place(worlds):
    worlds[2].run(gated_in_place)


def gated_traffic(length, beta):
    tensors, options = calls.gated(length, beta=beta)()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as trades:
        linear = options["linear"]
        gates = [x if x is None else parallel.shard(x, dim=2) for x in (linear.decay, linear.beta)]
        own = options | {"linear": ad.Gated(*gates), "unchecked_length": length}
        parallel.attention(*map(parallel.shard, tensors), **own)
    (trade,) = trades.call_args_list  # so no rank waits for the one before it
    return trade.args[1].nbytes * 2 // 3, parallel.explain(*tensors, ranks=3, **options).note


@pytest.mark.parametrize(("beta", "columns"), [(True, 6 + 8), (False, 6 + 1)])
def test_gated_ranks_meet_once_and_send_as_much_for_any_length(worlds, beta, columns):
    for length in (12, 50):
        for sent, note in worlds[3].run(gated_traffic, length, beta):
            assert sent == 2 * 2 * (2 * 4 * 8 * columns) * 8 and f" {sent:,} by state" in note


def like_one_process(strategy):
    def gradients(function, tensors, **options):
        leaves = [x.detach().requires_grad_() for x in tensors]
        output = function(*leaves, is_causal=True, **options)
        return output, *torch.autograd.grad(output.square().sum(), leaves)

    def checkpointed(*tensors, **options):
        return checkpoint(on_shards, *tensors, use_reentrant=False, **options)

    def normal(*shapes):
        return [torch.randn(shape, dtype=torch.float64) for shape in shapes]

    broadcast = normal((2, 3, 4, 13, 8), (1, 3, 1, 13, 8), (3, 4, 13, 6))
    unbatched = normal(*[(4, 13, 8)] * 3)
    for function, tensors in [
        (on_shards, broadcast),
        (on_shards, unbatched),
        (checkpointed, unbatched),
    ]:
        found = gradients(function, tensors, strategy=strategy)
        torch.testing.assert_close(found, gradients(ad.attention, tensors))
    tensors = qkv((1, 4, 13, 8))
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(on_shards, tensors, strategy=strategy)
        torch.testing.assert_close(found, gradients(ad.attention, tensors), atol=0.1, rtol=0.03)
    with torch.inference_mode():
        found = on_shards(*tensors, strategy=strategy, unchecked_length=13)
        torch.testing.assert_close(found, ad.attention(*tensors))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_broadcasting_checkpoints_autocast_and_inference_mode(worlds, strategy):
    worlds[3].run(like_one_process, strategy)


def in_groups():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("context", "data"))
    trio = dist.new_group([1, 2, 3])
    for group, strategy in itertools.product([mesh["context"], trio], STRATEGIES):
        torch.manual_seed(mesh.get_local_rank("data") if group is not trio else 0)
        run = functools.partial(on_shards, group=group, strategy=strategy)
        if group is trio and dist.get_rank() == 0:
            with pytest.raises(ValueError, match="rank 0 is not a member"):
                run(*qkv())
        else:
            assert_matches(run, *qkv((1, 4, 19, 8)), is_causal=True)
    with pytest.raises(ValueError, match=r"such as mesh\['data'\]"):
        parallel.shard(torch.zeros(4, 4), group=mesh)


def test_a_group_is_a_mesh_dimension_or_some_of_the_ranks(worlds):
    worlds[4].run(in_groups)


def dropout_is_unbiased():
    query, key, _ = qkv((1, 4, 256, 8))
    output = on_shards(query, key, torch.ones_like(key), dropout_p=0.5)
    assert output.mean().item() == pytest.approx(1, abs=0.02) and output.std() > 0.05


def test_dropout(worlds):
    worlds[2].run(dropout_is_unbiased)


def compiled():
    def layer(*shards):
        return parallel.attention(*shards, is_causal=True).tanh()

    shards = [parallel.shard(x) for x in qkv((1, 4, 19, 8))]
    torch.testing.assert_close(torch.compile(layer, backend="eager")(*shards), layer(*shards))


def test_it_runs_inside_compiled_code(worlds):
    worlds[2].run(compiled)


def recorded():
    shards = [parallel.shard(x).requires_grad_() for x in qkv((1, 2, 23, 8))]
    logger = logging.getLogger("attn_dispatch")
    with mock.patch.object(logger, "info") as info, mock.patch.object(logger, "isEnabledFor"):
        with ad.record() as decisions, ad.use_backend("naive"):
            outputs = [parallel.attention(*shards) for _ in range(2)]
        with ad.record() as later:
            outputs[0].sum().backward()
    assert sum(call.args[1].startswith("chose ring") for call in info.call_args_list) == 1
    assert {decision.chosen for decision in later} == {"naive"}
    assert decisions[0].rejected["all_to_all"][0].code == "heads"
    return [decision.chosen for decision in decisions]


def test_the_strategy_is_recorded_and_logged_and_a_forced_backend_holds(worlds):
    assert worlds[3].run(recorded) == [["ring", "naive", "naive", "naive"] * 2] * 3


def traffic(length, options):
    """Bytes of floats that this rank sends to each other one. The ranks agree in integers."""
    shards = [parallel.shard(x) for x in qkv((1, 8, length, 8), kv_heads=2)]
    with (
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as trades,
    ):
        # Unchecked, so that the few bytes by which ranks compare their calls are left out.
        parallel.attention(
            *shards, is_causal=True, enable_gqa=True, unchecked_length=length, **options
        )
    sent = [0] * dist.get_world_size()
    for batch in batches.call_args_list:
        for operation in batch.args[0]:
            sent[operation.group_peer] += operation.tensor.nbytes * (operation.op is dist.isend)
    for trade in trades.call_args_list:
        _, rows, _, counts = trade.args
        for peer, count in enumerate(counts):
            sent[peer] += rows[:count].nbytes * (peer != dist.get_rank()) * rows.is_floating_point()
    return sent


@pytest.mark.parametrize(
    "options", [*({"strategy": s} for s in STRATEGIES), {"linear": ad.Linear()}]
)
def test_the_bytes_that_a_decision_states_are_those_sent(world, options):
    most = max(map(sum, world.run(traffic, 101, options)))
    tensors = qkv((1, 8, 101, 8), kv_heads=2)
    decision = parallel.explain(
        *tensors, is_causal=True, enable_gqa=True, ranks=world.size, **options
    )
    assert f" {most:,} by {decision.chosen}" in decision.note


def test_linear_attention_sends_as_much_for_any_length(worlds):
    options = {"linear": ad.Linear(), "strategy": "ring"}
    two_states = 2 * 2 * 8 * (8 + 1) * 4
    for length in (16, 1000):
        assert worlds[2].run(traffic, length, options) == [[0, two_states], [two_states, 0]]


def test_a_window_sends_its_neighbours_only_the_rows_that_they_see(worlds):
    rows = 5 * 2 * 16 * 4
    assert worlds[4].run(traffic, 128, {"strategy": "ring", "window": (5, 0)}) == [
        [0, rows, 0, 0], [rows, 0, rows, 0], [0, rows, 0, rows], [0, 0, rows, 0],
    ]  # fmt: skip


def peak_bytes(options):
    """The most that the allocator holds for one training step, its inputs included."""
    length = 1536 // dist.get_world_size()

    def step():
        shards = qkv((1, 12, length, 32), requires_grad=True)
        parallel.attention(*shards, is_causal=True, **options).sum().backward()

    # The profiler would miss what gloo's own threads free, so they get buffers that last.
    buffers, trade = torch.empty(2, 2**20), dist.all_to_all_single

    def staged(result, rows, *counts, group):
        ours = [b[: x.numel()].view_as(x) for b, x in zip(buffers, (result, rows), strict=True)]
        trade(ours[0], ours[1].copy_(rows), *counts, group=group)
        result.copy_(ours[0])

    step()
    with mock.patch.object(dist, "all_to_all_single", staged):
        return most_bytes_held(step)


def most_bytes_held(step):
    with profile(profile_memory=True) as session:
        step()
    events = [e for e in session.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize(
    "options", [*({"strategy": s} for s in STRATEGIES), {"linear": ad.Linear()}]
)
def test_memory_falls_as_one_over_the_ranks(worlds, options):
    peaks = {size: max(worlds[size].run(peak_bytes, options)) for size in (2, 3, 4)}
    print(options, peaks)
    assert peaks[2] > 8 * 12 * 768 * 32 * 4  # the inputs, the output and their gradients
    # On two ranks a ring has one hop, and so fewer buffers in flight than it ever needs later.
    base = 3 if options.get("strategy") == "ring" else 2
    for size in range(base + 1, 5):
        assert peaks[size] < 1.15 * peaks[base] * base / size
    assert peaks[3] < peaks[2]


def test_a_longer_ring_needs_no_more_buffers():
    def peak(ranks):
        rehearsal = Rehearsal(qkv((1, 12, 1536, 32)), ranks, backward=True, is_causal=True)
        rehearsal.run_one_rank()
        return most_bytes_held(rehearsal.run_one_rank)

    assert peak(16) < 1.05 * peak(4) / 4
