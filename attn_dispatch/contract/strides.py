"""The layouts that vectorised kernels read and write."""

from torch import Tensor

from attn_dispatch import torch_private

ALIGNMENT = 16  # bytes
MAX_ROW_STRIDE = 2**22  # offsets within a tile of up to 256 rows stay in int32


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


def rows_like(x: Tensor, width: int) -> Tensor:
    """An empty 4-D tensor with rows of this width, and with its heads inside if `x` has them so.

    A caller who holds (batch, length, heads, dim) then gets a contiguous result.
    """
    batch, heads, length, _ = x.shape
    heads_inside = 0 < x.stride(1) < x.stride(2) and length > 1 and heads * width < MAX_ROW_STRIDE
    inner = (width, heads * width) if heads_inside else (length * width, width)
    return x.new_empty_strided((batch, heads, length, width), (heads * length * width, *inner, 1))
