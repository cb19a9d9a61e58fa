"""The ring's real steps with all ranks in one process: any number of them, on any device."""

import functools
import math
import random

import pytest
import torch
import typer
from typer.testing import CliRunner

import attn_dispatch as ad
from attn_dispatch.contract import registry
from attn_dispatch.parallel import partials, rehearse
from attn_dispatch.parallel.lockstep import LocalRing
from attn_dispatch.parallel.partials import Merged
from tests.oracle import assert_matches
from tests.problems import qkv, targets
from tests.refusals import takes


class _InOneProcess(torch.autograd.Function):
    @staticmethod
    def forward(ctx, ranks, options, *tensors):
        ctx.set_materialize_grads(False)
        ctx.ring = ring = LocalRing(*tensors, ranks, **options)
        ctx.results = ring.forward()
        return tuple(joined(ring.job.queries, parts) for parts in zip(*ctx.results, strict=True))

    @staticmethod
    def backward(ctx, *grads):
        job = ctx.ring.job
        merged = [
            Merged(*own, *(None if x is None else job.queries.shard(x, 2, rank) for x in grads))
            for rank, own in enumerate(ctx.results)
        ]
        query, key, value, *_ = zip(*ctx.ring.backward(merged), strict=True)
        return (
            None,
            None,
            joined(job.queries, query),
            joined(job.keys, key),
            joined(job.keys, value),
        )


def joined(zigzag, shards):
    return zigzag.by_position(torch.cat(shards, 2), 2)


def ring_of(ranks, *tensors, return_lse=False, **options):
    results = _InOneProcess.apply(ranks, options, *tensors)
    return results if return_lse else results[0]


@pytest.mark.parametrize("seed", range(40))
def test_any_band_on_any_number_of_ranks(seed):
    rng = random.Random(seed)
    q_len = rng.randint(1, 60)
    kv_len = rng.choice([q_len, rng.randint(1, 60)])
    assert_matches(
        functools.partial(ring_of, rng.randint(1, 8)),
        *qkv((2, 2, q_len, 4), kv_len, rng.choice([1, 2]), dtype=torch.float64),
        is_causal=rng.random() < 0.4,
        window=(rng.choice([None, 0, 3, 11, 30]), rng.choice([None, None, 0, 2, 17])),
        align=rng.choice(["top_left", "bottom_right"]),
        return_lse=rng.random() < 0.5,
    )


@targets()
def test_every_backend_takes_the_merged_output_and_lse(backend, device):
    kind = {"dtype": torch.bfloat16, "device": device}
    tensors = qkv((2, 4, 64 * 6 + 5 if device == "cuda" else 41, 64), kv_heads=2, **kind)
    padding = (torch.arange(tensors[0].shape[2]) > torch.tensor([[-1], [20]])).to(device)
    variants = [
        {"is_causal": True},
        {"is_causal": True, "return_lse": True},
        {"window": (tensors[0].shape[2] // 4, 0)},
        {"is_causal": True, "attn_mask": padding[:, None, None]},
    ]
    judged = {"enable_gqa": True, "return_lse": True}
    served = [v for v in variants if takes(backend, *tensors, **v | judged)]
    if backend in ("torch_flash", "flash_attn2"):  # a window's pieces have more queries than keys
        served = [options for options in served if "window" not in options]
    if not served:
        pytest.skip("it serves no such call")
    for options in served:
        run = functools.partial(ring_of, 3, backend=backend)
        assert_matches(run, *tensors, enable_gqa=True, **options)


def test_a_backward_that_ignores_the_lse_is_not_trusted_with_it():
    @ad.register
    class Recomputing(ad.Backend):
        name = "recomputing"
        features = set(ad.Feature)

        def run(self, call, inputs):
            return registry.reference().run(call, inputs)

        def backward(self, call, inputs, outputs, grads):
            with torch.enable_grad():
                leaves = [x.detach().requires_grad_() for x in inputs[:3]]
                found = self.run(call, ad.Inputs(*leaves))
            ends = [pair for pair in zip(found[:2], grads, strict=False) if pair[1] is not None]
            ends, seeds = zip(*ends, strict=True)
            return ad.Gradients(*torch.autograd.grad(ends, leaves, seeds))

    assert_matches(functools.partial(ring_of, 2, backend="recomputing"), *qkv(), is_causal=True)


def test_nan_in_a_query_reaches_its_row_only(device):
    query, key, value = qkv((1, 2, 40, 16), device=device)
    query[0, 1, 33] = math.nan
    rows = ring_of(4, query, key, value, is_causal=True).isnan().any(-1)
    assert rows.nonzero().tolist() == [[0, 1, 33]]


@pytest.mark.parametrize("dim", [1, 20, 128])
def test_folding_in_place_is_merging(device, dim):
    whole, whole_lse = (
        torch.randn(2, 3, 90, dim, device=device),
        torch.randn(2, 3, 90, device=device),
    )
    part = torch.randn(2, 77, 3, dim, device=device).bfloat16().transpose(1, 2)
    part_lse = 50 * torch.randn(2, 3, 80, device=device)[..., :77]
    whole_lse[..., 5:9] = part_lse[..., :2] = part_lse[..., 40] = -math.inf
    expected, expected_lse = whole.clone(), whole_lse.clone()
    output, lse = whole[:, :, 5:82], whole_lse[:, :, 5:82]
    expected[:, :, 5:82], expected_lse[:, :, 5:82] = ad.merge(
        [output, part.float()], [lse, part_lse]
    )
    partials.fold(output, lse, part, part_lse)
    torch.testing.assert_close((whole, whole_lse), (expected, expected_lse))
    assert device == "cpu" or partials._fused_fold(whole.device) is not partials.plain_fold


def rehearsed(arguments):
    app = typer.Typer()
    app.command()(rehearse.main)
    return CliRunner().invoke(app, f"--length 200 --heads 2 --repeats 1 {arguments}")


def test_the_rehearsal_checks_and_times_both_sides():
    result = rehearsed("--kv-heads 1 --head-dim 16 --ranks 3 --backward --dtype float32")
    assert result.exit_code == 0, result.output
    assert "times the single call" in result.output and "results differ by" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--kv-heads 3", "does not divide"), ("--kv-heads 1 --backend niave", "Did you mean")],
)
def test_the_rehearsal_refuses_bad_options(arguments, message):
    result = rehearsed(arguments)
    assert result.exit_code != 0 and message in result.output
