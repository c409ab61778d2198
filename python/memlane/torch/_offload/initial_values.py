"""Works out the tensors that no checkpoint has, such as a rotary embedding's frequencies."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .slots import Slots
from .twins import empty_twin, without_peft


def work_out(model: torch.nn.Module, slots: Slots) -> torch.Tensor | None:
    """The value that the model's own initialiser gives a tensor, if that is always the same."""
    for initialise, module, path in _initialisers(model, slots.names[0].split(".")):
        with torch.random.fork_rng(devices=[]):
            # Only a value that depends neither on what was there nor on chance is the one.
            first, second = (_initialised(module, path, initialise, fill) for fill in (0, 1))
        if not first.is_meta and torch.equal(first, second):
            return first
    # Before version 5, `transformers` fills such a buffer only in the constructor.
    module, name = slots.places[0]
    if hasattr(module, "config") and next(module.parameters(), None) is None:
        with contextlib.suppress(TypeError), torch.device("cpu"):
            return type(module)(module.config).get_buffer(name)
    return None


def _initialisers(
    model: torch.nn.Module, parts: list[str]
) -> Iterator[tuple[Any, torch.nn.Module, str]]:
    """Each function with a module to call it on, and the tensor's path there, the nearest first.

    Most fill a tensor when they are given its own module, and some when given one around that.
    """
    around = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]
    for depth in reversed(range(len(parts))):
        if parts[depth] != without_peft(parts[depth]):
            continue
        for owner in reversed(around[: depth + 1]):
            if (initialise := getattr(owner, "_init_weights", None)) is not None:
                yield initialise, around[depth], without_peft(".".join(parts[depth:]))


def _initialised(module: torch.nn.Module, path: str, initialise: Any, fill: int) -> torch.Tensor:
    """Works on a twin, so that the module's own tensors stay as they are."""
    twin, (prefix, _, name) = empty_twin(module), path.rpartition(".")
    holder = twin.get_submodule(prefix)
    for table in (holder._parameters, holder._buffers):
        for key, old in table.items():
            if old is not None and (key == name or table is holder._buffers):
                table[key] = torch.full(old.shape, fill, dtype=old.dtype, device="cpu")
    with torch.no_grad(), torch.device("cpu"):
        initialise(twin)
    value: torch.Tensor = getattr(holder, name)
    return value
