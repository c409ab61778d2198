"""Gives a layer of quantized experts only those that its tokens have chosen.

Its kernels take whole tensors by their addresses, so no single operation shows what they use. For
one call, the layer has just the chosen experts, in their order, and the choices are renumbered.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from ..calling import is_stand_in
from ..quantized.classes import class_of, is_wrapper
from ..reading import copied
from .lookups import Call, is_in_rows, takes_few, used_experts, with_rows


def narrowed(
    module: torch.nn.Module, args: Any, kwargs: dict[str, Any]
) -> AbstractContextManager[Call] | None:
    """`None` unless it is such a layer of `transformers`, and the call takes few of its experts."""
    count = vars(module).get("num_experts")
    choices = kwargs.get("top_k_index", args[1] if len(args) > 1 else None)
    if type(count) is not int or type(choices) is not torch.Tensor or torch.is_grad_enabled():
        return None
    if choices.dtype != torch.int64 or not takes_few(choices.numel(), count):
        return None
    own = [it for it in (*module._parameters.values(), *module._buffers.values()) if it is not None]
    parts = [part for it in own for part in _parts(it)]
    is_paged = any(is_stand_in(it) and it._memlane_source.table for it in parts)
    is_by_expert = all(it.dim() and it.shape[0] == count and not class_of(it) for it in own + parts)
    if not (is_paged and is_by_expert) or getattr(module, "_is_expert_parallel", False):
        return None
    return _narrowed(module, count, choices, (args, kwargs))


@contextmanager
def _narrowed(
    module: torch.nn.Module, count: int, choices: torch.Tensor, call: Call
) -> Iterator[Call]:
    is_used = choices.new_zeros(count).index_fill_(0, choices.reshape(-1), 1)
    used, renumbered = used_experts(is_used, choices.numel()), (is_used.cumsum(0) - 1)[choices]
    tables: list[dict[str, Any]] = [module._parameters, module._buffers]
    before = [(table, name, it) for table in tables for name, it in table.items() if it is not None]
    try:
        for table, name, tensor in before:
            table[name] = _rows_of(tensor, used)
        vars(module)["num_experts"] = len(used)
        args = tuple(renumbered if it is choices else it for it in call[0])
        yield args, {key: renumbered if it is choices else it for key, it in call[1].items()}
    finally:
        vars(module)["num_experts"] = count
        for table, name, tensor in before:
            table[name] = tensor


def _parts(tensor: Any) -> list[torch.Tensor]:
    if not is_wrapper(tensor):
        return [tensor]
    return [it for name in tensor.__tensor_flatten__()[0] for it in _parts(getattr(tensor, name))]


def _rows_of(tensor: Any, used: torch.Tensor) -> torch.Tensor:
    if is_wrapper(tensor):
        names, context = tensor.__tensor_flatten__()
        inner = {it: _rows_of(getattr(tensor, it), used) for it in names}
        shape = (len(used), *tensor.shape[1:])
        return type(tensor).__tensor_unflatten__(inner, context, shape, tensor.stride())  # type: ignore[no-any-return]
    if is_stand_in(tensor):
        source, view = tensor._memlane_source, tensor._memlane_view
        table = source.table
        if table and source.flat is None and is_in_rows(view, table.rows, source.count):
            return with_rows(view, len(used)).within(source.lender.pager.gather(source, used, True))
        tensor = view.within(copied(source))
    # Not every type of 8 bits can be indexed.
    data = tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
    return data[used].view(tensor.dtype)  # type: ignore[no-any-return]
