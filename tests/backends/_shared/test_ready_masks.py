"""On a CPU, small windows and layouts run whole, under a mask that is kept."""

import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attn_dispatch as ad
from attn_dispatch.backends._shared import pieces, ready_masks, torch_kernel
from tests.oracle import assert_matches, formula
from tests.problems import on, qkv

sdpa = on("torch_sdpa")


class Operators(TorchDispatchMode):
    """The shapes that each operator but a view is given first, and the kernel's key counts."""

    def __init__(self):
        super().__init__()
        self.seen, self.keys = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.seen.append((operator.__name__, getattr(args[0], "shape", None)))
        if "flash" in operator.__name__:
            self.keys.append(args[1].shape[2])
        return operator(*args, **kwargs or {})


def layout(q_len, kv_len, block, *leading):
    rows, columns = math.ceil(q_len / block), math.ceil(kv_len / block)
    return ad.BlockSparse(torch.rand(*leading, rows, columns) < 0.6, block)


@pytest.mark.parametrize("kept", [True, False])
def test_bands_and_layouts_match_the_formula(kept, monkeypatch):
    if not kept:
        monkeypatch.setattr(ready_masks, "KEPT_BAND_ELEMENTS", 0)
        monkeypatch.setattr(ready_masks, "KEPT_LAYOUT_ELEMENTS", 0)
    monkeypatch.setattr("attn_dispatch.dispatch.rank.Contest._has_passed", lambda *_: True)
    rng = random.Random(0)
    for _ in range(60):
        q_len, kv_len = rng.choice([1, 9, 63, 64, 70]), rng.choice([1, 9, 64, 65, 130])
        masks = (
            layout(q_len, kv_len, rng.choice([1, 8, 48, 256]), *rng.choice([(), (4,), (2, 1)])),
            torch.rand(2, 1, 1, kv_len) < 0.8,
            torch.randn(q_len, kv_len, dtype=torch.float64),
        )
        assert_matches(
            sdpa,
            *qkv((2, 4, q_len, 8), kv_len, 2, dtype=torch.float64),
            attn_mask=tuple(
                m for m, p in zip(masks, (0.6, 0.2, 0.2), strict=True) if rng.random() < p
            ),
            enable_gqa=True,
            window=rng.choice([None, (3, 0), (20, 5), (None, 2), (7, None)]),
            is_causal=rng.random() < 0.4,
            align=rng.choice(["top_left", "bottom_right"]),
            return_lse=rng.random() < 0.3,
        )


@pytest.mark.parametrize("form", ["window", "layout", "causal layout"])
def test_a_repeat_runs_the_kernel_and_nothing_else(form):
    options = {"window": (15, 0)} if form == "window" else {"attn_mask": layout(90, 90, 16, 2)}
    tensors, options["is_causal"] = qkv((1, 2, 90, 8)), form == "causal layout"
    sdpa(*tensors, **options)
    with Operators() as operators:
        sdpa(*tensors, **options)
    assert [name for name, _ in operators.seen] == [
        "_scaled_dot_product_flash_attention_for_cpu.default"
    ]


def test_only_a_band_that_hides_much_of_a_large_call_is_cut(monkeypatch):
    def is_cut(length, left, flops=5e10):
        machine = ad.explain(*qkv()).machine
        cpu = type(machine)(**vars(machine) | {"float_flops": flops})
        monkeypatch.setattr(pieces, "machine_of", lambda _: cpu)
        tensors = qkv((1, 4, length, 64), device="meta")
        return pieces.saves_time(ad.explain(*tensors, window=(left, left)).call)

    assert is_cut(512, 16) and is_cut(1024, 128)
    assert not is_cut(128, 4) and not is_cut(512, 256)
    assert not is_cut(512, 16, flops=32 * 5e10)  # threads speed up the kernel, and not Python


@pytest.mark.parametrize(
    ("align", "window"),
    [("bottom_right", (127, 0)), ("bottom_right", (127, None)), ("top_left", (None, 127))],
)
def test_a_step_under_a_window_does_not_read_a_long_cache(align, window):
    tensors, options = qkv((1, 8, 1, 64), 2048), {"window": window, "align": align}
    assert_matches(sdpa, *tensors, backward=False, **options)
    with Operators() as operators:
        sdpa(*tensors, **options)
    assert operators.keys == [128]


@pytest.mark.parametrize("q_len", [1, 16])
def test_float32_gradients_match_where_a_row_sees_one_key(q_len):
    tensors = qkv((1, 128 // q_len, q_len, 128), 20)
    assert_matches(sdpa, *tensors, window=(0, 0), align="bottom_right", scale=0.25)


def test_a_few_queries_get_a_band_of_their_own_height():
    mask, _ = ready_masks.band_mask((None, 0), 4, 20_000, 4, torch.float32, ready_masks.CPU)
    assert mask.shape[2] == 4


@pytest.mark.any_torch
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_layout_whose_dense_mask_is_huge_is_left_to_the_live_blocks(is_causal):
    tensors = qkv((1, 8, 2**16, 64), device="meta")
    sparse = ad.BlockSparse(torch.rand(8, 512, 512) < 0.3, 128)
    decision = ad.explain(*tensors, sparse, is_causal=is_causal)
    assert decision.chosen == "gather_sparse"
    assert [why.code for why in decision.rejected["torch_sdpa"]] == ["seqlen"]


def test_a_causal_layout_with_lengths_is_masked_a_few_queries_at_a_time(monkeypatch):
    monkeypatch.setattr(pieces, "height_of", lambda _: 200)
    options = {"attn_mask": layout(400, 400, 50), "seqlens": ad.KVLengths(torch.tensor([400]))}
    tensors = qkv((1, 1, 400, 8))
    assert_matches(sdpa, *tensors, is_causal=True, **options)
    with Operators() as operators:
        sdpa(*tensors, is_causal=True, **options)
    assert operators.keys == [200, 400]


class Noisy(TorchDispatchMode):
    """Stands for a tool that simulates narrow arithmetic, which has no infinity."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            is_new = not operator.is_view or operator is torch.ops.aten.lift_fresh.default
            return result.clamp(-4, 4) + torch.rand(result.shape) if is_new else result
        return result


class Finite(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        return result.clamp(-4, 4) if is_float else result


@pytest.mark.parametrize("mode", [torch.inference_mode, Noisy, Finite])
@pytest.mark.parametrize("form", ["window", "layout", "few keys", "mask"])
def test_a_mask_kept_under_a_mode_serves_training_outside_it(form, mode, monkeypatch):
    monkeypatch.setattr("attn_dispatch.dispatch.rank.Contest._has_passed", lambda *_: True)
    for kept in (ready_masks._kept_band, ready_masks._zeros, torch_kernel._seen_and_hidden):
        kept.cache_clear()
    length = 5 if form == "few keys" else 40
    options = {
        "window": {"window": (6, 0)},
        "layout": {"attn_mask": layout(40, 40, 8)},
        "mask": {"attn_mask": torch.rand(40, 40) < 0.7},
    }.get(form, {})
    with mode():
        sdpa(*qkv((1, 2, length, 8)), **options)
    assert_matches(sdpa, *qkv((1, 2, length, 8)), **options)


@pytest.mark.parametrize("form", ["window", "layout", "mask", "bias"])
def test_second_derivatives_see_what_the_forward_pass_hid(form):
    tensors = qkv((1, 2, 24, 4), dtype=torch.float64, requires_grad=True)
    mask = (torch.rand(24, 24) < 0.6).fill_diagonal_(True)
    options = {
        "window": {"window": (3, 1)},
        "layout": {"attn_mask": ad.BlockSparse.local(24, 4)},
        "mask": {"attn_mask": mask},
        "bias": {"attn_mask": torch.randn(24, 24, dtype=torch.float64)},
    }[form]

    def second(output):
        first = torch.autograd.grad(output.square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), tensors)

    expected, output = second(formula(*tensors, **options)), sdpa(*tensors, **options)
    mask.fill_(True)
    torch.testing.assert_close(second(output), expected)


@pytest.mark.parametrize("layout_name", ["bhsd", "bshd"])
@pytest.mark.parametrize("q_len", [1, 3])
def test_decoding_reads_shared_keys_once(q_len, layout_name, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    tensors = qkv((2, 8, q_len, 16), 150, 2)
    if layout_name == "bshd":
        tensors = [x.transpose(1, 2).contiguous() for x in tensors]
    mask = torch.arange(150) < torch.tensor([0, 100])[:, None, None, None]
    options = {"attn_mask": mask, "enable_gqa": True, "layout": layout_name, "return_lse": True}
    with torch.no_grad():
        assert_matches(sdpa, *tensors, backward=False, **options)
        with Operators() as operators:
            sdpa(*tensors, **options)
    assert [shape for name, shape in operators.seen if "flash" in name] == [(2, 2, 4 * q_len, 16)]
