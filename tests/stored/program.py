"""The program whose files are held beside it. To hold a release's, run it under that release."""

import sys
from pathlib import Path

import torch

import attn_dispatch as ad


def calls():
    """(query, key, value), options."""

    def qkv(batch=2, q_len=32, kv_len=32, kv_heads=4, dtype=torch.float32, trains=False):
        shapes = ((batch, 4, q_len, 16), *[(batch, kv_heads, kv_len, 16)] * 2)
        return [torch.rand(shape, dtype=dtype, requires_grad=trains) for shape in shapes]

    offsets = torch.tensor([0, 9, 20, 32])
    pages = ad.Paged(torch.arange(8).view(2, 4), torch.tensor([32, 11]))
    blocks = ad.BlockSparse(torch.ones(8, 8).tril(), 16)
    yield qkv(kv_heads=2, trains=True), {"is_causal": True, "enable_gqa": True}
    yield qkv(dtype=torch.bfloat16), {"is_causal": True, "window": (7, 0)}
    yield qkv(q_len=1), {"attn_mask": torch.ones(2, 1, 1, 32, dtype=torch.bool)}
    yield qkv(), {"softcap": 30.0, "sinks": torch.zeros(4)}
    yield qkv(batch=1), {"seqlens": ad.Packed(offsets, offsets, 12, 12)}
    yield (qkv(q_len=1)[0], *qkv(batch=8, kv_len=8)[1:]), {"seqlens": pages}
    yield qkv(q_len=128, kv_len=128), {"attn_mask": blocks}
    yield qkv(), {"linear": ad.Linear(None), "is_causal": True}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    ad.configure(cache_dir=folder)
    with ad.record() as decisions:
        for tensors, options in calls():
            ad.attention(*tensors, **options)
    decisions.report().save_workloads(folder / "calls.toml")
