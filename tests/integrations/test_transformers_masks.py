"""Our masks against transformers' eager ones, element for element."""

import itertools
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils as hf

from attn_dispatch.integrations.transformers import attend
from attn_dispatch.integrations.transformers.masks import build_mask

BATCH, POSITIONS = 2, 12
GROUPS = torch.tensor([[0] * 5 + [1] * 7, [0] * 1 + [1] * 8 + [2] * 3])
SAME_GROUP = hf.packed_sequence_mask_function(GROUPS)
STRUCTURED = {
    "causal": hf.causal_mask_function,
    "bidirectional": hf.bidirectional_mask_function,
    "sliding": hf.sliding_window_causal_mask_function(3),
    "sliding-1": hf.sliding_window_causal_mask_function(1),
    "two-sided": hf.sliding_window_bidirectional_mask_function(2),
    "packed": hf.and_masks(hf.causal_mask_function, SAME_GROUP),
    "packed-two-sided": hf.and_masks(hf.sliding_window_bidirectional_mask_function(2), SAME_GROUP),
}
OVERLAID = {
    "chunked": hf.chunked_causal_mask_function(4, torch.tensor([0, 3])),
    "blocks": hf.or_masks(hf.causal_mask_function, hf.blockwise_overlay(GROUPS - 1)),
    "prefix": hf.or_masks(hf.causal_mask_function, lambda b, h, q, k: k < 4),
    "dilated": hf.and_masks(hf.causal_mask_function, lambda b, h, q, k: (q - k) % 2 == 0),
    "two-windows": hf.and_masks(hf.sliding_window_overlay(2), STRUCTURED["sliding"]),
}
# Queries, keys, and the first position of each.
PLACES = [(12, 12, 0, 0), (4, 12, 0, 0), (4, 12, 8, 0), (3, 12, 5, 0), (1, 12, 7, 0), (1, 4, 11, 8),
          (3, 5, 9, 7), (4, 6, 8, 0), (4, 6, 0, 2)]  # fmt: skip


def masks(function, place=PLACES[0], padding=None):
    arguments = (BATCH, *place, function, padding)
    return build_mask(*arguments), hf.eager_mask(*arguments)


@pytest.mark.parametrize("name", STRUCTURED | OVERLAID)
def test_the_same_keys_are_seen(name):
    paddings = (None, torch.ones(BATCH, POSITIONS).bool(), torch.rand(BATCH, 10) < 0.7)
    for place, padding in itertools.product(PLACES, paddings):
        q_len, kv_len, q_offset, kv_offset = place
        fits_a_static_cache = 0 <= q_offset - kv_offset <= kv_len - q_len
        for offset in (q_offset, torch.tensor(q_offset))[: 1 + fits_a_static_cache]:
            where = (q_len, kv_len, offset, kv_offset)
            ours, theirs = masks((STRUCTURED | OVERLAID)[name], where, padding)
            query, key = torch.zeros(BATCH, 1, q_len, 8), torch.zeros(BATCH, 1, kv_len, 8)
            value = torch.eye(kv_len).expand(BATCH, 1, -1, -1)
            weights, _ = attend(torch.nn.Module(), query, key, value, ours)
            assert torch.equal(weights.transpose(1, 2) > 0, theirs == 0), where
            assert torch.equal(ours.tensor(), theirs), where


@pytest.mark.parametrize("name", STRUCTURED | OVERLAID)
def test_only_what_has_no_option_is_a_function(name):
    structure = masks((STRUCTURED | OVERLAID)[name])[0].structure
    assert structure.allowed is None and (structure.overlay is None) == (name in STRUCTURED)
    assert structure.is_causal or name not in ("chunked", "dilated", "two-windows")


@pytest.mark.parametrize("name", OVERLAID)
def test_an_overlay_in_a_padding_free_batch(name):
    """A collator's offsets cut what the mask leaves."""
    ours, theirs = masks(OVERLAID[name])
    query, value = (
        torch.zeros(BATCH, 1, POSITIONS, 8),
        torch.eye(POSITIONS).expand(BATCH, 1, -1, -1),
    )
    offsets = torch.tensor([0, 5, 12, 13, 21, 24])
    weights, _ = attend(torch.nn.Module(), query, query, value, ours, cu_seq_lens_q=offsets)
    assert torch.equal(weights.transpose(1, 2) > 0, (theirs == 0) & (masks(SAME_GROUP)[1] == 0))
    assert ours.elements is None


def in_place(b, h, q, k):
    return torch.nn.functional.relu((q - k).float(), inplace=True) > 2


@pytest.mark.parametrize(
    ("function", "is_dense"),
    [
        (OVERLAID["blocks"], False),
        (lambda b, h, q, k: GROUPS[0].index_select(0, k.reshape(-1)).reshape(()) == q % 2, True),
        (in_place, True),
        (lambda b, h, q, k: (GROUPS / 10).bfloat16()[b, k] == 0.1, True),
        (lambda b, h, q, k: (7 - q).float().abs() / 2 < GROUPS[1][k].clamp(1, 5), False),
    ],
)
def test_a_models_own_function_is_dense_if_no_kernel_could_evaluate_it(function, is_dense):
    arguments = (BATCH, *PLACES[0], function)
    ours = build_mask(*arguments, use_vmap=True)
    assert (ours.structure.overlay is None) == is_dense
    assert_seen(ours, hf.eager_mask(*arguments, use_vmap=True))


def assert_seen(ours, theirs):
    query = torch.zeros(BATCH, 1, POSITIONS, 8)
    value = torch.eye(POSITIONS).expand(BATCH, 1, -1, -1)
    weights, _ = attend(torch.nn.Module(), query, query, value, ours)
    assert torch.equal(weights.transpose(1, 2) > 0, (theirs == 0).expand(BATCH, -1, -1, -1))
    assert torch.equal(ours.tensor(), theirs)


@pytest.mark.parametrize("use_vmap", [False, True])
def test_a_function_means_what_it_did_when_its_mask_was_built(use_vmap):
    groups, width = GROUPS.clone(), 2
    arguments = (
        BATCH,
        *PLACES[0],
        lambda b, h, q, k: (groups[b, q] == groups[b, k]) & (q - k < width),
    )
    ours, theirs = (build(*arguments, use_vmap=use_vmap) for build in (build_mask, hf.eager_mask))
    width = 5
    groups.zero_()
    assert ours.structure.allowed is None
    assert_seen(pickle.loads(pickle.dumps(ours)), theirs)
    assert_seen(ours, theirs)


@pytest.mark.parametrize("name", ["blocks", "packed"])
def test_a_mask_of_one_row_serves_a_batch(name):
    row = GROUPS[:1]
    overlay = (
        hf.blockwise_overlay(row) if name == "blocks" else hf.packed_sequence_mask_function(row)
    )
    arguments = 1, *PLACES[0], hf.and_masks(hf.causal_mask_function, overlay)
    ours, theirs = build_mask(*arguments), hf.eager_mask(*arguments)
    assert_seen(ours, theirs)


def test_functions_and_picks_export_to_onnx():
    from tests.compiled.test_onnx import in_onnxruntime  # or skips

    class Layer(torch.nn.Module):
        def forward(self, x, groups, indices):
            function = hf.or_masks(hf.causal_mask_function, hf.blockwise_overlay(groups))
            mask = build_mask(BATCH, *PLACES[0], function)
            return attend(self, x, x, x, mask, indices=indices)[0]

    layer, x = Layer().eval(), torch.randn(BATCH, 2, POSITIONS, 8)
    inputs = x, GROUPS - 1, torch.randint(-1, POSITIONS, (BATCH, POSITIONS, 6))
    torch.testing.assert_close(in_onnxruntime(layer, *inputs)(*inputs), [layer(*inputs)])


def test_an_overlay_keeps_its_place_when_a_static_cache_advances():
    count = torch.tensor(5)
    ours, theirs = masks(OVERLAID["blocks"], (3, 12, count, 0))
    count += 3
    assert torch.equal(ours.tensor(), theirs)


def test_an_overlay_is_evaluated_for_another_device():
    mask = masks(OVERLAID["blocks"])[0]
    assert mask.to("cpu").structure.allowed is None
    moved = mask.to("meta").structure
    assert moved.overlay is None and moved.allowed.is_meta


def test_a_checkpoint_recomputes_alike_after_the_mask_has_gone_to_another_device():
    mask, x = masks(OVERLAID["blocks"])[0], torch.randn(BATCH, 1, POSITIONS, 8, requires_grad=True)

    def layer(x):
        return attend(torch.nn.Module(), x, x, x, mask)[0].square().sum()

    expected, loss = torch.autograd.grad(layer(x), x), checkpoint(layer, x, use_reentrant=False)
    mask.to("meta")
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.ones(POSITIONS) + mask,
        lambda mask: torch.ones(mask.shape).add_(other=mask),
        lambda mask: 1 - mask[:, 0, :, :5] * 0.5,
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: mask == 0,
        lambda mask: mask.to(torch.bool),
        lambda mask: mask.expand(-1, 3, -1, -1),
        lambda mask: mask.to("cpu").contiguous().clone(),
        lambda mask: torch.tensor([mask.dim(), mask.size(-1), *mask.size()]),
    ],
)
def test_a_mask_works_as_the_tensor_that_it_stands_for(use):
    ours, theirs = masks(STRUCTURED["packed"])
    assert torch.equal(use(ours), use(theirs))


def test_a_change_in_place_reaches_the_attention():
    mask, _ = masks(hf.causal_mask_function)
    mask[:, :, 0, -1] = 0
    query = torch.zeros(BATCH, 1, POSITIONS, POSITIONS)
    weights, _ = attend(torch.nn.Module(), query, query, query + torch.eye(POSITIONS), mask)
    assert weights[0, 0, 0].tolist() == [0.5] + [0] * 10 + [0.5]


def test_a_mask_moves_to_another_device_as_structure():
    moved = masks(STRUCTURED["packed"], padding=GROUPS > 0)[0].to("meta", non_blocking=True)
    assert moved.elements is None
    assert moved.structure.seqlens.cu_q.is_meta and moved.structure.allowed.is_meta


@pytest.mark.parametrize("name", ["sliding", "two-sided", "chunked"])
def test_compiled_code_tells_a_window_from_chunks(name):
    function, size = (
        (STRUCTURED | OVERLAID)[name],
        {"sliding": 3, "two-sided": 2, "chunked": 4}[name],
    )
    config = SimpleNamespace(sliding_window=size, attention_chunk_size=4)
    causal = name != "two-sided"
    skips = {"allow_is_causal_skip": causal, "allow_is_bidirectional_skip": not causal}

    def build():
        return build_mask(BATCH, *PLACES[0], function, local_size=size, config=config, **skips)

    torch._dynamo.reset()
    ours = torch.compile(build, backend="eager", fullgraph=True)()
    assert (ours.structure.overlay is None) == (name in STRUCTURED)
    assert torch.equal(ours.tensor(), masks(function)[1])
