"""Runs a call that autograd must record on the stand-ins themselves.

Autograd then saves stand-ins, and the operations below it lease them, in both passes. So the graph
is the resident model's, and keeps no weight's bytes.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import get_gradient_edge

from .._arguments import mapped
from .._writes import written
from .calling import is_stand_in
from .source import NO_MEMORY, Source, View, flattened
from .views import CONVERSIONS

if TYPE_CHECKING:
    from .weight import Weight

# They look at their weights' memory before they come to any operation.
_NEED_MEMORY = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu", "tolist", "__dlpack__"})


class _Call(threading.local):
    is_autocast = False
    """Whether the casts that this thread makes are autocast's."""


_CALL = _Call()


def is_tracked(func: Any, inputs: list[torch.Tensor]) -> bool:
    if not (torch.is_grad_enabled() and any(it.requires_grad for it in inputs)):
        return False
    return not (getattr(func, "__module__", None) or "").startswith("torch.distributed")


def call(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]
) -> Any:
    """Subclasses' functions must be off."""
    needs_copies = name in _NEED_MEMORY or any(map(_has_own_functions, inputs))
    if not needs_copies or any(map(is_stand_in, written(func, args, kwargs))):
        before, is_own_cast = _CALL.is_autocast, name in CONVERSIONS or name == "type"
        _CALL.is_autocast = torch._C._is_any_autocast_enabled() and not is_own_cast
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if NO_MEMORY not in str(error) or any(map(is_stand_in, written(func, args, kwargs))):
                raise
        finally:
            _CALL.is_autocast = before
    copies = {id(it): it.clone() for it in inputs if is_stand_in(it)}
    args, kwargs = mapped((args, kwargs), lambda it: copies.get(id(it), it))
    with torch._C._EnableTorchFunction():
        return func(*args, **kwargs)


def differentiate(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Starts a backward pass that names a stand-in. All of the pass inherits whether subclasses'
    functions are on, so the call must not come here again.
    """
    with torch.enable_grad():
        outputs = mapped(args[0], lambda it: it.clone() if is_stand_in(it) else it)
        edges = mapped(args[1:], lambda it: get_gradient_edge(it) if is_stand_in(it) else it)  # type: ignore[arg-type, return-value]
    # Edges have no shape to make zeros of.
    materializes = kwargs.get("materialize_grads")
    with torch._C._EnableTorchFunction():
        if not materializes:
            return func(outputs, *edges, **kwargs)
        found = func(outputs, *edges, **kwargs | {"materialize_grads": False, "allow_unused": True})
        pairs = zip(found, args[1], strict=True)
        return tuple(torch.zeros_like(like) if it is None else it for it, like in pairs)


def _has_own_functions(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    if kind is torch.Tensor or is_stand_in(tensor):
        return False
    return kind.__torch_function__ is not torch._C._disabled_torch_function_impl


def cast_when_used(weight: Weight, options: dict[str, Any]) -> Weight | None:
    """A stand-in for autocast's copy of the weight, which the graph would otherwise keep."""
    source, view, dtype = weight._memlane_source, weight._memlane_view, options.get("dtype")
    is_cast = dtype is not None and options.get("device") in (None, weight.device)
    if not (_CALL.is_autocast and is_cast) or source.lender.is_small(weight.nbytes):
        return None
    assert dtype is not None
    frozen, writes = weight._memlane_share(view, False), source.writes

    def compute() -> torch.Tensor:
        source.check_unchanged(writes)
        with torch._C._EnableTorchFunction(), torch.no_grad():
            return flattened(frozen.to(dtype))[0].view(torch.uint8)

    cast = Source(source.name, None, dtype, source.lender, compute, weight.numel() * dtype.itemsize)
    cast.is_weight = False
    like = torch.empty_strided(view.shape, view.strides, device="meta")
    return weight._memlane_over(
        cast, View(dtype, view.shape, torch.empty_like(like).stride()), False
    )
