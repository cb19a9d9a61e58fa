"""The backend against a stand-in, and the stand-in against flash-attn 2's own source."""

import ast
import inspect
import os
from importlib import metadata
from pathlib import Path

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch import compat
from attn_dispatch.backends.flash_attn2 import FlashAttn2
from attn_dispatch.contract.machine import installed
from tests.backends.optional import flash_attn2_stand_in as stand_in
from tests.installs import install, on_the_path
from tests.oracle import assert_matches
from tests.problems import check_if_eligible, on, qkv, random_problem

NAME = "flash_attn2_on_cpu"


@pytest.fixture
def on_the_cpu(tmp_path):
    source = Path(stand_in.__file__).read_text()
    with on_the_path(tmp_path):
        files = {"flash_attn/__init__.py": "", "flash_attn/flash_attn_interface.py": source}
        install(tmp_path, "flash-attn", "2.8.3", files)
        requires = [need for need in FlashAttn2.requires if not isinstance(need, ad.Sm)]
        ad.register(type("OnCpu", (FlashAttn2,), {"name": NAME, "requires": requires}))
        yield


def test_random_calls(on_the_cpu):
    problems = (random_problem(seed, "cpu") for seed in range(250))
    assert sum(check_if_eligible(NAME, *tensors, **options) for tensors, options in problems) > 15


@pytest.mark.parametrize("slopes", [(4,), (2, 4)])
@pytest.mark.parametrize("causal", [False, True])
def test_alibi_under_a_soft_cap(on_the_cpu, slopes, causal):
    tensors = qkv((2, 4, 9, 20), kv_len=30, kv_heads=2, dtype=torch.float16)
    options = {"alibi_slopes": torch.rand(slopes) / 4, "softcap": 2.0, "align": "bottom_right"}
    options |= {"is_causal": causal, "return_lse": not causal, "enable_gqa": True}
    assert_matches(on(NAME), *tensors, **options)


@pytest.mark.parametrize("cu_q", [None, [0, 1, 1, 2], [1, 2, 4, 5]])
def test_pages_of_256(on_the_cpu, cu_q):
    query = torch.randn((3, 4, 2, 16) if cu_q is None else (1, 4, 6, 16)).half()
    key, value = torch.randn(2, 4, 2, 256, 16).half()
    packing = () if cu_q is None else (torch.tensor(cu_q), int(torch.tensor(cu_q).diff().max()))
    pages = ad.Paged(torch.tensor([[2, 0], [-1, -1], [3, -1]]), torch.tensor([300, 0, 7]), *packing)
    options = {"is_causal": True, "align": "bottom_right", "return_lse": True, "enable_gqa": True}
    assert_matches(on(NAME), query, key, value, seqlens=pages, backward=False, **options)


def real_signatures():
    name = "flash_attn/flash_attn_interface.py"
    if folder := os.environ.get("FLASH_ATTN_2_SOURCE"):
        path = Path(folder, name)
    elif installed("flash-attn"):
        path = metadata.distribution("flash-attn").locate_file(name)
    else:
        pytest.skip("set FLASH_ATTN_2_SOURCE to flash-attn's unpacked source distribution")
    functions = [n for n in ast.parse(path.read_text()).body if isinstance(n, ast.FunctionDef)]
    return {
        node.name: ([a.arg for a in node.args.args], [*map(ast.literal_eval, node.args.defaults)])
        for node in functions
    }


@pytest.mark.parametrize(
    "function",
    [
        stand_in._flash_attn_forward,
        stand_in._flash_attn_backward,
        stand_in._flash_attn_varlen_forward,
        stand_in._flash_attn_varlen_backward,
        stand_in.flash_attn_with_kvcache,
        compat.flash_attn_func,
        compat.flash_attn_varlen_func,
        compat.flash_attn_with_kvcache,
    ],
)
def test_signatures_are_the_real_ones(function):
    parameters = inspect.signature(function).parameters
    defaults = [p.default for p in parameters.values() if p.default is not p.empty]
    assert (list(parameters), defaults) == real_signatures()[function.__name__]
