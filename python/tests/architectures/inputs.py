"""Guesses a model's inputs from the names of its arguments."""

import contextlib
import inspect

import torch

_LENGTH = 8


def candidates(model):
    """Inputs that may fit, with those that reach the most parts first."""
    arguments = inspect.signature(model.forward).parameters
    config, random = model.config, torch.Generator().manual_seed(3)
    ids = torch.randint(3, 60, (1, _LENGTH), generator=random)
    text = {it: ids for it in ("input_ids", "decoder_input_ids") if it in arguments}
    if "input_ids" in text and "attention_mask" in arguments:
        text["attention_mask"] = torch.ones_like(ids)
    if "dataset_index" in arguments:
        text["dataset_index"] = torch.tensor([1])

    for name, shape, more in _signals(config):
        if name not in arguments or any(it not in arguments for it in more):
            continue
        signal = {name: torch.randn(shape, generator=random), **more}
        if (marked := _with_placeholders(model, text, signal, arguments)) is not None:
            yield marked | signal
        yield text | signal
        if "input_ids" in text:
            yield {it: ids for it in text if it == "decoder_input_ids"} | signal
    if text:
        yield text
    if "inputs_embeds" in arguments and (width := _setting(config, "hidden_size")):
        yield {"inputs_embeds": torch.randn(1, _LENGTH, width, generator=random)}


def _setting(config, *names, default=None):
    """A setting of the model, or of one of its parts."""
    parts = [getattr(config, it, None) for it in ("vision_config", "audio_config")]
    for part in (*parts, config, *(getattr(config, it, None) for it in config.sub_configs)):
        for name in names:
            with contextlib.suppress(Exception):
                if value := getattr(part, name):
                    return value
    return default


def _pair(size):
    return tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)


def _signals(config):
    """Each image or sound as the argument's name, a shape, and the arguments that go with it."""
    channels = _setting(config, "num_channels", "in_channels", default=3)
    channels = channels if type(channels) is int else 3
    image = (channels, *_pair(_setting(config, "image_size", default=64)))
    if type(patch := _setting(config, "patch_size")) is int:
        frames = _setting(config, "temporal_patch_size", default=1)
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
        yield "pixel_values", (16, channels * frames * patch**2), grid
        for name in ("pixel_values", "hidden_states"):
            yield name, (16, channels * frames * patch**2), {"grid_thw": grid["image_grid_thw"]}
    if all(type(it) is int and it <= 512 for it in image):
        yield "pixel_values", (1, *image), {}
        for name in ("pixel_values", "pixel_values_videos"):
            yield name, (1, _setting(config, "num_frames", default=2), *image), {}
    yield "pixel_values", (1, channels, 128, 128), {}
    bins = _setting(
        config, "num_mel_bins", "feature_projection_input_dim", "feature_size", default=80
    )
    yield "input_features", (1, bins, 2 * _setting(config, "max_source_positions", default=32)), {}
    yield "input_features", (1, 64, bins), {}
    yield "input_values", (1, 1920), {}
    yield "input_values", (1, 1, 1920), {}
    yield "input_values", (1, _setting(config, "max_length", default=64), bins), {}
    if steps := _setting(config, "context_length"):
        yield "past_values", (1, steps, _setting(config, "num_input_channels", default=1)), {}
        yield "past_values", (1, steps), {}


def _with_placeholders(model, text, signal, arguments):
    """The text, with a token for each of the image's features."""
    token = _setting(model.config, "image_token_id", "image_token_index")
    if token is None or "input_ids" not in text or "pixel_values" not in signal:
        return None
    try:
        with torch.no_grad():
            features = model.get_image_features(**signal).pooler_output
        features = features[0] if isinstance(features, list | tuple) else features
    except Exception:
        return None
    ids = text["input_ids"]
    ids = torch.cat([ids[:, :2], torch.full((1, features[..., 0].numel()), token), ids[:, 2:]], 1)
    marked = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if "mm_token_type_ids" in arguments:
        marked["mm_token_type_ids"] = (ids == token).int()
    return text | marked
