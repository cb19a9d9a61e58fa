"""Inputs for a model of any transformers family, guessed from what its arguments are called."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

Inputs = dict[str, Any]

LENGTH = 16
PADDING = 5


def guesses(model: PreTrainedModel) -> Iterator[Inputs]:
    """Batches of two with no padding, the fullest first. Most will not fit the model."""
    takes = inspect.signature(model.forward).parameters
    words = torch.randint(5, 20, (2, LENGTH))
    end = _setting(model, "eos_token_id", part="text_config")
    # CLIP pools at the end of the text, or at its largest token. Neither may be padding.
    words[:, -PADDING - 1] = end if type(end) is int and end > 20 else 20
    decoder = {"decoder_input_ids": words[:, :7]} if "decoder_input_ids" in takes else {}
    text = {"input_ids": words} if "input_ids" in takes else {}
    for media in (*_patches(model), *_images(model), *_sounds(model), *_series(model)):
        if text and (marked := _with_placeholders(model, words, media)):
            yield marked | media | decoder
        if not (text and _setting(model, "image_token_id", "image_token_index")):
            yield text | media | decoder
    if text:
        yield text | decoder
        yield text | decoder | {"bbox": torch.zeros(2, LENGTH, 4, dtype=torch.long)}
    width = _setting(model, "hidden_size", "d_model")
    for name in ("inputs_embeds", "hidden_states", "query_embeds"):
        if name in takes and width:
            yield {name: torch.randn(2, LENGTH, width)}


def padded(model: PreTrainedModel, inputs: Inputs, side: str) -> Inputs | None:
    """With padding in the second row. None if the model has no way to be told of it."""
    names = ("input_ids", "inputs_embeds", "input_values", "input_features")
    x = next((inputs[name] for name in names if name in inputs), None)
    if x is None or "attention_mask" not in inspect.signature(model.forward).parameters:
        return None
    mask = torch.ones(2, x.shape[1], dtype=torch.long)
    mask[1, -(PADDING if "input_ids" in inputs else x.shape[1] // 3) :] = 0
    return inputs | {"attention_mask": mask if side == "right" else mask.flip(1)}


def _setting(model: PreTrainedModel, *names: str, part: str = "") -> Any:
    configs = (getattr(model.config, part, None), model.config)
    found = (getattr(config, name, None) for config in configs for name in names)
    return next((x for x in found if x is not None), None)


def _vision(model: PreTrainedModel, *names: str, default: int) -> tuple[int, int]:
    """A setting that may be one number, or a height and a width."""
    x = _setting(model, *names, part="vision_config") or default
    return (
        (x[-2], x[-1])
        if isinstance(x, list | tuple) and len(x) > 1
        else (int(torch.tensor(x)),) * 2
    )


def _patches(model: PreTrainedModel) -> Iterator[Inputs]:
    """Two images of different sizes, end to end."""
    takes = inspect.signature(model.forward).parameters
    patch, _ = _vision(model, "patch_size", default=16)
    grids = torch.tensor([[1, 4, 4], [1, 4, 8]])
    if "target_sizes" in takes and "pixel_values" in takes:
        yield {"pixel_values": torch.randn(1, 3, patch, 48 * patch), "target_sizes": grids[:, 1:]}
    if "spatial_shapes" in takes:
        real = (torch.arange(32) < grids.prod(1, keepdim=True)).long()
        pixels = torch.randn(2, 32, 3 * patch**2)
        yield {"pixel_values": pixels, "pixel_attention_mask": real, "spatial_shapes": grids[:, 1:]}
    if "pixel_position_ids" in takes:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
        yield {"pixel_values": torch.rand(2, 36, 3 * patch**2), "pixel_position_ids": places}
    if grid := next((x for x in takes if x in ("grid_thw", "image_grid_thw")), None):
        name = "pixel_values" if "pixel_values" in takes else next(iter(takes))
        frames, _ = _vision(model, "temporal_patch_size", "patch_temporal", default=1)
        merged = patch * _vision(model, "spatial_merge_size", default=1)[0]
        extra = {"merge_sizes": torch.tensor([2, 2])} if "merge_sizes" in takes else {}
        shapes = [(3 * frames * patch**2,), (3 * patch**2,), (3, patch, patch), (merged, merged, 3)]
        for shape in dict.fromkeys(shapes):
            yield {name: torch.randn(48, *shape), grid: grids} | extra
        yield {name: torch.randn(1, 48, 3, patch, patch), grid: grids}


def _images(model: PreTrainedModel) -> Iterator[Inputs]:
    takes = inspect.signature(model.forward).parameters
    name = next((x for x in ("pixel_values", "pixel_values_videos") if x in takes), None)
    if name is None:
        return
    channels, _ = _vision(model, "num_channels", "in_channels", default=3)
    size = _vision(model, "image_size", default=64)
    if max(size) <= 512:
        image = torch.randn(2, channels, *size)
        if "image_sizes" in takes:
            yield {name: image, "image_sizes": torch.tensor([size] * 2)}
        yield {name: image}
        for frames in dict.fromkeys((_vision(model, "num_frames", default=2)[0], 1)):
            yield {name: torch.randn(2, frames, channels, *size)}
    yield {name: torch.randn(2, channels, 256, 256)}


def _sounds(model: PreTrainedModel) -> Iterator[Inputs]:
    takes = inspect.signature(model.forward).parameters
    names = ("input_dim", "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    bins = _setting(model, *names, part="encoder_config") or 80
    if "input_values" in takes:
        for shape in [(4000,), (1, 8000), (_setting(model, "max_length") or 64, bins)]:
            yield {"input_values": torch.randn(2, *shape)}
    if "input_features" not in takes:
        return
    if "feature_lens" in takes:
        yield {"input_features": torch.randn(bins, 500), "feature_lens": torch.tensor([350, 150])}
    frames = 2 * (_setting(model, "max_source_positions") or 100)
    for shape in [(96, bins), (bins, frames)]:
        inputs = {"input_features": torch.randn(2, *shape)}
        yield inputs
        if "input_features_mask" in takes:
            length = 96 if shape[0] == 96 else frames
            yield inputs | {"input_features_mask": torch.ones(2, length, dtype=torch.long)}


def _series(model: PreTrainedModel) -> Iterator[Inputs]:
    takes = inspect.signature(model.forward).parameters
    if "past_time_features" in takes:
        past = torch.randn(2, model.config.context_length + max(model.config.lags_sequence))
        future = torch.randn(2, model.config.prediction_length)
        yield {
            "past_values": past, "past_time_features": past[..., None][..., :0],
            "past_observed_mask": torch.ones_like(past),
            "future_values": future, "future_time_features": future[..., None][..., :0],
        }  # fmt: skip
    elif "past_values" in takes:
        length = _setting(model, "context_length") or 64
        yield {"past_values": torch.randn(2, length, _setting(model, "num_input_channels") or 1)}
        yield {"past_values": torch.randn(2, length)}


def _with_placeholders(model: Any, words: Tensor, media: Inputs) -> Inputs | None:
    """Text with a token for each of the images' features, and room for padding on either side."""
    token = _setting(model, "image_token_id", "image_token_index")
    features = None
    if token is not None and "pixel_values" in media:
        with contextlib.suppress(Exception):
            features = model.get_image_features(**media, return_dict=True).pooler_output
    if features is None:
        return None
    if len(features) != 2:
        features = (
            torch.cat(tuple(features)) if isinstance(features, list | tuple) else features
        ).chunk(2)
    counts = [x.numel() // x.shape[-1] for x in features]
    ids = words.repeat(1, 2 + max(counts) // LENGTH)[:, : LENGTH + max(counts)]
    ids[ids > 20] = 20  # the end of the text may be the placeholder too
    for row, count in enumerate(counts):
        ids[row, PADDING + 2 : PADDING + 2 + count] = token
    takes = inspect.signature(model.forward).parameters
    kinds = {"mm_token_type_ids": (ids == token).long()} if "mm_token_type_ids" in takes else {}
    return {"input_ids": ids} | kinds
