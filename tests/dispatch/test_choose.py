"""Measuring, checking and falling back."""

import gc
import tracemalloc

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attn_dispatch as ad
from attn_dispatch.dispatch import measure, plans
from tests.oracle import formula
from tests.plugins import chosen, only, plugin
from tests.problems import qkv

pytestmark = pytest.mark.usefixtures("empty_cache")


def boaster_and_worker(**settings):
    """The first has the better estimate, and the second is faster."""
    calls = plugin("boaster", guess=1e-6, delay=0.05), plugin("worker", guess=2e-6)
    only("boaster", "worker", **settings)
    return calls


def test_measurement_beats_the_estimate_and_is_paid_for_once():
    boaster, _ = boaster_and_worker()
    with ad.record() as decisions:
        ad.attention(*qkv())
    assert (decisions[0].chosen, decisions[0].because) == ("worker", "measured")
    boaster.clear()
    assert chosen(*qkv(kv_len=15)) == "worker"
    only("boaster", "worker")  # forgets all that is not on disk
    assert chosen(*qkv()) == ad.explain(*qkv()).chosen == "worker"
    assert not boaster


def test_stored_uses_old_figures_only_and_off_uses_none():
    boaster_and_worker(tune="stored")
    assert chosen(*qkv()) == "boaster"
    for tune, winner in (("auto", "worker"), ("stored", "worker"), ("off", "boaster")):
        only("boaster", "worker", tune=tune)
        assert chosen(*qkv()) == winner


def test_a_candidate_far_behind_by_estimate_is_never_run():
    calls = plugin("distant", guess=100.0)
    ad.attention(*qkv())
    assert not calls


@pytest.mark.parametrize("tune", ["auto", "off"])
def test_the_reference_is_the_last_resort_and_is_never_timed(tune, monkeypatch):
    plugin("modest", guess=100.0)
    plugin("humble", guess=200.0)
    only("modest", "humble", "naive", tune=tune)
    timed = []
    monkeypatch.setattr(
        measure, "race", lambda steps, _: timed.extend(steps) or dict.fromkeys(steps, 1.0)
    )
    assert chosen(*qkv()) != "naive"
    assert list(ad.explain(*qkv()).eligible)[-1] == "naive"
    assert timed == (["modest", "humble"] if tune == "auto" else [])


def test_deterministic_mode_goes_by_estimate_among_deterministic_backends():
    plugin("racy", features=set())
    plugin("boaster", guess=1e-6, delay=0.05)
    plugin("worker", guess=2e-6)
    torch.use_deterministic_algorithms(True)
    try:
        assert chosen(*qkv()) == "boaster"
    finally:
        torch.use_deterministic_algorithms(False)


def rivals(device):
    """Make sure that there is something to measure: on a GPU, torch's kernels are."""
    if device == "cpu":
        plugin("first")
        plugin("second")


def test_measuring_leaves_no_trace(device):
    tensors = qkv((1, 2, 128, 64), device=device, dtype=torch.bfloat16, requires_grad=True)
    copies = [x.detach().clone() for x in tensors]
    rivals(device)

    def observe():
        packed = []
        torch.manual_seed(1)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: packed.append(1) or x, lambda x: x
        )
        with hooks, FlopCounterMode(display=False) as counter, ad.record() as decisions:
            output = ad.attention(*tensors, dropout_p=0.25)
        assert [decision.because for decision in decisions] == ["measured"]
        return output, torch.rand(4, device=device), len(packed), counter.get_total_flops()

    torch.testing.assert_close(observe(), observe(), atol=0, rtol=0)
    assert all(x.grad is None and torch.equal(x, y) for x, y in zip(tensors, copies, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_measuring_inside_a_checkpoint_with_dropout(device, reentrant):
    rivals(device)
    query, key, _ = qkv((1, 2, 128, 64), kv_len=64, device=device, dtype=torch.bfloat16)
    value = torch.eye(64).to(query).repeat(1, 2, 1, 1).requires_grad_()
    weights = checkpoint(ad.attention, query, key, value, None, 0.25, use_reentrant=reentrant)
    weights.sum().backward()
    torch.testing.assert_close(value.grad[..., 0], weights.sum(2), atol=0.02, rtol=0.02)


def test_a_backend_that_plans_each_shape_gets_two_of_a_bucket():
    plugin("planner", plans_per_shape=True)
    only("planner", "naive", tune="off")
    names = [chosen(*qkv((1, 2, length, 8))) for length in (33, 34, 35, 33, 36, 65)]
    assert names == ["planner", "planner", "naive", "planner", "naive", "planner"]
    assert ad.explain(*qkv((1, 2, 37, 8))).rejected["planner"][0].code == "setup"


def crash(call, outputs):
    raise RuntimeError("no kernel image is available")


def wrong_output(call, outputs):
    return outputs._replace(output=outputs.output * 1.1)


def wrong_gradient(call, outputs):
    return outputs._replace(output=2 * outputs.output - outputs.output.detach())


def crash_when_long(call, outputs):
    return crash(call, outputs) if call.q_len > 256 else None


FAULTS = [
    (crash, "no kernel image"),
    (wrong_output, "output disagrees"),
    (wrong_gradient, "query gradient disagrees"),
    (crash_when_long, "no kernel image"),
]


@pytest.mark.parametrize("tune", ["auto", "off"])
@pytest.mark.parametrize(("effect", "cause"), FAULTS)
def test_a_faulty_backend_is_set_aside_with_one_warning(effect, cause, tune, caplog):
    plugin("faulty", effect=effect)
    plugin("sound", guess=2e-9)
    ad.configure(tune=tune)
    tensors = qkv((1, 1, 300, 8), requires_grad=True)
    for causal in (False, False, True):
        found = ad.attention(*tensors, is_causal=causal)
        torch.testing.assert_close(found, formula(*tensors, is_causal=causal))
    assert len(caplog.messages) == 1 and cause in caplog.text and "faulty" in caplog.text
    (reason,) = ad.explain(*tensors).rejected["faulty"]
    assert reason.code == "failed" and cause in reason.got


@pytest.mark.parametrize(("effect", "cause"), FAULTS)
def test_a_forced_backends_error_is_raised_and_so_is_any_in_strict_mode(effect, cause):
    plugin("faulty", effect=effect)
    tensors = qkv((1, 1, 300, 8), requires_grad=True)
    with pytest.raises(RuntimeError, match=cause):
        ad.attention(*tensors, backend=("faulty", "naive"))
    ad.configure(strict=True)
    with pytest.raises(RuntimeError, match=cause):
        ad.attention(*tensors)


def test_running_out_of_memory_is_not_held_against_a_backend():
    full = []

    def exhaust(call, outputs):
        if full:
            raise torch.OutOfMemoryError("CUDA out of memory")

    plugin("hungry", effect=exhaust)
    ad.configure(tune="off")
    assert chosen(*qkv()) == "hungry"
    full.append(True)
    with pytest.raises(torch.OutOfMemoryError):
        ad.attention(*qkv())
    full.clear()
    assert chosen(*qkv()) == "hungry"


def test_ever_new_lengths_leave_memory_bounded(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 64)
    plugin("idle", plans_per_shape=True)
    only("idle", "naive", tune="off")
    keys, query = torch.zeros(1, 1, 4096, 1), torch.zeros(1, 1, 1, 1)

    def held_after(lengths):
        for length in lengths:
            ad.attention(query, keys[:, :, :length], keys[:, :, :length])
        assert 0 < len(plans.plans) <= 64
        plans.plans.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(range(2100, 2400)), held_after(range(2400, 2900))
    finally:
        tracemalloc.stop()
    assert late - early < 150_000


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_capture_in_a_cuda_graph(warm):
    tensors = qkv((1, 2, 128, 64), device="cuda", dtype=torch.bfloat16)
    ad.attention(*tensors, backend=None if warm else "naive")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = ad.attention(*tensors)
    tensors[0].normal_()
    graph.replay()
    torch.testing.assert_close(
        output.float(), formula(*(x.float() for x in tensors)), atol=0.02, rtol=0
    )


def test_a_candidate_whose_early_turns_were_disturbed_can_still_win(monkeypatch):
    turns = iter([0.03, 0.03, 0.03])  # and then the device is free

    def sample(step, repeats, device):
        return step() + next(turns, 0)

    monkeypatch.setattr(measure, "sample", sample)
    seconds = measure.race({"quick": lambda: 1e-4, "slow": lambda: 3e-4}, torch.device("cpu"))
    assert seconds == {"quick": 1e-4, "slow": 3e-4}
