"""Finds a model's tensors in a checkpoint, and works out those that no checkpoint has."""

import contextlib
import copy
import itertools
import sys
from os import PathLike
from typing import Any

import torch

from .._errors import DataError
from .._native import Store
from ._slots import Slots
from ._ties import untie


def match(
    model: torch.nn.Module, all_slots: list[Slots], path: str | PathLike[str]
) -> tuple[list[Slots], dict[Slots, str]]:
    """The model's tensors as the checkpoint ties them, and its name for each that it has."""
    buffers = Store("cpu").open_checkpoint(path)
    keys = _renamed(model, list(buffers)) | {key: key for key in buffers}
    # A model with a head can load the checkpoint of one without, and the reverse.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    taken = {name for slots in all_slots for name in slots.names}

    def key_of(name: str) -> str | None:
        others = (it for it in (name.removeprefix(prefix), prefix + name) if it not in taken)
        return next((keys[it] for it in (name, *others) if it in keys), None)

    held: dict[Slots, dict[str, str]] = {}
    for slots in filter(_is_saved, all_slots):
        for name in slots.names:
            if (key := key_of(name)) is None:
                continue
            if (ours := tuple(slots.get().shape)) != (theirs := buffers[key].shape):
                message = f"{name} has the shape {ours}, but {key} in {path} has {theirs}"
                raise DataError(message, "Checkpoint", path=path)
            held.setdefault(slots, {})[name] = key

    lacking = [it for it in all_slots if it not in held]
    missing = [it.names[0] for it in lacking if it.is_parameter and (it.get().is_meta or not held)]
    if missing:
        some = ", ".join(missing[:3]) + (", ..." if len(missing) > 3 else "")
        message = f"{path} lacks {len(missing)} of the model's weights: {some}"
        raise DataError(message, "Checkpoint", path=path)
    found = untie(held, buffers, path)
    return [*found, *lacking], found


def _is_saved(slots: Slots) -> bool:
    module, name = slots.places[0]
    return slots.is_parameter or name not in module._non_persistent_buffers_set


def _renamed(model: torch.nn.Module, keys: list[str]) -> dict[str, str]:
    """Each key, by the name that `transformers` gives it as it loads."""
    if "transformers" not in sys.modules:
        return {}
    # These aren't part of its stable interface. Without them, a renamed weight counts as missing.
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        changes = get_model_conversion_mapping(model)
        renamings = [change for change in changes if isinstance(change, WeightRenaming)]
        return {rename_source_key(key, renamings, [])[0]: key for key in keys}
    return {}


def work_out(model: torch.nn.Module, slots: Slots) -> torch.Tensor | None:
    """The value of a buffer on the meta device, such as a rotary embedding's frequencies."""
    (module, name), path = slots.places[0], slots.names[0].split(".")[:-1]
    for depth in range(len(path), -1, -1):
        initialise = getattr(model.get_submodule(".".join(path[:depth])), "_init_weights", None)
        if initialise is not None:
            # Only a value that doesn't depend on what was there has been worked out.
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
    for tensor in module.buffers(recurse=False):
        stand_ins[id(tensor)] = torch.full_like(tensor, fill, device="cpu")
    twin = copy.deepcopy(module, stand_ins)
    with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        initialise(twin)
    return twin.get_buffer(name)
