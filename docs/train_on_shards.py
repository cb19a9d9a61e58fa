"""Train one attention layer on a sequence that is cut across the ranks.

torchrun --standalone --nproc-per-node 2 docs/train_on_shards.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from attn_dispatch import parallel

LENGTH, WIDTH, HEADS = 512, 128, 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        return self.mix(parallel.attention(q, k, v, is_causal=True, layout="bshd").flatten(2))


on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(0)  # every rank draws the same sequence, and keeps its shard
sequence = torch.randn(1, LENGTH, WIDTH, device=device)
running_mean = sequence.cumsum(1) / torch.arange(1, LENGTH + 1, device=device)[:, None]
x, target = (parallel.shard(whole, dim=1) for whole in (sequence, running_mean))

model = DistributedDataParallel(Layer().to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(21):
    loss = nn.functional.mse_loss(model(x), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
