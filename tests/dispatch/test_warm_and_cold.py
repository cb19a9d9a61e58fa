"""What a process remembers changes its speed, and nothing that it chooses, computes or refuses."""

import contextlib
import random

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract import registry
from attn_dispatch.contract.machine import imagined, machine_of
from attn_dispatch.contract.requirements import Rule
from attn_dispatch.dispatch import plans
from attn_dispatch.dispatch.shortlist import Shortlists
from attn_dispatch.frontend import arrange, frame
from tests.plugins import chosen, only, plugin
from tests.problems import qkv, random_problem, serving_problem

LENGTHS = (0, 1, 2, 15, 16, 17, 64, 65, 127, 128, 192, 4160, 70_000, 2**22, 2**29)


def resized(call, rng):
    q_len, kv_len = rng.choice(LENGTHS), rng.choice(LENGTHS)
    batch = rng.choice([1, 3, 70_000])
    sizes = {"batch": batch, "q_len": q_len, "kv_len": q_len if call.square else kv_len}
    if call.seqlens:
        sizes |= {"sequences": batch, "max_q": q_len, "max_k": sizes["kv_len"]}
    return call.resized(**sizes)


@pytest.mark.any_torch
@pytest.mark.parametrize("gpu", [None, "sm75", "sm90", "sm100"])
def test_a_shortlist_agrees_with_the_requirements_at_every_size(gpu, monkeypatch):
    monkeypatch.setattr("attn_dispatch.contract.requirements.installed", lambda _: "99.0")
    machine = imagined(gpu) if gpu else machine_of(torch.device("cpu"))
    shortlists, rng, found = Shortlists(machine), random.Random(0), set()
    for seed in range(50):
        tensors, options = (random_problem if seed % 5 else serving_problem)(seed, "cpu")
        family = ad.explain(*tensors, gpu=gpu, **options).call.but(training=seed % 2 == 0)
        for call in (resized(family, rng) for _ in range(20)):
            serving = [x for x in registry.backends().values() if x.serves(call, machine)]
            assert shortlists.serving(call) == serving, call
            found.add(tuple(serving))
    assert len(found) > 5


def test_a_plugin_is_asked_at_each_new_length():
    switch = []
    plugin("moody", requires=[Rule("feature", "its switch off", lambda *_: bool(switch))])
    only("moody", "naive", tune="off")
    assert chosen(*qkv(kv_len=12)) == "moody"
    switch.append(True)
    assert chosen(*qkv(kv_len=13)) == "naive"


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


TWISTS = (
    misaligned,
    lambda x: x.double(),
    lambda x: x.bfloat16(),
    lambda x: x.int(),
    lambda x: x.to("meta"),
    lambda x: x.to_sparse(),
    lambda x: x.float().requires_grad_(),
    lambda x: x.mT.contiguous().mT,
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    lambda x: x[:1].expand(x.shape),
    lambda x: x[:1],
    lambda x: x[0],
    lambda x: x[None],
    lambda x: x[:, :1],
    lambda x: x[:, :, 1:],
    lambda x: x[..., 1:],
    lambda x: x.repeat(2, 2, 1, 1),
    lambda x: None,
)
OPTIONS = (
    *[{}] * 8,
    *({"is_causal": flag} for flag in (True, 1, "yes")),
    {"is_causal": True, "align": "bottom_right"},
    *({"window": window} for window in ((1, 0), [1, 0], (1.0, 0), (True, 0), 1)),
    *({"scale": scale} for scale in (0.5, 0, -1.0)),
    {"layout": "bshd"},
    {"enable_gqa": True},
    {"return_lse": True},
    {"backend": "naive"},
)
MODES = (
    *[contextlib.nullcontext] * 6,
    torch.no_grad,
    torch.inference_mode,
    lambda: torch.autocast("cpu"),
    lambda: ad.use_backend("naive"),
)


def neighbours(count):
    """Calls that differ little from one another, some of them wrong."""
    rng = random.Random(0)
    for _ in range(count):
        q_len, kv_len = rng.choice([(1, 17), (1, 18), (17, 17), (18, 18), (18, 17), (17, 1)])
        tensors = [*qkv((2, 2, q_len, 8), kv_len)]
        if rng.random() < 0.3:
            mask = torch.randn(rng.choice([1, 2]), 1, rng.choice([1, q_len]), kv_len)
            tensors.append(mask if rng.random() < 0.5 else mask > -1)
        options, mode = rng.choice(OPTIONS), rng.choice(MODES)
        yield from [(tensors, options, mode)] * 2  # the second puts its plan first
        place, twisted = rng.randrange(len(tensors)), list(tensors)
        twisted[place] = rng.choice(TWISTS)(tensors[place])
        yield twisted, options, mode
        yield tensors, rng.choice(OPTIONS), mode
        yield tensors, options, rng.choice(MODES)


def outcome(tensors, options, mode):
    try:
        with mode(), ad.record() as decisions:
            result = ad.attention(*tensors, **options)
    except (TypeError, ValueError) as error:
        return repr(error)
    results = result if isinstance(result, tuple) else (result,)
    facts = [(x.tolist(), x.dtype, x.stride(), x.requires_grad) for x in results]
    return facts, [(decision.chosen, decision.call) for decision in decisions]


def test_a_call_gets_what_it_would_with_nothing_kept_and_no_short_cut(monkeypatch):
    ad.configure(tune="off")
    monkeypatch.setattr("attn_dispatch.dispatch.rank.Contest._has_passed", lambda *_: True)
    calls = list(neighbours(250))
    warm = [outcome(*call) for call in calls]
    assert 100 < sum(isinstance(x, str) for x in warm) < len(calls) / 2
    assert any(plan.fits for plan in plans.plans.values())

    for module, name in (
        (frame, "_are_usual"),
        (frame, "_is_usual_mask"),
        (arrange, "_fill_the_frame"),
    ):
        monkeypatch.setattr(module, name, lambda *_: False)
    for call, expected in zip(calls, warm, strict=True):
        plans.plans.clear()
        assert outcome(*call) == expected, call[1]


def test_a_longest_sequence_that_is_no_int_is_refused_after_one_that_was():
    tensors, offsets = qkv(), torch.tensor([0, 16])
    ad.attention(*tensors, seqlens=ad.Packed(offsets, offsets, 16, 16))
    with pytest.raises(TypeError, match="max_q must be a Python int"):
        ad.attention(*tensors, seqlens=ad.Packed(offsets, offsets, 16.0, 16))


def test_a_mask_made_under_inference_mode_trains_after_its_like_was_put_first():
    tensors = qkv((1, 1, 130, 8), requires_grad=True)
    bias = torch.randn(1, 1, 130, 130)
    expected = [torch.autograd.grad(ad.attention(*tensors, bias).sum(), tensors) for _ in range(2)]
    with torch.inference_mode():
        bias = bias.clone()
    found = torch.autograd.grad(ad.attention(*tensors, bias).sum(), tensors)
    torch.testing.assert_close(found, expected[0], atol=0, rtol=0)


def test_a_plan_that_was_put_first_is_dropped_when_its_backend_fails():
    broken = []

    def crash(call, outputs):
        if broken:
            raise RuntimeError("no kernel image is available")

    calls = plugin("frail", effect=crash)
    only("frail", "naive", tune="off")
    tensors = qkv()
    assert [chosen(*tensors) for _ in range(3)] == ["frail"] * 3
    broken.append(True)
    calls.clear()
    assert [chosen(*tensors) for _ in range(3)] == ["naive"] * 3
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors_are_not_compared_with_a_plan_that_was_put_first():
    dense = [*qkv((2, 2, 5, 8)), torch.randn(2, 2, 5, 5)]
    nested = [torch.nested.nested_tensor(list(x)) for x in dense]
    for _ in range(2):
        expected, _ = ad.attention(*dense[:3]), ad.attention(*dense)
    torch.testing.assert_close(torch.stack(ad.attention(*nested[:3]).unbind()), expected)
    for place in range(4):
        with pytest.raises((RuntimeError, ValueError)):
            ad.attention(*dense[:place], nested[place], *dense[place + 1 :])
