"""Has a model compute the tokens that follow those in its KV cache."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from .bypass import cache_name


def compute_rest(model: Any, tokens: torch.Tensor, settings: Any, arguments: dict[str, Any]) -> Any:
    """In chunks, `transformers` would start from the first token whatever the KV cache has."""
    if (step := settings.prefill_chunk_size) is None:
        return type(model)._prefill(model, tokens, settings, arguments)
    whole, length = copy.copy(settings), tokens.shape[1]
    whole.prefill_chunk_size = None
    for start in range(arguments[cache_name(arguments)].get_seq_length(), length, step):
        head = tokens[:, : start + step]
        outputs = type(model)._prefill(model, head, whole, arguments_for(head, arguments))
    return outputs


def arguments_for(tokens: torch.Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a call that has passed `check_call`, for other tokens."""
    given = arguments | {"attention_mask": torch.ones_like(tokens)}
    if given.get("position_ids") is not None:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        given["position_ids"] = positions.expand_as(tokens)
    return given


def may_be_compiled(modules: Iterable[torch.nn.Module]) -> bool:
    return any(it._compiled_call_impl or "forward" in vars(it) for it in modules)
