"""The first-use check: when it runs again, and what it sees of dropout."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from attn_dispatch.contract import registry
from attn_dispatch.contract.machine import machine_of
from attn_dispatch.dispatch import rank, trial
from attn_dispatch.dispatch.check import DisagreementError, check
from tests import installs
from tests.oracle import formula
from tests.plugins import chosen, only, plugin
from tests.problems import qkv, random_problem

pytestmark = pytest.mark.usefixtures("empty_cache")


def test_a_plugin_is_checked_again_when_a_module_that_it_imports_has_changed(tmp_path):
    tensors = qkv()
    with installs.on_the_path(tmp_path):
        installs.install_plugin(tmp_path, "numbers", mended=True)
        ad.register(importlib.import_module("acme_numbers").Acme)
        only("acme_numbers", "naive")
        assert chosen(*tensors) == "acme_numbers"
        installs.install_plugin(tmp_path, "numbers")
        del sys.modules["acme_numbers_kernel"]
        only("acme_numbers", "naive")  # as a new process would, it reads the same cache
        torch.testing.assert_close(ad.attention(*tensors), formula(*tensors))


@pytest.fixture
def checks(monkeypatch):
    names = []
    monkeypatch.setattr(rank, "check", lambda b, *rest: names.append(b.name) or check(b, *rest))
    return names


def test_a_built_in_backends_pass_is_stored(checks):
    for _ in range(2):
        only("torch_sdpa")
        ad.attention(*qkv())
    assert checks == ["torch_sdpa"]


def test_a_pass_stored_before_dropout_was_checked_does_not_cover_it(checks, empty_cache):
    only("torch_sdpa")
    ad.attention(*qkv(), dropout_p=0.5)
    (path,) = empty_cache.glob("*.json")
    path.write_text(path.read_text().replace("check with dropout", "check"))
    only("torch_sdpa")
    ad.attention(*qkv(), dropout_p=0.5)
    assert checks == ["torch_sdpa"] * 2
    assert len(json.loads(path.read_text())["entries"]) == 2


def test_another_flash_attention_is_checked_even_for_a_call_seen_before():
    factor, tensors = [1], qkv()

    def activate():
        factor[0] = 2
        return SimpleNamespace(remove=lambda: factor.__setitem__(0, 1))

    plugin("wrapper", effect=lambda call, outputs: ad.Outputs(outputs.output * factor[0]))
    only("wrapper", "naive")
    assert chosen(*tensors) == "wrapper"
    torch_attention.register_flash_attention_impl("doubling", register_fn=activate)
    torch_attention.activate_flash_attention_impl("doubling")
    try:
        torch.testing.assert_close(ad.attention(*tensors), formula(*tensors))
    finally:
        torch_attention.restore_flash_attention_impl()
    assert chosen(*tensors) == "wrapper"


def dropping(drop):
    def run(self, call, x):
        weights = (x.query @ x.key.mT * call.scale).softmax(-1)
        return ad.Outputs((drop(weights, call.dropout_p) if call.dropout_p else weights) @ x.value)

    plugin("dropper", run=run)


dropout = torch.nn.functional.dropout


def with_gradient_of(forward, backward):
    return forward.detach() + (backward - backward.detach())


@pytest.mark.parametrize(
    ("drop", "message"),
    [
        (lambda x, p: x, "drops 0 of"),
        (lambda x, p: dropout(x, 1 - p), "it drops"),
        (lambda x, p: dropout(x, p) * (1 - p), "with dropout, its output"),
        (lambda x, p: with_gradient_of(dropout(x, p), dropout(x, p)), "query gradient"),
        (lambda x, p: with_gradient_of(dropout(x, p), x), "query gradient"),
        (lambda x, p: with_gradient_of(dropout(x, p), 0 * x), "query gradient"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wrong_dropout_is_caught(drop, message, dtype):
    dropping(drop)
    with pytest.raises(DisagreementError, match=message):
        ad.attention(*qkv((2, 2, 64, 32), dtype=dtype), dropout_p=0.1, backend="dropper")


@pytest.mark.parametrize(
    "drop",
    [
        dropout,
        lambda x, p: torch.native_dropout(x, p, True)[0],
        lambda x, p: x * (torch.rand(x.shape) >= p) / (1 - p),
        lambda x, p: checkpoint(dropout, x, p, use_reentrant=False),
    ],
)
def test_right_dropout_passes_and_the_first_call_draws_as_the_next_would(drop):
    dropping(drop)
    tensors, outputs = qkv((2, 2, 64, 32)), []
    for _ in range(2):
        torch.manual_seed(3)
        outputs.append(ad.attention(*tensors, dropout_p=0.1, backend="dropper"))
    assert torch.equal(*outputs)


def test_every_backends_dropout_passes_on_random_calls(device):
    place, checked = torch.device(device), 0
    for seed in range(60 if device == "cpu" else 8):
        tensors, options = random_problem(seed, device)
        if options.get("linear"):
            continue
        decision = ad.explain(*tensors, **options | {"dropout_p": 0.125})
        for name in decision.eligible.keys() - {"naive"}:
            with trial.shielded(decision.call.training):
                check(registry.backends()[name], decision.call, machine_of(place), place)
            checked += 1
    assert checked > (15 if device == "cpu" else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cudnn", "torch_flash", "torch_efficient", "triton_fused"])
def test_a_fused_kernels_dropout_passes_and_the_stream_is_as_without_the_check(name):
    tensors = qkv((2, 4, 256, 64), device="cuda", dtype=torch.bfloat16, requires_grad=True)
    seen = []
    for _ in range(2):
        torch.manual_seed(3)
        output = ad.attention(*tensors, dropout_p=0.25, is_causal=True, backend=name)
        seen.append((output, torch.rand(4, device="cuda")))
    torch.testing.assert_close(*seen, atol=0, rtol=0)


def test_a_backend_names_further_calls_to_check():
    def wrong_when_long(call, outputs):
        return outputs._replace(output=outputs.output + (call.kv_len > 500))

    plugin("two_paths", effect=wrong_when_long, further_checks=lambda _, c, m: [c.but(kv_len=600)])
    with pytest.raises(RuntimeError, match="its output disagrees"):
        ad.attention(*qkv(), backend="two_paths")
