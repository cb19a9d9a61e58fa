"""Cases drawn from a seed: the calls of common models, at sizes that nothing was tuned for."""

import math
import random
from collections.abc import Callable
from typing import Any

from attn_dispatch.bench.workloads import CallSpec, Case, validated

GROUP = "random"
MAX_DRAWN = 1000
CPU_SHRINK = 32  # lengths and batches are this many times smaller on a CPU

# Query heads, key heads and head dim.
DECODERS = (
    *((32, 8, 128), (32, 32, 128), (64, 8, 128), (28, 4, 128), (24, 8, 128), (16, 2, 128)),
    *((12, 12, 64), (32, 4, 64), (14, 2, 64), (71, 1, 64), (32, 32, 80), (32, 32, 96)),
    *((16, 8, 256), (8, 1, 256)),
)
ENCODERS = ((6, 6, 64), (12, 12, 64), (16, 16, 64), (12, 12, 32), (16, 16, 72), (16, 16, 80))
DENOISERS = ((8, 8, 40), (8, 8, 80), (10, 10, 64), (16, 16, 72), (24, 24, 64), (24, 24, 128))

Keys = dict[str, Any]


class Dice(random.Random):
    def size(self, least: int, most: int) -> int:
        """Even in the logarithm, and a power of two one time in three."""
        power = self.uniform(math.log2(least), math.log2(most))
        return round(2 ** (round(power) if self.random() < 1 / 3 else power))

    def square(self, models: tuple[tuple[int, int, int], ...], length: int) -> Keys:
        """With a batch that brings it to between 4,096 and 32,768 tokens."""
        heads, kv_heads, head_dim = self.choice(models)
        batch = max(self.size(4096, 32768) // length, 1)
        return {"shape": [batch, heads, kv_heads, length, length, head_dim], "train": True}

    def cached(self, batch: int, queries: int) -> Keys:
        """With at most 2^29 elements of keys."""
        heads, kv_heads, head_dim = self.choice(DECODERS)
        length = self.size(1024, 32768)
        batch = min(batch, 2**29 // (kv_heads * length * head_dim))
        return {"shape": [batch, heads, kv_heads, min(queries, length), length, head_dim]}


def _causal(dice: Dice) -> Keys:
    return dice.square(DECODERS, dice.size(512, 8192)) | {"causal": True}


def _step(dice: Dice) -> Keys:
    cache = dice.choice(({}, {"mask": "key_padding"}, {"page": 16}))
    return dice.cached(dice.size(1, 128), 1) | cache


def _encoder(dice: Dice) -> Keys:
    return dice.square(ENCODERS, dice.size(64, 2048)) | {"mask": "key_padding"}


def _vision(dice: Dice) -> Keys:
    return dice.square(ENCODERS, dice.randint(7, 37) ** 2 + dice.choice((0, 1, 5)))


def _diffusion(dice: Dice) -> Keys:
    keys = dice.square(DENOISERS, dice.size(32, 128) * dice.size(32, 64))
    return keys | {"train": dice.random() < 0.5}


def _cross(dice: Dice) -> Keys:
    keys = _diffusion(dice)
    keys["shape"][4] = dice.choice((77, 120, 226, 512))
    return keys


def _chunk(dice: Dice) -> Keys:
    keys = dice.cached(dice.size(1, 4), dice.size(2, 2048))
    return keys | {"causal": True, "align": "bottom_right"}


def _padded(dice: Dice) -> Keys:
    return dice.square(DECODERS, dice.size(256, 4096)) | {"mask": "causal_padded"}


def _packed(dice: Dice) -> Keys:
    keys = dice.square(DECODERS, dice.size(4096, 16384))
    keys["shape"][0] = 1
    return keys | {"causal": True, "docs": dice.size(2, 64)}


def _window(dice: Dice) -> Keys:
    keys = dice.square(DECODERS, dice.size(4096, 16384))
    return keys | {"causal": True, "window": [dice.choice((128, 512, 1024, 2048)) - 1, 0]}


def _sparse(dice: Dice) -> Keys:
    layout = {"block": dice.choice((16, 32, 64, 128)), "density": dice.randint(3, 25) / 100}
    return dice.square(ENCODERS, 128 * dice.size(16, 64)) | layout


# They take turns, so that every seed has them all. The commonest come more than once.
KINDS: tuple[Callable[[Dice], Keys], ...] = (
    *(_causal, _step, _encoder, _vision, _diffusion, _chunk, _padded, _packed),
    *(_causal, _step, _window, _cross, _sparse, _causal, _step),
)


def drawn_cases(count: int, seed: int, *, small: bool = False) -> list[Case]:
    """The same for a seed on every machine. A larger `count` only adds cases."""
    dice, cases = Dice(seed), []
    for number in range(count):
        kind = KINDS[number % len(KINDS)]
        keys = kind(dice)
        keys["dtype"] = "float16" if dice.random() < 0.25 else "bfloat16"
        if small:
            keys["dtype"] = "float32"
            for axis in (0, 3, 4):
                keys["shape"][axis] = -(-keys["shape"][axis] // CPU_SHRINK)
        name = f"{number + 1:02}-{kind.__name__[1:]}-{'x'.join(map(str, keys['shape']))}"
        cases.append(Case(name, GROUP, validated(CallSpec, keys, name)))
    return cases
