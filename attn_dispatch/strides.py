"""Whether a vectorised kernel can read a tensor where it lies."""

from torch import Tensor

from attn_dispatch import torch_private

ALIGNMENT = 16  # bytes


def is_aligned(x: Tensor) -> bool:
    """Rows are dense, each starts on 16 bytes, and no dimension is expanded."""
    *outer, inner = x.stride()
    if inner != 1 or torch_private.address(x) % ALIGNMENT:
        return False
    item = x.element_size()
    for size, stride in zip(x.shape, outer, strict=False):
        # Kernels check the stride of a dimension of size 1 too.
        if stride * item % ALIGNMENT or (stride == 0 and size > 1):
            return False
    return True
