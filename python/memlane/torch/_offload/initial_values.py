"""Works out the tensors that no checkpoint has, such as a rotary embedding's frequencies."""

import contextlib
import copy
import itertools
from typing import Any

import torch

from .slots import Slots


def work_out(model: torch.nn.Module, slots: Slots) -> torch.Tensor | None:
    """The value that the model's own initialiser gives a tensor, if that is always the same."""
    (module, name), path = slots.places[0], slots.names[0].split(".")[:-1]
    for depth in range(len(path), -1, -1):
        initialise = getattr(model.get_submodule(".".join(path[:depth])), "_init_weights", None)
        if initialise is not None:
            with torch.random.fork_rng(devices=[]):
                # Only a value that depends neither on what was there nor on chance is the one.
                first, second = (_initialised(module, name, initialise, fill) for fill in (0, 1))
            if not first.is_meta and torch.equal(first, second):
                return first
    # Before version 5, `transformers` fills such a buffer only in the constructor.
    if hasattr(module, "config") and next(module.parameters(), None) is None:
        with contextlib.suppress(TypeError), torch.device("cpu"):
            return type(module)(module.config).get_buffer(name)
    return None


def _initialised(module: torch.nn.Module, name: str, initialise: Any, fill: int) -> torch.Tensor:
    """Works on a twin, so that the module's own tensors stay as they are."""
    stand_ins: dict[int, Any] = {}
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        stand_ins[id(tensor)] = torch.empty_like(tensor, device="meta")
    for tensor in (getattr(module, name), *module.buffers(recurse=False)):
        stand_ins[id(tensor)] = torch.full_like(tensor, fill, device="cpu")
    twin = copy.deepcopy(module, stand_ins)
    with torch.no_grad(), torch.device("cpu"):
        initialise(twin)
    value: torch.Tensor = getattr(twin, name)
    return value
