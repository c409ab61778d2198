"""Moves each gradient of an offloaded weight into the store, as soon as autograd has made it.

From then on it is a stand-in, which later passes add to in place, as any operation may.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..source import Lender, room_for
from ..staying.exposure import source_of
from .storing import is_worth_storing, stored

# One gradient is being made while another leaves, and a third comes back to be added to.
_IN_WINDOW = 3


def watch_gradients(weights: Iterable[torch.Tensor], lender: Lender) -> None:
    """Call it before each pass, since weights may have been unfrozen or replaced."""
    sizes = {}
    with torch._C.DisableTorchFunctionSubclass():
        for weight in weights:
            source = source_of(weight) if weight.requires_grad and weight.is_leaf else None
            if source is None or source.lender is not lender or lender.is_small(source.nbytes):
                continue
            sizes[source] = room_for(source.nbytes)
            if _store not in (weight._post_accumulate_grad_hooks or {}).values():
                weight.register_post_accumulate_grad_hook(_store)
    lender.trainable = _IN_WINDOW * max(sizes.values(), default=0), sum(sizes.values())


def _store(weight: torch.Tensor) -> None:
    source = source_of(weight)
    if source is None or source.lender.weights is None:
        return
    lender = source.lender
    with torch._C.DisableTorchFunctionSubclass():
        gradient = weight.grad
        # A view lies in memory that somebody keeps anyway, such as a bucket of DDP.
        if gradient is None or not is_worth_storing(gradient, lender) or gradient._is_view():
            return
        lender.backward_uses += 1
        lender.training.ask("gradients", *lender.trainable)
        weight.grad = stored(gradient, f"the gradient of {source.name}", lender)
