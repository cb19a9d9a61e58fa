"""Performer's feature map."""

import math

import torch
from torch import Tensor, nn

from attn_dispatch.options.patterns import checked_int

# Features are e^3 times the textbook's, and lie between e^-11 and e^11, which float16 can hold.
# Each token has one of at least e^3, so any query and key have a product of at least e^-8:
# hundreds of times the default `eps`.
_LOG_GAIN = 3.0
_LOG_LIMIT = 11.0


class Favor(nn.Module):
    """Positive orthogonal random features (FAVOR+), for `Linear(feature_map=...)`.

    `favor(q) @ favor(k)` estimates a constant times `exp(q @ k / sqrt(dim))`, so normalised linear
    attention on these features estimates softmax attention. A token's features depend on that
    token alone. `features` defaults to `dim * ln(dim)`.
    """

    projection: Tensor  # (features, dim)

    def __init__(self, dim: int, features: int | None = None) -> None:
        super().__init__()
        self.dim = checked_int("Favor's dim", dim, minimum=1)
        features = max(int(dim * math.log(dim)), 1) if features is None else features
        self.features = checked_int("Favor's features", features, minimum=1)
        self.register_buffer("projection", torch.empty(self.features, dim))
        self.redraw()

    @torch.no_grad()
    def redraw(self, generator: torch.Generator | None = None) -> None:
        """Draw a new projection. A state made with the old one cannot be continued."""
        blocks = math.ceil(self.features / self.dim)
        device = "cpu" if generator is None else generator.device
        shape = blocks, self.dim, self.dim
        normal = torch.randn(shape, generator=generator, device=device, dtype=torch.float32)
        # With its signs fixed, Q is a uniformly random rotation, and independent of the lengths
        # of the columns that it came from. So each row of the projection is standard normal.
        q, r = torch.linalg.qr(normal)
        lengths = normal.norm(dim=1).copysign(r.diagonal(dim1=1, dim2=2))
        self.projection.copy_((q.mT * lengths[..., None]).flatten(0, 1)[: self.features])

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., dim) to (..., features), in the same dtype."""
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"Favor needs a last dimension of {self.dim}, got {tuple(x.shape)}")
        scaled = x.to(torch.promote_types(x.dtype, torch.float32)) * self.dim**-0.25
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            logs: Tensor = scaled @ self.projection.to(scaled.dtype).T
        # Over draws, exp(logs - half_norm) averages 1. A token so long that none of its features
        # reaches 1 would vanish, so it is scaled up until one does.
        half_norm = scaled.square().sum(-1, keepdim=True) / 2
        shift = torch.minimum(half_norm, logs.amax(-1, keepdim=True)) - _LOG_GAIN
        return (logs - shift).clamp(-_LOG_LIMIT, _LOG_LIMIT).exp().to(x.dtype)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, features={self.features}"
