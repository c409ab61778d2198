"""A step of a Flux transformer that is larger than the device budget, beside group offloading."""

import traceback
from collections.abc import Iterator
from functools import partial
from typing import Any

import accelerate
import diffusers
import torch
from diffusers import FluxTransformer2DModel
from diffusers.hooks import apply_group_offloading
from harness import Outcome, Settings, Skipped, beside_the_fastest, describe, note, take_turns
from passes import Passes, Side, narrow
from weights import copy_into, packed_size, pinned

CASE = "diffusion-step"
DEVICE_BUDGET = 3 << 29
# An image of 512 pixels is 32 by 32 patches.
PATCHES = 32
TEXT_TOKENS = 512


def cases(settings: Settings) -> Iterator[Outcome]:
    heads, share = narrow(24, settings.scale(CASE))
    given, rounds = inputs(settings.device), 3 if settings.quick else 5
    flux = Passes(partial(skeleton, heads), lambda model: model(**given).sample, settings.device)
    ours = flux.ours(flux.model_of(flux.weights), int(DEVICE_BUDGET * share))
    if peers := group_offloads(flux):
        yield beside_the_fastest(CASE, rounds, ours, peers)
    else:
        yield Skipped.with_figure(CASE, take_turns(rounds, ours)[0], "group offloading didn't run")


def skeleton(heads: int) -> Any:
    """With 24 heads it has 10 GB in bf16. Its weights are on the meta device."""
    with accelerate.init_empty_weights(include_buffers=False):
        model = FluxTransformer2DModel(
            num_layers=8, num_single_layers=16, num_attention_heads=heads
        )
    return model.eval()


def inputs(device: str) -> dict[str, torch.Tensor]:
    """What `FluxPipeline` passes in one step."""
    across = torch.arange(float(PATCHES))
    tensors = {
        "hidden_states": torch.randn(1, PATCHES * PATCHES, 64),
        "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), across, across),
        "txt_ids": torch.zeros(TEXT_TOKENS, 3),
    }
    return {name: it.to(device, torch.bfloat16) for name, it in tensors.items()}


def group_offloads(flux: Passes) -> dict[str, Side]:
    """Both of its levels, with streams. They find the weights pinned, and so share them."""
    weights = copy_into(pinned(packed_size(flux.weights), flux.device), flux.weights)
    has_streams, sides = flux.device == "cuda", {}
    for level in "block_level", "leaf_level":
        name = f"group offload of diffusers {diffusers.__version__}, {level}, with streams"
        try:
            model = flux.model_of(weights)
            apply_group_offloading(
                model,
                flux.expected.device,
                offload_type=level,
                num_blocks_per_group=1,
                use_stream=has_streams,
                record_stream=has_streams,
            )
            # Its first pass finds the order, and the second is the first to load ahead.
            flux.forward(model)
            sides[name] = flux.side(model)
        except Exception as error:
            traceback.print_exc()
            note(f"{name} failed: {describe(error)}")
    return sides
