"""A small model, trained across the ranks and held against one process that runs the formula."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from attn_dispatch import parallel
from tests.oracle import formula

LENGTH, WIDTH, HEADS, STEPS = 24, 64, 4, 3


class Block(nn.Module):
    def __init__(self, learnt=(), **options):
        super().__init__()
        self.qkv, self.mix = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.learnt = nn.ParameterDict({name: torch.randn(shape) for name, shape in learnt})
        self.options, self.attend, self.recompute = options, formula, False

    def forward(self, x):
        return checkpoint(self._mixed, x, use_reentrant=False) if self.recompute else self._mixed(x)

    def _mixed(self, x):
        tensors = (
            self.qkv(x).unflatten(2, (2 * HEADS, -1)).split([HEADS, HEADS // 2, HEADS // 2], 2)
        )
        options = {"layout": "bshd", "enable_gqa": True, **self.options, **self.learnt}
        return x + self.mix(self.attend(*tensors, **options).flatten(2))


def trains_like_one_process(wrapper, device="cpu", split="batch", recompute=False, backend=None):
    """Each rank takes its share of the batch, or of the sequence."""
    blocks = [
        Block(is_causal=True),
        Block([("sinks", (HEADS,)), ("attn_mask", (HEADS, LENGTH, LENGTH))], window=(7, 0)),
        Block(is_causal=True, linear=ad.Linear()),
    ]
    reference = nn.Sequential(*blocks[: 1 if backend else None]).to(device)
    model, rank, size = copy.deepcopy(reference), dist.get_rank(), dist.get_world_size()
    attend = (
        ad.attention if split == "batch" else functools.partial(parallel.attention, strategy=split)
    )
    for block in model:
        block.attend, block.recompute = functools.partial(attend, backend=backend), recompute
    if wrapper == "fsdp2":
        mesh = dist.init_device_mesh(device, (size,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    reference.double()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (model, reference)]
    for _ in range(STEPS):
        batch = torch.randn(2 * size, LENGTH, WIDTH, device=device)
        own = batch.chunk(size)[rank] if split == "batch" else parallel.shard(batch, dim=1)
        model(own).square().mean().backward()
        reference(batch.double()).square().mean().backward()
        for ours, exact in zip(model.parameters(), reference.parameters(), strict=True):
            grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
            assert (grad - exact.grad).norm() < 1e-4 * exact.grad.norm()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
