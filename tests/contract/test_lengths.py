"""Values of `seqlens` that are out of range: an error on the CPU, an assertion on a GPU."""

import dataclasses
import math
import subprocess
import sys

import pytest
import torch

import attn_dispatch as ad
from tests.backends.triton_workers import interpreted
from tests.oracle import assert_matches

STEP = {"is_causal": True, "align": "bottom_right"}
WINDOW = STEP | {"window": (7, 0)}


def call(kind, *values, device="cpu", longest=16):
    """Query, key and value for two sequences of up to 16 keys, and their `seqlens`."""
    first, *rest = (torch.tensor(x, dtype=torch.int32, device=device) for x in values)
    shapes, seqlens = {
        "packed": lambda: ([(1, 20)] * 2, ad.Packed(first, rest[0], longest, longest)),
        "lengths": lambda: ([(2, 1), (2, 16)], ad.KVLengths(first, *rest)),
        "paged": lambda: ([(2, 1), (8, 4)], ad.Paged(first, *rest)),
        "mixed": lambda: ([(1, 5), (8, 4)], ad.Paged(first, *rest, 3)),
    }[kind]()
    shapes = [(batch, 2, length, 64) for batch, length in (*shapes, shapes[1])]
    return [torch.randn(shape, device=device, dtype=torch.float16) for shape in shapes], seqlens


PAGES = [[0, 1, 2, 3], [4, 5, 6, 7]]
# What the message names, the call, and its options.
WRONG = [
    ("cu_q", ("packed", [0, 10, 21], [0, 10, 20]), {}),
    ("cu_q", ("packed", [0, 17, 20], [0, 10, 20]), {}),
    ("cu_k", ("packed", [0, 10, 20], [0, 10, 9]), {}),
    ("cu_k", ("packed", [0, 10, 20], [-1, 10, 20]), {}),
    ("lengths", ("lengths", [16, 17]), {}),
    ("lengths", ("lengths", [-1, 3]), {}),
    ("starts", ("lengths", [16, 3], [-1, 0]), {}),
    ("lengths", ("paged", PAGES, [17, 3]), {}),
    ("block_table", ("paged", [[0, 1, 2, 8], PAGES[1]], [13, 3]), {}),
    ("block_table", ("paged", [[-1, -1, 2, 3], PAGES[1]], [15, 3]), WINDOW),
    ("block_table", ("mixed", [[-1, -1, 2, 3], PAGES[1]], [16, 3], [0, 2, 5]), WINDOW),
    ("cu_q", ("mixed", PAGES, [16, 16], [0, 1, 5]), STEP),
]
RIGHT = [
    (("packed", [2, 2, 18], [0, 16, 20]), {}),
    (("lengths", [16, 0], [16, 3]), {}),
    (("paged", [[0, 1, 2, 8], [-1] * 4], [12, 0]), {}),
    (("paged", [[-1, 99, 2, 3], PAGES[1]], [16, 3]), WINDOW),
    (("mixed", [[-1] * 4, PAGES[1]], [16, 9], [0, 0, 3]), STEP),
]


@pytest.mark.parametrize(("name", "given", "options"), WRONG)
def test_on_the_cpu_it_is_an_error(name, given, options):
    qkv, seqlens = call(*given)
    with pytest.raises(ValueError, match=f"seqlens.{name}"):
        ad.attention(*qkv, seqlens=seqlens, **options)


@pytest.mark.parametrize(("given", "options"), RIGHT)
def test_an_entry_that_no_query_needs_may_hold_anything(device, given, options):
    qkv, seqlens = call(*given, device=device)
    tidy = seqlens
    if isinstance(seqlens, ad.Paged):
        tidy = dataclasses.replace(seqlens, block_table=seqlens.block_table.clamp(0, 7))

    def with_stray_entries(query, key, value, **options):
        if "window" in options:  # these pages were freed
            key, value = (
                x.index_fill(0, tidy.lengths.new([0, 1]).long(), math.nan) for x in (key, value)
            )
        return ad.attention(query, key, value, **options | {"seqlens": seqlens})

    assert_matches(with_stray_entries, *qkv, seqlens=tidy, backward=False, **options)


def assert_in_the_interpreter(given, options):
    from triton.runtime.interpreter import interpreter_builder as builder

    from tests.backends import triton_cases
    from tests.backends.triton_decode import cases as decoding

    qkv, seqlens = call(*given)
    attention = decoding.attention if isinstance(seqlens, ad.Paged) else triton_cases.attention
    usual = builder.options
    builder.options = dataclasses.replace(usual, debug=True, sanitize_overflow=False)
    try:
        with decoding.planned_for(90), triton_cases.tiles_of(80, interpreted=True):
            attention(*qkv, seqlens=seqlens, **options)
    except Exception as error:
        return str(error)
    finally:
        builder.options = usual


@pytest.mark.parametrize(("name", "given", "options"), WRONG + [(None, *row) for row in RIGHT])
def test_our_kernels_assert_by_the_same_rules(name, given, options):
    pytest.importorskip("triton")
    message = interpreted(assert_in_the_interpreter, given, options)
    assert f"seqlens.{name}" in message if name else message is None


def go_wrong_in_a_graph(backend, kind):
    values = ([0, 10, 20],) * 2 if kind == "packed" else (PAGES, [16, 3])
    qkv, seqlens = call(kind, *values, device="cuda")
    ad.attention(*qkv, seqlens=seqlens, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ad.attention(*qkv, seqlens=seqlens, backend=backend)
    graph.replay()
    print(f"right so far: {qkv[0].isfinite().all().item()}", flush=True)
    (seqlens.cu_k if kind == "packed" else seqlens.block_table).add_(5)
    graph.replay()
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "kind"),
    [("triton_fused", "packed"), ("triton_decode", "paged"), ("torch_flash", "packed")],
)
def test_on_a_gpu_it_is_a_device_side_assertion(backend, kind):
    code = f"from {__name__} import *; go_wrong_in_a_graph({backend!r}, {kind!r})"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "right so far: True" in ended.stdout
    assert "device-side assert" in ended.stderr
    assert "seqlens." in ended.stderr + ended.stdout
