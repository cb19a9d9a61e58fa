"""One sequence across the ranks of a `torch.distributed` group."""

from attn_dispatch.frontend import overrides
from attn_dispatch.parallel import context
from attn_dispatch.parallel.api import attention, explain
from attn_dispatch.parallel.sharding import shard, unshard

__all__ = ["attention", "explain", "shard", "unshard"]

overrides.across_ranks = context.attention
