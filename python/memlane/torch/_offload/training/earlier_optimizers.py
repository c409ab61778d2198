"""Refuses the step of an optimizer that has parameters which an offload, or its end, has replaced.

They get no gradients, so it would silently leave their successors untrained.
"""

from __future__ import annotations

import functools
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...._errors import InvalidError
from ..calling import is_stand_in
from ..giving_back import Origins
from ..staying.exposure import source_of

_WATCHED: weakref.WeakSet[Origins] = weakref.WeakSet()


def watch_optimizers(origins: Origins) -> None:
    if origins.replaced():
        _WATCHED.add(origins)
    _hook_all_optimizers()


@functools.cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    parameters = [it for group in optimizer.param_groups for it in group["params"]]
    for weight in filter(is_stand_in, parameters):
        if weight._memlane_source.lender.weights is None and weight.requires_grad:
            raise InvalidError(
                f"the optimizer has {weight._memlane_source.name} as it was before `undo`, when a "
                "graph or a variable held it; make the optimizer anew, and load this one's state"
            )
    ids = set(map(id, parameters)) if _WATCHED else ()
    for old, now in (it for origins in list(_WATCHED) for it in origins.replaced()):
        if id(old) in ids and now.grad is not None and (source := source_of(now)):
            raise InvalidError(
                f"the optimizer has {source.name} as it was before `offload`, and so would never "
                "train it; make the optimizer after the offload"
            )
