"""The report on recorded calls, its advice, and the workloads file that it saves."""

import json
from dataclasses import replace

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.reporting import report as report_module
from attn_dispatch.reporting.advice import hints, seconds_gained
from attn_dispatch.reporting.report import Report
from tests.plugins import only, plugin

X = torch.randn(1, 2, 20, 8)


def on_an_h100(dim=64, dtype=torch.bfloat16, step=1, **options):
    x = torch.empty(2, 8, 1024, dim * step, dtype=dtype, device="meta")[..., ::step]
    return " | ".join(hints(ad.explain(x, x, x, gpu="sm90", **options)))


def test_a_recording_is_a_list_and_recordings_nest():
    with ad.record() as outer:
        ad.attention(X, X, X)
        with ad.record() as inner:
            ad.attention(X, X, X, is_causal=True)
    assert isinstance(outer, list) and outer[1:] == inner and inner[0].call.is_causal


def test_growing_lengths_share_a_row(monkeypatch):
    monkeypatch.setattr(report_module, "REMEMBERED_DECISIONS", 2)
    with ad.record() as decisions, ad.use_backend("naive"):
        ad.attention(X, X, X)
        for length in [17, 18, 19, 20] * 2:
            ad.attention(X[:, :, :1], X[:, :, :length], X[:, :, :length])
    report = decisions.report()
    rows = json.loads(json.dumps(report.to_dict()))["calls"]
    assert [(row["count"], row["backend"], row["call"]) for row in rows] == [
        (8, "naive", "cpu float32 q=(1,2,1,8) kv=(1,2,17..20,8)"),
        (1, "naive", "cpu float32 q=(1,2,20,8) kv=(1,2,20,8)"),
    ]
    assert len(report._seen) <= 2 and "naive (forced)" in str(report)


def test_the_gain_comes_from_measurements_only():
    decision = replace(
        ad.explain(X, X, X),
        chosen="naive",
        eligible={"naive": 0.001, "torch_sdpa": 0.004},
        measured=frozenset({"naive", "torch_sdpa"}),
    )
    assert "30.00 ms" in str(Report([decision] * 10))
    assert "not measured" in str(Report([replace(decision, measured=frozenset({"naive"}))]))
    assert seconds_gained(replace(decision, call=replace(decision.call, softcap=5.0))) is None


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_gain_is_over_the_kernel_that_sdpa_runs(dtype, masked):
    x = torch.randn(2, 4, 256, 64, dtype=dtype, device="cuda", requires_grad=True)
    mask = torch.ones(256, 256, dtype=torch.bool, device="cuda") if masked else None
    seconds = {"naive": 0, "cudnn": 1, "torch_flash": 2, "torch_efficient": 3}
    decision = replace(
        ad.explain(x, x, x, mask), chosen="naive", eligible=seconds, measured=frozenset(seconds)
    )
    node = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask).grad_fn
    assert ["", "Cudnn", "Flash", "Efficient"][seconds_gained(decision)] in node.name()


def test_a_missing_package_is_suggested_only_where_it_would_help():
    absent = ad.Installed("no-such-kernels")
    plugin("quick", requires=(absent,))
    plugin("slow", requires=(absent,), guess=1e3)
    plugin("unfit", requires=(absent, ad.HeadDim(max=4)))
    (hint,) = hints(ad.explain(X, X, X))
    assert hint.startswith("quick may be faster: pip install no-such-kernels torch==")


def test_overrides_that_cost_time_are_named():
    plugin("quick")
    assert "quick ranks first" in hints(ad.explain(X, X, X, backend="naive"))[0]
    only("naive")
    assert any("quick may be faster: disabled" in hint for hint in hints(ad.explain(X, X, X)))


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        ({"dim": 20}, "head dim 20 is being padded"),
        ({"step": 2}, "is being copied"),
        ({"dtype": torch.float32}, "16-bit inputs"),
        ({"attn_mask": torch.empty(1024, 1024, dtype=torch.bool, device="meta")}, "a dense mask"),
    ],
)
def test_hints_about_the_inputs(call, hint):
    assert hint in on_an_h100(**call) and hint not in on_an_h100()
