"""Refuses the step of an optimizer that was made before its model was offloaded.

It has the parameters that the model had then, which get no gradients, so it would train nothing.
"""

from __future__ import annotations

import functools
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...._errors import InvalidError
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
    if torch.compiler.is_compiling() or not _WATCHED:
        return
    parameters = (it for group in optimizer.param_groups for it in group["params"])
    idle = {id(it) for it in parameters if it.grad is None and it.requires_grad}
    for old, now in (it for origins in list(_WATCHED) if idle for it in origins.replaced()):
        if id(old) in idle and now.grad is not None and (source := source_of(now)):
            raise InvalidError(
                f"the optimizer has {source.name} as it was before `offload`, and so would never "
                "train it; make the optimizer after the offload"
            )
