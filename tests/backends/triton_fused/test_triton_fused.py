import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends.triton_fused import TritonFused
from attn_dispatch.contract.machine import imagined
from attn_dispatch.options.scaled import Scaled
from attn_dispatch.options.seqlens import KVLengths
from tests import oracle
from tests.backends.triton_cases import (
    CAUSAL,
    FEW_KEYS,
    FROM_THE_END,
    FUSED,
    LONG,
    LSE,
    TALL,
    WIDE,
    Case,
    attention,
    check,
    check_dropout,
    on_device,
    train_once,
)
from tests.backends.triton_workers import interpreted
from tools.offline import launches_of

SMALL = Case((2, 2, 1, 70, 320, 64))


def dropout_uses_one_mask(device):
    check_dropout(Case((1, 2, 1, 70, 100, 64), options=CAUSAL), 0.25, device)


def dropout_of_one_gives_zeros(device):
    case = Case((1, 2, 1, 70, 100, 64), options={"dropout_p": 1.0})
    assert not any(x.any() for x in train_once(case, device))


def a_mask_changed_in_place_is_read_again(device):
    qkv, _ = SMALL.build(device)
    mask = torch.ones(1, 1, 70, 320, dtype=torch.bool, device=device)
    for hidden in (slice(0, 200), slice(130, 320)):
        mask.data.fill_(True)[..., hidden] = False  # `data` leaves the version counter alone
        oracle.assert_matches(attention, *qkv, attn_mask=mask, backward=False)


def every_third_key(b, h, p, j):
    return (p + j) % 3 == 0


def a_scaled_cache_is_widened_first(device):
    (query, *cache), _ = SMALL.build(device)
    scales = torch.tensor([[0.3], [1.7]], device=device)
    cache = [Scaled(x.detach().to(torch.float8_e4m3fn), scales) for x in cache]
    oracle.assert_matches(attention, query.detach().float(), *cache, mask_mod=every_third_key)


def rows_of_the_lowest_bias_are_padding(device):
    qkv, _ = SMALL.build(device)
    bias = torch.zeros(1, 1, 70, 320, dtype=torch.float16, device=device)
    bias[..., :130] = bias[:, :, :9] = torch.finfo(torch.float16).min

    def unpadded(function):
        return lambda *qkv: function(*qkv, attn_mask=bias.to(qkv[0].dtype))[:, :, 9:]

    assert attention(*qkv, attn_mask=bias).isfinite().all()
    got, exact, plain = (
        oracle._evaluate(unpadded(function), qkv, {}, convert, True)
        for function, convert in (
            (attention, torch.clone),
            (oracle.formula, torch.Tensor.double),
            (oracle.formula, torch.clone),
        )
    )
    for what in exact:
        oracle.assert_close(got[what], exact[what], plain[what], torch.float16, what)


def a_nan_query_reaches_its_row_alone(device):
    qkv, _ = SMALL.build(device)
    qkv[0][1, 0, 3, 7] = math.nan
    spoilt = attention(*qkv).isnan()
    assert spoilt[1, 0, 3].all()
    assert spoilt.sum() == 64


def any_strides_will_do(device):
    (query, key, value), _ = SMALL.build(device)
    query = torch.cat([query.new_zeros(1), query.flatten()])[1:].view_as(query)
    mask = (torch.rand(320, 70, device=device) < 0.5).T.expand(2, 2, -1, -1)
    key, value = key[:1].expand_as(key), value.mT.contiguous().mT
    oracle.assert_matches(attention, query, key, value, attn_mask=mask)


def a_bias_may_have_any_strides(device):
    qkv, _ = replace(SMALL, shape=(2, 2, 1, 70, 150, 64)).build(device)
    table = torch.randn(150, 70, 2, generator=torch.Generator().manual_seed(0)).to(qkv[0])
    for bias in (table.permute(2, 1, 0), table[:, :1, 0].T.expand(2, 2, 70, -1)):
        oracle.assert_matches(attention, *qkv, attn_mask=bias.detach().requires_grad_())


def a_sinks_gradient_sums_every_row(device):
    qkv, _ = Case((5, 2, 1, 900, 16, 16), torch.float32).build(device)
    sinks = torch.tensor([0.5, -math.inf], device=device, requires_grad=True)
    oracle.assert_matches(attention, *qkv, sinks=sinks)
    out = attention(*qkv, sinks=sinks, is_causal=True, **FROM_THE_END)  # most rows have no key
    assert torch.autograd.grad(out.sum(), sinks)[0][1] == 0


def very_large_scores_pick_one_key(device):
    sizes = (300, 12000) if device == "cpu" else (30, 300, 3000, 12000)
    for dim, size in itertools.product((64, 128), sizes):
        (query, key, value), _ = Case((1, 2, 2, 300, 300, dim)).build(device)
        qkv = [x.requires_grad_() for x in (query * size, key * size, value)]
        wide = [x.detach().double().requires_grad_() for x in qkv]
        out, exact = attention(*qkv, **CAUSAL), oracle.formula(*wide, **CAUSAL)
        got, expected = (torch.autograd.grad(x.sum(), y) for x, y in ((out, qkv), (exact, wide)))
        assert all(gradient.isfinite().all() for gradient in got)
        torch.testing.assert_close(out.double(), exact, atol=4e-3, rtol=0)
        torch.testing.assert_close(got[2].double(), expected[2], atol=4e-3, rtol=4e-3)


def a_nan_sequence_spoils_no_other(device):
    cuts = (0, 37, 70, 141)
    case = Case((1, 2, 1, 150, 150, 32), cuts=(cuts, cuts), sm=86)
    (qkv, options), others = case.build(device), slice(37, 70)

    def results(filler):
        leaves = [x.clone() for x in (*qkv, torch.zeros(1, 1, 150, 1, device=device))]
        for x in leaves[:3]:
            x[:, :, others] = x[:, :, 141:] = filler
        grad = torch.ones_like(leaves[0])
        grad[:, :, others] = grad[:, :, 141:] = filler
        *tensors, added = (x.requires_grad_() for x in leaves)
        with on_device(case, device):
            out = attention(*tensors, attn_mask=added.mT, seqlens=options["seqlens"])
            found = out, *torch.autograd.grad(out, leaves, grad)
        return [torch.cat([x[:, :, :37], x[:, :, 70:]], 2) for x in found]

    for spoilt, clean in zip(results(math.nan), results(0.0), strict=True):
        torch.testing.assert_close(spoilt, clean)


def deterministic_mode_sums_the_bias_gradient_in_order(device):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        check(FUSED["short with a bias"], device)
        qkv, options = FUSED["short with a bias"].build(device)
        first, second = (
            torch.autograd.grad(attention(*qkv, **options).sum(), options["attn_mask"])[0]
            for _ in range(2)
        )
        assert torch.equal(first, second)
    finally:
        torch.use_deterministic_algorithms(False)


BEHAVIOURS = pytest.mark.parametrize(
    "behaviour",
    [
        dropout_uses_one_mask,
        dropout_of_one_gives_zeros,
        a_mask_changed_in_place_is_read_again,
        a_scaled_cache_is_widened_first,
        rows_of_the_lowest_bias_are_padding,
        a_nan_query_reaches_its_row_alone,
        any_strides_will_do,
        a_bias_may_have_any_strides,
        a_sinks_gradient_sums_every_row,
        very_large_scores_pick_one_key,
        a_nan_sequence_spoils_no_other,
        deterministic_mode_sums_the_bias_gradient_in_order,
    ],
)


def on_the_cpu(behaviour):
    with on_device(SMALL, "cpu"):
        behaviour("cpu")


def random_case(seed, longest, dtypes):
    draw = random.Random(seed)
    q_len, kv_len = draw.randint(1, longest), draw.randint(1, longest)
    options = {
        "is_causal": draw.random() < 0.4,
        "align": draw.choice(("top_left", "bottom_right")),
        "window": draw.choice((None, (draw.randint(0, longest), draw.randint(0, 70)))),
        "softcap": draw.choice((None, None, 20.0)),
        "return_lse": draw.random() < 0.5,
    }
    shapes = (None, None, None, "b11k", "1hqk", "bhqk", "11qk")
    case = Case(
        (2, 2, draw.choice((1, 2)), q_len, kv_len, draw.choice((1, 24, 64, 80, 128))),
        draw.choice(dtypes),
        options=options,
        mask=draw.choice(shapes),
        bias=draw.choice(shapes),
        bias_grad=draw.random() < 0.5,
        alibi=draw.random() < 0.2,
        sinks=draw.random() < 0.3,
    )
    if draw.random() < 0.25:
        cuts = [(0, *sorted(draw.choices(range(n + 1), k=3))) for n in (q_len, kv_len)]
        return replace(case, shape=(1, *case.shape[1:]), cuts=cuts)
    if draw.random() < 0.25:
        return replace(case, lengths=(kv_len, draw.randint(0, kv_len)), starts=(kv_len // 3, 0))
    return case


@pytest.mark.parametrize("name", FUSED)
def test_interpreted(name):
    interpreted(check, FUSED[name])


@pytest.mark.parametrize("seed", range(8))
def test_interpreted_random_options(seed):
    interpreted(check, random_case(seed, 130, (torch.float16, torch.float32)))


def test_interpreted_shared_walks():
    interpreted(check, FEW_KEYS["cross-attention"])


def launched(case, kernel):
    """The last launch of this kernel in a training step on Hopper."""
    launches = launches_of(lambda: train_once(replace(case, sm=90)))
    return next(each for each in reversed(launches) if each.kernel.__name__ == kernel)


@pytest.mark.parametrize("name", FEW_KEYS)
def test_few_keys_are_shared_out(name):
    arguments = launched(FEW_KEYS[name], "key_value_gradients").arguments
    assert next(x.parts for x in arguments if hasattr(x, "parts")) > 1


@pytest.mark.parametrize("name", LONG)
def test_long_rows_take_one_backward_kernel(name):
    adds_queries = launched(LONG[name], "key_value_gradients").variant.adds_queries
    assert adds_queries == ((LONG[name].value_dim or 0) <= LONG[name].shape[5])


@pytest.mark.parametrize("dim", [40, 64, 80, 128])
def test_the_first_use_check_reaches_the_one_backward_kernel(dim):
    x = torch.empty(2, 4, 300, dim, dtype=torch.half, device="meta", requires_grad=True)
    decision = ad.explain(x, x, x, is_causal=True, gpu="sm90")
    (further,) = TritonFused().further_checks(decision.call, decision.machine)
    assert further.heads * further.q_len * further.kv_len < 2**21
    assert not TritonFused().further_checks(decision.call, imagined("sm80"))


def test_shared_walks_take_little_memory():
    from attn_dispatch.backends._tiled.host.shared_walks import parts_for

    query, key = (torch.empty(1, heads, 2**17, 128, device="meta") for heads in (64, 1))
    mask = torch.empty(2**17, dtype=torch.bool, device="meta")
    decision = ad.explain(query, key, key, mask, enable_gqa=True, gpu="sm90")
    assert 2 * key.nbytes * parts_for(decision.call, decision.machine, 128, 64) < 280e6


def striped(b, h, p, j):
    return (p - j + b) % 3 != 1


@pytest.mark.any_torch
def test_interpreted_mask_mod():
    options = {"mask_mod": striped, "align": "bottom_right"}
    interpreted(check, Case((2, 1, 1, 20, 140, 16), options=options))


@pytest.mark.any_torch
@BEHAVIOURS
def test_interpreted_behaviour(behaviour):
    interpreted(on_the_cpu, behaviour)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUSED)
def test_on_the_gpu(name):
    check(replace(FUSED[name], sm=None), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sm", "name"), [(86, "window"), (86, "mask and bias"), (86, "packed"), (75, "dense mask")]
)
def test_another_cards_tiles_on_the_gpu(sm, name):
    check(replace(FUSED[name], sm=sm), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_options(seed):
    check(random_case(seed, 900, (torch.float16, torch.bfloat16, torch.float32)), "cuda")


@pytest.mark.gpu
@BEHAVIOURS
def test_behaviour(behaviour):
    behaviour("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 40, 64, 128, 256, 512])
@pytest.mark.parametrize("options", [{}, CAUSAL])
def test_programs_take_job_after_job(dim, options):
    check(Case((5, 8, 2, 650, 650, dim), torch.bfloat16, options=options), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("groups", TALL)
@pytest.mark.parametrize("waves", [1, 3])
def test_tall_tiles(groups, waves):
    batch, heads, *rest = TALL[groups].shape
    check(replace(TALL[groups], shape=(batch, waves * heads, *rest)), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", WIDE)
def test_wide_heads(name):
    check(WIDE[name], "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(24, 40), (48, 48), (72, 72), (88, 80), (96, 96), (144, 96)])
def test_head_dims_in_two_pieces(dims):
    check(
        replace(FUSED["dense mask"], shape=(2, 2, 1, 600, 590, dims[0]), value_dim=dims[1]), "cuda"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", LONG)
def test_long_rows(name):
    check(LONG[name], "cuda")


@pytest.mark.gpu
def test_long_rows_repeat_their_bits_in_deterministic_mode():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first, second = (train_once(LONG["128"], "cuda") for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
def test_keys_past_the_end_add_nothing_to_a_large_gradient():
    """Beside low scores they would weigh 1, and overflow float16."""
    (query, key, value), _ = Case((1, 1, 1, 70, 1930, 128)).build("cuda")
    leaves = [x.requires_grad_() for x in (query / 8 - 2, key / 8 + 2, value / 8 + 8)]
    out = attention(*leaves)
    assert torch.autograd.grad(out, leaves[0], torch.full_like(out, 100))[0].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [None, 128, 256])
@pytest.mark.parametrize("name", FEW_KEYS)
def test_few_keys(name, dim):
    case = FEW_KEYS[name]
    check(replace(case, shape=(*case.shape[:5], dim)) if dim else case, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 80, 128])
@pytest.mark.parametrize("rise", [0.005, 0.02, 0.2])
def test_scores_that_keep_rising(dim, rise):
    """The row max lags behind them, in some rows of a warp and not in others."""
    (query, key, value), _ = Case((1, 2, 2, 200, 1500, dim)).build("cuda")
    query[..., 0] = torch.arange(200) % 5 * dim**0.5 / 4
    key[..., 0] = torch.arange(1500) * rise
    oracle.assert_matches(attention, query, key, value, backward=False, **LSE)


@pytest.mark.gpu
def test_wide_heads_with_dropout():
    check_dropout(Case((1, 2, 1, 200, 200, 256), options=CAUSAL), 0.3, "cuda")


@pytest.mark.gpu
def test_a_batch_of_70000():
    def heads_as_a_batch(*qkv):  # the formula loops over a batch, but not over heads
        return attention(*(x[0, :, None] for x in qkv))[None, :, 0]

    qkv, _ = Case((1, 70000, 70000, 8, 8, 16), torch.bfloat16).build("cuda")
    oracle.assert_matches(heads_as_a_batch, *qkv)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    (query, key, value), options = FUSED["dense mask"].build("cuda")
    room = torch.empty(2**31 + 2**20, dtype=torch.float16, device="cuda")
    far_key = room.as_strided(key.shape, (2**31, *key.stride()[1:])).copy_(key)
    (mask,) = options.pop("attn_mask")
    bytes_ = room.view(torch.bool)
    far_mask = bytes_.as_strided(mask.shape, (2**31, *mask.stride()[1:]), 2**20).copy_(mask)
    far = attention(query, far_key, value, far_mask, **options)
    assert torch.equal(far, attention(query, key, value, mask, **options))


def replays(function):
    """A function that replays one captured graph of `function`, and returns its output."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function()
    return lambda: graph.replay() or out.clone()


@pytest.mark.gpu
def test_a_graph_follows_lengths_and_masks_changed_in_place():
    qkv, _ = SMALL.build("cuda")
    lengths = torch.tensor([320, 100], dtype=torch.int32, device="cuda")
    mask = torch.ones(1, 1, 70, 320, dtype=torch.bool, device="cuda")
    calls = ({"seqlens": KVLengths(lengths), **CAUSAL, **FROM_THE_END}, {"attn_mask": mask})
    graphs = [replays(lambda options=options: attention(*qkv, **options)) for options in calls]
    lengths.copy_(torch.tensor([75, 300]))
    mask[..., 10:290] = False
    for replay, options in zip(graphs, calls, strict=True):
        oracle.assert_matches(lambda *_, r=replay, **__: r(), *qkv, backward=False, **options)


@pytest.mark.gpu
def test_each_replay_drops_other_weights():
    qkv, _ = SMALL.build("cuda")
    replay = replays(lambda: attention(*qkv, dropout_p=0.5))
    assert not torch.equal(replay(), replay())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "extra",
    [
        {"options": LSE},  # whose tile follows the length
        {"options": CAUSAL | LSE},
        {"options": CAUSAL | LSE, "mask": "b11k"},
        {"options": CAUSAL | LSE, "block": 64, "density": 1.0},
    ],
)
def test_new_lengths_compile_nothing(extra):
    from attn_dispatch.backends._runtime import launch

    def train(length):
        train_once(Case((2, 12, 1, length, length, 64), **extra), "cuda")

    train(400)  # a mask's rows are aligned at one of these lengths, and not at the other
    train(401)
    compiled = launch.compiled_count()
    for length in range(402, 1402, 5):
        train(length)
    train(4000)
    assert launch.compiled_count() == compiled


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "lengths"), [(128, (400, 4000)), (96, (7000, 400))])
def test_both_backward_passes_compile_at_the_first_length(dim, lengths):
    from attn_dispatch.backends._runtime import launch

    first, second = (Case((1, 2, 1, n, n, dim), options=CAUSAL) for n in lengths)
    train_once(first, "cuda")
    compiled = launch.compiled_count()
    train_once(second, "cuda")
    assert launch.compiled_count() == compiled
