"""`Scaled`: keys or values in 8 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True, eq=False)
class Scaled:
    """Stands as `key` or `value`, and means `data.float() * scale`.

    `data` is float8_e4m3fn or float8_e5m2. `scale` is a number, or a float32 tensor shaped (),
    (key heads,) or (batch, key heads). Under `Packed` and `Paged`, its batch counts sequences.
    Neither takes a gradient.
    """

    data: Tensor
    scale: Tensor | float
