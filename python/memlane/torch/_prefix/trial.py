"""Tries on a few tokens whether a model can go on from a prefix, before any prefix is restored.

That finds what no setting gives away, such as attention to later tokens, or a state that the model
keeps outside its KV cache. It also shows what the model's pages hold.
"""

import copy
from typing import Any

import torch

from ..._errors import Error
from .bypass import Bypass, cache_name
from .computing import arguments_for, compute_rest
from .pages import Layout, states_of

_HEAD, _WHOLE = 4, 16
# Kernels for other shapes round otherwise, and products of float32 may be rounded to TF32.
_ROUNDINGS, _LEAST_TOLERANCE = 8, 4e-3


def try_out(model: Any, settings: Any, arguments: dict[str, Any]) -> Layout:
    """`arguments` are those of a call that has passed `check_call`, and stay as they are."""
    name, device = cache_name(arguments), model.device
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    tokens = (torch.arange(_WHOLE, device=device)[None] * 7 + 5) % vocabulary

    def prefill(past: Any, length: int) -> None:
        given = arguments_for(tokens[:, :length], arguments | {name: past})
        compute_rest(model, tokens[:, :length], settings, given)

    head, whole, restored = (copy.deepcopy(arguments[name]) for _ in range(3))
    try:
        prefill(head, _HEAD)
        layout = Layout.of(head, _HEAD)
        prefill(whole, _WHOLE)
        for index, layer in enumerate(head.layers):
            restored.update(layer.keys, layer.values, index)
        prefill(restored, _WHOLE)
    except (Bypass, Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Bypass(f"the model failed to go on from a prefix: {error!r}") from error
    if any(Layout.of(it, _WHOLE) != layout for it in (whole, restored)):
        raise Bypass("the shape of the model's KV cache depends on the prompt")
    if not all(map(_is_close, states_of(restored), states_of(whole))):
        raise Bypass("the model gives other results after a prefix than in one pass")
    return layout


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """By the median token of the head and of the rest, as rounding may change a token's experts."""
    kind = found.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else found.dtype
    tolerance = max(_ROUNDINGS * torch.finfo(dtype).eps, _LEAST_TOLERANCE)
    ours, theirs = (it[0].float().cpu().transpose(0, 1).flatten(1) for it in (found, expected))
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-30)
    return all(it.median().item() <= tolerance for it in (errors[:_HEAD], errors[_HEAD:]))
