"""Keeps a tensor subclass from changing which kernels PyTorch's attention layers choose."""

import sys
from typing import Any

import torch

_LAYERS = frozenset(
    getattr(torch.nn, it).forward.__code__
    for it in ("MultiheadAttention", "TransformerEncoder", "TransformerEncoderLayer")
)


class hidden_from_attention(classmethod):  # type: ignore[type-arg]
    """In place of `classmethod`, for a `__torch_function__` that those layers don't see.

    They give up their fused kernels for any tensor that has one, and the other path gives other
    values.
    """

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if sys._getframe(1).f_code in _LAYERS:
            return torch._C._disabled_torch_function_impl
        return super().__get__(instance, owner)
