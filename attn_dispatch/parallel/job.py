"""A call across ranks, as every rank knows it."""

from typing import NamedTuple

from attn_dispatch.api import Names
from attn_dispatch.contract.call import Call
from attn_dispatch.frontend.arguments import Options
from attn_dispatch.parallel.zigzag import Zigzag


class ShardedJob(NamedTuple):
    """What is the same on every rank."""

    call: Call  # as one process would see it
    options: Options  # for 4-D tensors in layout "bhsd"
    ranks: int
    backend: Names = None

    @property
    def queries(self) -> Zigzag:
        return Zigzag(self.call.q_len, self.ranks)

    @property
    def keys(self) -> Zigzag:
        return Zigzag(self.call.kv_len, self.ranks)
