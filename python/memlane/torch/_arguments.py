"""The tensors among a call's arguments or results."""

from collections.abc import Callable
from typing import Any

import torch


def mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value`, with every tensor in it changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        items = {key: mapped(item, change) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in value) else items
    if isinstance(value, list | tuple):
        changed = [mapped(item, change) for item in value]
        if any(new is not old for new, old in zip(changed, value, strict=True)):
            return getattr(value, "_make", type(value))(changed)
    return value


def tensors(value: Any) -> list[torch.Tensor]:
    """Every tensor in `value`, at any depth of lists, tuples and dictionaries."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return []
