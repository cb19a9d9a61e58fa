import functools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn_dispatch as ad
from attn_dispatch.backends import chunked_linear
from tests.backends import linear_cases
from tests.backends.linear_cases import Case
from tests.oracle import assert_matches

attention = functools.partial(ad.attention, backend="chunked_linear")


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(chunked_linear, "CHUNK", 8)
    monkeypatch.setattr(chunked_linear, "SPAN_ELEMENTS", {"cuda": 1})


@pytest.mark.parametrize("seed", range(40))
def test_matches_the_formula(short_spans, seed, device):
    pick = random.Random(seed).choice
    case = Case(
        pick([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
        pick([1, 7, 8, 33, 100]),
        pick([8, 13]),
        pick([1, 8, 20]),
        pick(["elu", "relu", None]),
        batch=pick([1, 2]),
        heads=pick([1, 2]),
        group=pick([1, 3]),
        normalize=pick([True, True, False]),
        state=pick([True, False]),
        padded=pick([True, False]),
        layout=pick(["bhsd", "bshd"]),
    )
    case.check(attention, device)


@pytest.mark.parametrize("how", ["top_left", "bottom_right", "not causal"])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 70), (45, 90), (90, 45), (70, 1)])
def test_unequal_lengths(short_spans, q_len, kv_len, how):
    case = Case(torch.float32, 90, 8, 12, batch=2, heads=2, group=2, state=True, padded=True)
    (query, key, value), options = case.arguments()
    options["attn_mask"] = options["attn_mask"][..., :kv_len]
    options |= {"is_causal": False} if how == "not causal" else {"align": how}
    tensors = query[:, :, :q_len], key[:, :, :kv_len], value[:, :, :kv_len]
    assert_matches(attention, *tensors, **options)


@pytest.mark.parametrize("backend", ["chunked_linear", "naive"])
@pytest.mark.parametrize("how", ["self", "top_left", "bottom_right", "not causal"])
def test_packed(backend, how, device):
    case = Case(torch.float32, 100, 8, 12, heads=2, group=2, padded=how != "self")
    (query, key, value), options = case.arguments(device)
    cu_q = torch.tensor([2, 9, 9, 80, 81, 97], device=device)
    cu_k = cu_q if how == "self" else torch.tensor([2, 40, 45, 90, 90, 97], device=device)
    for x in (query, key, value):
        x[:, :, :2] = x[:, :, 97:] = torch.nan
    state = torch.randn(5, 2, 8, 12, device=device), 1 + torch.rand(5, 2, 8, device=device)
    options["linear"] = ad.Linear(state=ad.LinearState(*state), return_state=True)
    options["seqlens"] = ad.Packed(cu_q, cu_k, 71, 71)
    options["is_causal"] = how != "not causal"
    options["align"] = "bottom_right" if how == "bottom_right" else "top_left"
    assert_matches(functools.partial(ad.attention, backend=backend), query, key, value, **options)


@pytest.mark.parametrize("cuts", [[4], [1, 2, 3], [64, 65, 199]])
def test_pieces_equal_one_call(cuts):
    case = Case(torch.float32, 200, 8, 8, batch=2, heads=2, state=True, padded=True)
    linear_cases.check_pieces_equal_one_call(attention, case, cuts)


def test_deterministic_mode(device):
    torch.use_deterministic_algorithms(True)
    try:
        Case(torch.float32, 200, 8, 8).check(attention, device)
    finally:
        torch.use_deterministic_algorithms(False)


def test_float16_at_65536_tokens():
    linear_cases.check_float16_at_65536_tokens(attention)


def test_empty_rows_and_nan():
    linear_cases.check_empty_rows_and_nan(attention, torch.float32)


def test_second_derivatives():
    tensors, options = Case(torch.float64, 5, 3, 2).arguments()
    tensors = [x.requires_grad_() for x in tensors]
    assert torch.autograd.gradgradcheck(functools.partial(attention, **options), tensors)


def test_compiled():
    case = Case(torch.float32, 70, 8, 8, state=True)
    case.check(torch.compile(attention, backend="aot_eager", fullgraph=True))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = (x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("is_causal", [True, False])
def test_no_temporary_outgrows_an_input(is_causal):
    tensors, options = Case(torch.float32, 40_000, 32, 32).arguments()
    tensors = [x.requires_grad_() for x in tensors]
    with LargestTensor() as largest:
        attention(*tensors, **options | {"is_causal": is_causal}).sum().backward()
    assert largest.elements == tensors[0].numel()
