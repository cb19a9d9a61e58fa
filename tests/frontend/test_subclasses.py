"""Tensor subclasses and function modes keep the meaning that they give to SDPA."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import attn_dispatch as ad
from tests.oracle import formula
from tests.problems import qkv

close = torch.testing.assert_close


def doubles():
    return qkv((1, 2, 3, 8), kv_len=5, dtype=torch.float64)


class Bare(torch.Tensor):
    pass


class Negating(torch.Tensor):
    """Looks up SDPA's name at each call, as CausalBias does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return -result if func is F.scaled_dot_product_attention else result


class NegatingMode(TorchFunctionMode):
    """Knows SDPA by the name that it imported."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return -result if func is sdpa else result


class Halved(torch.Tensor):
    """Stores half of its value."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, value):
        return torch.Tensor._make_subclass(cls, value / 2)

    def __init__(self, value):
        self.value = value

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.value, (args, kwargs or {}))
        return func(*args, **kwargs)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    ("bias", "align"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_causal_bias_inside_the_patch_and_after_it(bias, align, by_name):
    tensors = doubles()
    wanted = formula(*tensors, is_causal=True, align=align)
    with ad.patch_sdpa():
        function = sdpa if by_name else F.scaled_dot_product_attention
        close(function(*tensors, bias(3, 5)), wanted)
        close(function(*tensors, attn_mask=bias(3, 5)), wanted)
    close(function(*tensors, bias(3, 5)), wanted)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("place", range(4))
def test_a_subclass_with_its_own_sdpa_gets_the_call(place, patched):
    tensors = [*doubles(), torch.randn(3, 5, dtype=torch.float64)]
    wanted = formula(*tensors[:3], attn_mask=tensors[3])
    close(ad.attention(*tensors), wanted)  # a kept plan must not serve the subclass
    tensors[place] = tensors[place].as_subclass(Negating)
    with ad.patch_sdpa() if patched else contextlib.nullcontext():
        name = F.scaled_dot_product_attention
        for function in (ad.attention, name):
            close(function(*tensors).as_subclass(torch.Tensor), -wanted)
        assert F.scaled_dot_product_attention is name
    with pytest.raises(TypeError, match=r"Negating has its own .* cannot take softcap"):
        ad.attention(*tensors, softcap=5.0)


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}])
@pytest.mark.parametrize("place", range(3))
def test_a_subclass_with_its_own_operators_is_not_read_as_memory(place, options):
    tensors = list(doubles())
    wanted = formula(*tensors, **options)
    close(ad.attention(*tensors, **options), wanted)
    tensors[place] = Halved(tensors[place])
    with ad.record() as decisions:
        close(ad.attention(*tensors, **options), wanted)
    assert [decision.chosen for decision in decisions] == (["naive"] if options else [])


def test_a_subclass_that_overrides_nothing_is_dispatched_and_comes_back():
    query, key, value = doubles()
    with ad.record() as decisions:
        found = ad.attention(query.as_subclass(Bare), key, value, window=(1, 1))
    assert type(found) is Bare and len(decisions) == 1
    close(found.as_subclass(torch.Tensor), formula(query, key, value, window=(1, 1)))


def test_an_sdpa_of_the_sinks_own_does_not_matter():
    tensors, sinks = doubles(), torch.randn(2, dtype=torch.float64)
    found = ad.attention(*tensors, sinks=sinks.as_subclass(Negating))
    close(found.as_subclass(torch.Tensor), formula(*tensors, sinks=sinks))


def test_a_function_mode_sees_a_patched_call():
    tensors = doubles()
    with ad.patch_sdpa(), ad.record() as decisions:
        with NegatingMode():
            found = F.scaled_dot_product_attention(*tensors)
        with torch.device("cpu"):  # a mode too, which leaves SDPA alone
            F.scaled_dot_product_attention(*tensors)
    close(found, -formula(*tensors))
    assert len(decisions) == 1


def compiled_result(function, kind, tensors, **settings):
    torch._dynamo.reset()
    function = torch.compile(lambda *x, f=function: f(*x), backend="eager", **settings)
    return function(tensors[0].as_subclass(kind), *tensors[1:]).as_subclass(torch.Tensor)


@pytest.mark.parametrize(("kind", "dispatched"), [(Bare, 1), (Negating, 0)])
def test_a_compiled_call_gives_what_compiled_sdpa_gives(kind, dispatched):
    tensors = doubles()
    with ad.record() as decisions:
        close(*(compiled_result(f, kind, tensors, fullgraph=True) for f in (ad.attention, sdpa)))
    assert len(decisions) == dispatched


def test_a_compiled_call_inside_the_patch_reaches_the_override():
    tensors = doubles()
    with ad.patch_sdpa():
        found = compiled_result(F.scaled_dot_product_attention, Negating, tensors)
    close(found, -formula(*tensors))
