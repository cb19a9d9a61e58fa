"""Whatever SDPA accepts gives the same result."""

import functools
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attn_dispatch as ad
from tests.compiled.test_compiled import options_for
from tests.oracle import assert_close, assert_matches, formula
from tests.problems import on, qkv, targets

close = torch.testing.assert_close


@pytest.mark.parametrize(
    ("query", "key", "value", "mask"),
    [
        ((5, 8), (7, 8), (7, 4), None),
        ((3, 5, 8), (3, 7, 8), (3, 7, 8), (5, 7)),
        ((2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), (3, 1, 5, 7)),
        ((2, 3, 5, 8), (7, 8), (7, 8), (1, 7)),
        ((1, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), None),
        ((2, 3, 5, 8), (1, 3, 7, 8), (2, 1, 7, 8), (2, 1, 1, 7)),
        ((2, 4, 3, 1, 8), (2, 1, 3, 7, 8), (2, 1, 3, 7, 8), (2, 4, 1, 1, 7)),
        ((2, 4, 3, 20, 8), (2, 1, 3, 7, 8), (2, 1, 3, 7, 8), None),
        ((0, 3, 5, 8), (0, 3, 7, 8), (0, 3, 7, 8), None),
        ((3, 0, 1, 8), (1, 0, 7, 8), (1, 0, 7, 8), None),
        ((2, 3, 0, 8), (2, 3, 7, 8), (2, 3, 7, 8), None),
        ((2, 3, 5, 8), (2, 3, 0, 8), (2, 3, 0, 8), None),
        ((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 0), None),
    ],
)
def test_ranks_broadcasting_and_empty_tensors(query, key, value, mask):
    shapes = [shape for shape in (query, key, value, mask) if shape]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    found, wanted = ad.attention(*tensors), sdpa(*tensors)
    close(found, wanted)
    seed = torch.randn_like(found)
    close(*(torch.autograd.grad(x, tensors, seed, materialize_grads=True) for x in (found, wanted)))


@pytest.mark.parametrize("sizes", [((0, 2, 8, 64), 8), ((1, 2, 0, 64), 8), ((1, 2, 8, 64), 0)])
def test_nothing_to_attend(device, sizes):
    tensors = qkv(*sizes, device=device, dtype=torch.bfloat16, requires_grad=True)
    output, lse = ad.attention(*tensors, is_causal=True, return_lse=True)
    assert output.shape == sizes[0] and not output.any() and lse.isneginf().all()
    assert not any(grad.any() for grad in torch.autograd.grad(output.sum(), tensors))


def test_key_and_value_with_head_counts_of_their_own():
    tensors = [torch.randn(1, heads, 5, 8) for heads in (6, 2, 3)]
    close(ad.attention(*tensors, enable_gqa=True), sdpa(*tensors, enable_gqa=True))


def test_autocast_with_mixed_dtypes(device):
    query, key, value = qkv((1, 2, 128, 64), device=device)
    assert ad.attention(query, key, value).dtype == torch.float32
    with torch.autocast(device, torch.bfloat16):
        assert ad.attention(query, key, value).dtype == torch.bfloat16
        tensors = (query.requires_grad_(), key, value.bfloat16())
        found, wanted = ad.attention(*tensors), sdpa(*tensors)
    close(found, wanted, atol=0.02, rtol=0.02)
    assert torch.autograd.grad(found.sum(), query)[0].dtype == torch.float32


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 3)])
def test_causal_bias(bias, diagonal):
    tensors = qkv((1, 2, 2, 8), kv_len=5)
    close(
        ad.attention(*tensors, bias(2, 5)), sdpa(*tensors, torch.ones(2, 5).tril(diagonal).bool())
    )


def test_vmap_grad_and_forward_mode_go_to_the_reference():
    query, key, value = qkv((3, 2, 6, 8), dtype=torch.float64)
    tangent = torch.randn_like(query)
    with ad.record() as decisions:
        close(torch.vmap(ad.attention)(query, key, value), formula(query, key, value))
        grads = [
            torch.func.grad(lambda q, f=f: f(q, key, value).sum())(query)
            for f in (ad.attention, formula)
        ]
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(query, tangent)
            pushed = [
                forward_ad.unpack_dual(f(dual, key, value))[1] for f in (ad.attention, formula)
            ]
    close(*grads)
    close(*pushed)
    assert [decision.chosen for decision in decisions] == ["naive"] * 3


@pytest.mark.parametrize("backend", ["naive", "torch_sdpa"])
def test_second_derivatives(backend):
    tensors = qkv((1, 1, 3, 2), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(on(backend), tensors)


@pytest.mark.parametrize("options", [{}, {"return_lse": True}, {"softcap": 2.0}])
def test_vectorized_jacobian(options):
    tensors = qkv((1, 2, 3, 8), dtype=torch.float64)
    found, wanted = (
        jacobian(functools.partial(function, is_causal=True, **options), tensors, vectorize=many)
        for function, many in ((ad.attention, True), (formula, False))
    )
    close(found, wanted)


def test_vectorized_hessian():
    query, key, value = qkv((1, 1, 3, 8), dtype=torch.float64)
    found, wanted = (
        hessian(lambda q, f=function: f(q, key, value).square().sum(), query, vectorize=many)
        for function, many in ((ad.attention, True), (formula, False))
    )
    close(found, wanted)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@targets()
def test_a_batch_of_gradients(backend, device):
    tensors = qkv((1, 2, 128, 64), device=device, dtype=torch.bfloat16)
    if (options := options_for(backend, tensors)) is None:
        pytest.skip(f"{backend} has no gradients")
    seeds = torch.randn(3, 1, 2, 128, 64).to(tensors[0])

    def gradients(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in tensors]
        output = function(*leaves, **options)
        return functools.partial(torch.autograd.grad, output, leaves, retain_graph=True)

    exact, plain = (
        [*map(torch.stack, zip(*map(gradients(formula, dtype), seeds.to(dtype)), strict=True))]
        for dtype in (torch.float64, torch.bfloat16)
    )
    ours = gradients(on(backend), torch.bfloat16)
    for found in (ours(seeds, is_grads_batched=True), torch.vmap(ours)(seeds)):
        for each in zip(found, exact, plain, strict=True):
            assert_close(*each, torch.bfloat16)


def test_nested_tensors_go_to_sdpa():
    parts = [torch.randn(length, 2, 8) for length in (3, 5)]
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    for found, part in zip(ad.attention(nested, nested, nested).unbind(), parts, strict=True):
        close(found, sdpa(*[part.transpose(0, 1)] * 3))
    with pytest.raises(ValueError, match="cannot take softcap"):
        ad.attention(nested, nested, nested, softcap=5)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_sdpa_even_for_a_call_seen_before():
    tensors = qkv()
    for _ in range(2):  # a repeat is found in a quicker way from then on
        ad.attention(*tensors)
    # torch 2.16 keeps the tracer, but no longer under the name torch.jit.trace.
    traced = torch.jit._trace.trace(lambda *x: ad.attention(*x), tensors, check_trace=False)
    assert "aten::scaled_dot_product_attention(" in str(traced.graph)


def test_meta_tensors_give_the_shape():
    assert ad.attention(*qkv(value_dim=4, device="meta")).shape == (1, 2, 16, 4)


def test_an_inference_mode_call_does_not_spoil_a_later_training_call(empty_cache):
    tensors = qkv(kv_len=5)
    with torch.inference_mode():
        wanted = ad.attention(*tensors).clone()
    found = ad.attention(*(x.requires_grad_() for x in tensors))
    found.sum().backward()
    close(found.detach(), wanted)


MADE_FOR_INFERENCE = {
    "bool": lambda: {"attn_mask": torch.ones(16, 16, dtype=torch.bool).tril()},
    "broadcast": lambda: {"attn_mask": (torch.arange(16) < 9).expand(1, 2, 16, 16)},
    "float": lambda: {"attn_mask": torch.randn(16, 16)},
    "sparse": lambda: {"attn_mask": ad.BlockSparse(torch.ones(1, 1), 16)},
    "slopes": lambda: {"alibi_slopes": torch.rand(2), "sinks": torch.randn(2)},
    "packed": lambda: {"seqlens": ad.Packed(*[torch.tensor([0, 7, 16])] * 2, 9, 9)},
}


@pytest.mark.parametrize("name", MADE_FOR_INFERENCE)
def test_training_with_what_was_made_under_inference_mode(name):
    tensors = qkv()
    with torch.inference_mode():
        options = MADE_FOR_INFERENCE[name]()
        ad.attention(*tensors, **options)
    plain = {name: x.clone() if torch.is_tensor(x) else x for name, x in options.items()}
    for backend in (None, None, "naive"):  # the second call finds a kept plan
        assert_matches(
            lambda *x, b=backend, **_: ad.attention(*x, **options, backend=b), *tensors, **plain
        )


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_import_loads_no_kernel_library_and_a_default_run_prints_nothing():
    done = python(
        "import sys, torch\n"
        "before = set(sys.modules)\n"
        "import attn_dispatch as ad\n"
        "new = {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "assert not new & {'triton', 'cuda', 'flash_attn', 'xformers', 'transformers'}, new\n"
        "assert not torch.cuda.is_initialized()\n"
        "ad.attention(*torch.randn(3, 1, 2, 8, 8))\n"
    )
    assert done.stdout == done.stderr == ""


@pytest.mark.gpu
def test_the_reference_bounds_its_memory():
    tensors = qkv((1, 8, 16384, 64), device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ad.attention(*tensors, backend="naive").sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * 2**30
