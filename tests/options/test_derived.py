"""A layout's tables outlive the work that any stream has queued on them."""

import gc

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.options.derived import lend
from tests.problems import on, qkv


def test_each_stream_is_recorded_once(monkeypatch):
    table, recorded, streams = torch.ones(1), [], {"home"}
    monkeypatch.setattr(table, "record_stream", recorded.append)
    for stream in ("home", "side", "side", "home", "other"):
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _, stream=stream: stream)
        lend([table], streams)
    assert recorded == ["side", "other"]


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("backend", ["gather_sparse", "triton_sparse", "naive"])
def test_a_layout_may_be_dropped_while_a_side_stream_has_its_call_queued(backend, home):
    tensors = qkv((1, 2, 512, 64), device="cuda", dtype=torch.float16)
    sparse = ad.BlockSparse(ad.BlockSparse.bigbird(512, 64, heads=2).layout.to(home), 64)
    expected = on(backend)(*tensors, sparse)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        on(backend)(*tensors, sparse)  # a stream's first allocations may wait for the GPU
        torch.cuda._sleep(10**9)
        found = on(backend)(*tensors, sparse)
    del sparse
    gc.collect(1)
    # Whatever was freed is overwritten, by zeros so that a stale index stays in range.
    filler = [torch.zeros(512, dtype=torch.uint8, device="cuda") for _ in range(8192)]
    torch.cuda.synchronize()
    del filler
    torch.testing.assert_close(found, expected)
