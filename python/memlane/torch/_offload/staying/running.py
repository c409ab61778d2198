"""Finds the modules that are being called, on any thread, and the tensors that they may use."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

import torch

from ..quantized.lending import Forward
from ..quantized.state import parts_of
from ..source import MODULE_CALL


def runs_elsewhere(models: Iterable[torch.nn.Module]) -> bool:
    return any(it for thread, it in _running(models).items() if thread != threading.get_ident())


def ids_in_use(models: Iterable[torch.nn.Module]) -> set[int]:
    """Those of the running modules' tensors, whose addresses they may have taken."""
    running = (it for stack in _running(models).values() for it in stack)
    return {id(it) for module in running for it in tensors_of(module)}


def tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """Its own, which may be weights."""
    if isinstance(vars(module).get("forward"), Forward):
        return list(parts_of(module).values())
    return [it for it in module._parameters.values() if it is not None]


def _running(models: Iterable[torch.nn.Module]) -> dict[int, list[torch.nn.Module]]:
    """The models' modules that each thread is in."""
    # No local may hold this frame, or it would keep every caller's locals until a collection.
    found = dict(map(_modules_in, sys._current_frames().items()))
    if not any(found.values()):
        return {}
    ours = {id(it) for model in models for it in model.modules()}
    return {key: [it for it in stack if id(it) in ours] for key, stack in found.items()}


def _modules_in(thread: tuple[int, FrameType]) -> tuple[int, list[torch.nn.Module]]:
    frames = (frame for frame, _ in traceback.walk_stack(thread[1]))
    return thread[0], [it.f_locals["self"] for it in frames if it.f_code is MODULE_CALL]
