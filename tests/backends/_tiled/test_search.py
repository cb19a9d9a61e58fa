"""The tiled kernels with functions, picks, and layouts that the host does not read."""

import functools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import attn_dispatch as ad
from tests import oracle
from tests.backends import triton_cases
from tests.backends._tiled import searching
from tests.backends._tiled.searching import CASES, Searched
from tests.backends.interpreting import on
from tests.backends.triton_cases import Case
from tests.backends.triton_workers import SHARED_MEMORY, interpreted, shared_memory_used
from tests.functions import function_problem, strict_problem, window_of
from tests.problems import qkv

pytest.importorskip("triton")

PLAIN = Searched(Case((1, 1, 1, 1, 1, 16)))


ON_EVERY_TORCH = ("documents", "packed gates", "cached picks", "layout of 12")


@pytest.mark.parametrize(
    "name",
    [x if x in ON_EVERY_TORCH else pytest.param(x, marks=pytest.mark.any_torch) for x in CASES],
)
def test_it_matches_the_formula(name, device):
    on(device, searching.check, CASES[name])


def check_random(seeds, device):
    checked = 0
    for seed in seeds:
        tensors, options = function_problem(seed, device)
        leaves = [
            x.detach().requires_grad_() if isinstance(x, torch.Tensor) else x for x in tensors
        ]
        eligible = ad.explain(*leaves, **options, gpu="sm90").eligible
        if tensors[0].dtype != torch.bfloat16 and {"triton_fused", "triton_sparse"} & set(eligible):
            with PLAIN.on(device):
                oracle.assert_matches(triton_cases.attention, *tensors, **options)
            checked += 1
    assert checked


@pytest.mark.any_torch
def test_random_functions_match_the_formula():
    on("cpu", check_random, range(6))


def listed_tiles(mask_mod, length, room, device):
    """For each tile of 64 queries: its tiles of keys, and those of them that are flagged."""
    from attn_dispatch.backends._tiled.host.kernel import Kernel

    found, tensors = {}, qkv((1, 1, length, 16), dtype=torch.float16)

    def note(kernel, problem, walk, *_):
        for tile, first, count, _ in walk.lists.items.view(-1, 4).tolist():
            entries = walk.lists.entries[first : first + count].tolist()
            found[tile] = [x // 2 for x in entries], [x // 2 for x in entries if x % 2]

    with replace(PLAIN, room=room).on(device), mock.patch.object(Kernel, "run", note):
        triton_cases.attention(*tensors, mask_mod=mask_mod(device))
    return found


def scattered(device):
    """No bound sees through it."""
    return lambda b, h, p, j: (torch.sin((p // 64 * 7 + j // 64).float()) > 0) & ((p ^ j) != 70)


@pytest.mark.any_torch
@pytest.mark.parametrize("mask_mod", [searching.documents, searching.window, scattered])
@pytest.mark.parametrize("room", [None, 4000])
def test_empty_tiles_are_skipped_and_full_ones_are_not_masked(mask_mod, room):
    indices = torch.arange(448)
    tiles = mask_mod("cpu")(0, 0, indices[:, None], indices).view(7, 64, 7, 64).transpose(1, 2)
    live, full = tiles.flatten(2).any(2), tiles.flatten(2).all(2)
    expected = {
        row: (live[row].nonzero()[:, 0].tolist(), (live & ~full)[row].nonzero()[:, 0].tolist())
        for row in range(7)
    }
    assert on("cpu", listed_tiles, mask_mod, 448, room) == expected


def check_strict(kind, device):
    tensors, options = strict_problem(kind)
    with PLAIN.on(device):
        oracle.assert_matches(triton_cases.attention, *tensors, backward=False, **options)


@pytest.mark.any_torch
@pytest.mark.parametrize("kind", ["dense", "packed", "lengths"])
def test_no_index_is_outside_the_call(kind):
    on("cpu", check_strict, kind)


def out_of_range(keyword, device):
    table = torch.ones(99)
    functions = {
        "mask_mod": lambda b, h, p, j: table[j] > 0,
        "score_mod": lambda score, b, h, p, j: score + table[p - j],
    }
    with PLAIN.on(device):
        triton_cases.attention(
            *qkv((1, 1, 99, 16), dtype=torch.float16), **{keyword: functions[keyword]}
        )
        with pytest.raises(Exception, match="indexes a captured tensor out of range"):
            triton_cases.attention(
                *qkv((1, 1, 100, 16), dtype=torch.float16), **{keyword: functions[keyword]}
            )


@pytest.mark.parametrize("keyword", ["mask_mod", "score_mod"])
def test_an_index_out_of_range_is_an_assertion_and_no_access(keyword):
    on("cpu", out_of_range, keyword)


def nan_in_keys(attention, device):
    query, key, value = qkv((1, 2, 40, 16), kv_heads=1, dtype=torch.float16, device=device)
    picks = torch.randint(3, 40, (1, 1, 40, 5), device=device)
    spoilt = [query, key.clone(), value.clone()]
    spoilt[1][:, :, 0], spoilt[2][:, :, 1, 3], spoilt[2][:, :, 2] = math.nan, math.inf, math.nan

    def results(*tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = attention(*leaves, ad.TopK(picks), enable_gqa=True)
        return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))

    with PLAIN.on(device):
        clean = results(query, key, value)
        torch.testing.assert_close(results(*spoilt), clean, rtol=0, atol=0)
        picks[0, 0, 7, 0] = 2
        for got, wanted in zip(results(*spoilt)[:2], clean, strict=False):
            assert got[:, :, 7].isnan().all()
            assert torch.equal(got[:, :, 8:], wanted[:, :, 8:])


def test_nan_reaches_only_the_queries_that_pick_it(device):
    on(device, nan_in_keys, triton_cases.attention)


@pytest.mark.parametrize("backend", ["naive", "chunked_functions"])
def test_likewise_beside_a_function_in_plain_pytorch(backend):
    functions = {"score_mod": lambda score, b, h, p, j: torch.tanh(score)}
    nan_in_keys(functools.partial(ad.attention, backend=backend, **functions), "cpu")


def shapes_of_sums(device):
    """A large bias that does not learn, beside a gain that does."""
    from attn_dispatch.backends._tiled.search import plan

    gain, bias = torch.ones((), requires_grad=True), torch.randn(2, 20, 20)
    score_mod = functools.partial(lambda s, b, h, p, j, gain: s * gain + bias[h, p, j], gain=gain)
    with PLAIN.on(device), mock.patch.object(plan, "zeros", wraps=plan.zeros) as zeros:
        oracle.assert_matches(triton_cases.attention, *qkv((1, 2, 20, 16)), score_mod=score_mod)
    return [tuple(each.args[1]) for each in zeros.call_args_list]


@pytest.mark.any_torch
def test_only_a_tensor_that_learns_gets_a_gradient():
    assert on("cpu", shapes_of_sums) == [()]


def twenty_closures():
    for step in range(20):
        tensors = qkv((1, 2, 100 + 37 * step, 16), dtype=torch.float16)
        table = torch.randn(2, 3 + step)

        def score_mod(score, b, h, p, j, table=table, gain=step / 10):
            return score * gain + table[h, j % table.shape[1]]

        with PLAIN.on("cpu"):
            triton_cases.attention(*tensors, mask_mod=window_of(5 + step), score_mod=score_mod)


def count_kernels(function):
    from tools.offline import launches_of

    kernels = {each.identity: each.kernel for each in launches_of(function)}
    return sorted(kernel.__name__ for kernel in kernels.values())


@pytest.mark.any_torch
def test_new_lengths_and_closures_compile_nothing():
    names = interpreted(count_kernels, twenty_closures)
    assert names == ["_assert_indices", "_fill_tile", "_find_tiles", "_settle_tiles", "attend"]


def test_another_mask_function_compiles_only_its_search():
    from tools.offline import launches_of

    def kernels(mask_mod):
        searched = Searched(Case((1, 1, 1, 200, 200, 64), sm=90), {"mask_mod": lambda _: mask_mod})
        return {x.identity for x in launches_of(lambda: searching.train_once(searched))}

    table = torch.arange(200) // 50
    new = kernels(window_of(30)) - kernels(lambda b, h, p, j: table[p] == table[j])
    assert {function.__name__ for function, *_ in new} == {"_find_tiles", "_settle_tiles"}


def scratch_for_a_million_tokens():
    from attn_dispatch.backends._runtime import launch

    tensors, sizes = qkv((1, 1, 2**20, 16), dtype=torch.float16, device="meta"), {}

    def note(kernel, grid, variant, *args):
        for x in torch.utils._pytree.tree_leaves(args):
            if isinstance(x, torch.Tensor):
                sizes[x.untyped_storage()] = x.untyped_storage().nbytes()

    with PLAIN.on("cpu"), mock.patch.object(launch, "launch", note):
        triton_cases.attention(*tensors, mask_mod=window_of(256))
    inputs = {x.untyped_storage() for x in tensors}
    return sum(n for x, n in sizes.items() if x not in inputs) / sum(x.nbytes for x in tensors)


@pytest.mark.any_torch
def test_a_window_over_a_million_tokens_allocates_less_than_its_inputs_hold():
    assert 1 / 3 < interpreted(scratch_for_a_million_tokens) < 1


@pytest.mark.parametrize(
    ("sm", "name"), [(90, "packed gates"), (86, "packed picks"), (75, "layout of 12")]
)
def test_kernels_compile_within_shared_memory(sm, name):
    searched = replace(CASES[name], case=replace(CASES[name].case, sm=sm))
    used = shared_memory_used(sm, searching.train_once, searched)
    assert {"_find_tiles", "attend", "query_gradient", "key_value_gradients"} <= dict(used).keys()
    assert max(size for _, size in used) <= SHARED_MEMORY[sm]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["layout", "picks", "function"])
def test_what_is_new_at_each_call_needs_no_sync_and_is_read_anew_by_a_graph(kind):
    tensors = qkv((1, 2, 512, 64), device="cuda", dtype=torch.float16)
    drawn = torch.randint(8, (1, 2, 512, 8), device="cuda")

    def attend(backend):
        options = {
            "layout": lambda: {"attn_mask": ad.BlockSparse(drawn[:, :, :8] < 3, 64)},
            "picks": lambda: {"attn_mask": ad.TopK(drawn[..., :2], 64)},
            "function": lambda: {"mask_mod": lambda b, h, p, j: drawn[0, h, p, 0] == j // 64},
        }[kind]()
        return ad.attention(*tensors, backend=backend, **options)

    ours = "triton_sparse" if kind == "layout" else "triton_fused"
    attend(ours)
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend(ours)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(ours)
    drawn.random_(8)
    graph.replay()
    torch.testing.assert_close(out, attend("naive"), atol=4e-3, rtol=4e-3)
