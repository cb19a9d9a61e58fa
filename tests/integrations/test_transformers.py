"""Small random models against eager attention."""

import pytest

from tests.integrations.models import (
    DECODERS,
    WINDOW,
    assert_same_generation,
    assert_same_training,
    is_structured,
    padded,
    small,
)

every_decoder = pytest.mark.parametrize("name", DECODERS)


@every_decoder
@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_and_gradients(name, side):
    inputs = padded(side=side)
    calls = assert_same_training(small(name), inputs, inputs["attention_mask"].bool())
    assert all(call.is_causal and is_structured(call) for call in calls)
    assert any(call.window == (WINDOW - 1, 0) for call in calls) == (
        "sliding_window" in DECODERS[name]
    )


@every_decoder
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "num_beams": 2},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
        {"use_cache": False},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
@pytest.mark.parametrize("lengths", [(11, 7, 2), (3, 3)], ids=["padded", "short"])
def test_generation(name, options, lengths):
    calls = assert_same_generation(small(name), padded(lengths), **options)
    assert all(map(is_structured, calls))
