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


def match(
    model: torch.nn.Module, all_slots: list[Slots], path: str | PathLike[str]
) -> dict[Slots, str]:
    """The checkpoint's name for each of the model's tensors that it has."""
    buffers = Store("cpu").open_checkpoint(path)
    keys = _renamed(model, list(buffers)) | {key: key for key in buffers}
    # A model with a head can load the checkpoint of one without, and the reverse.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."

    found = {}
    for slots in all_slots:
        names = slots.names if _is_saved(slots) else []
        names = [*names, *(it.removeprefix(prefix) for it in names), *(prefix + it for it in names)]
        key = next((keys[name] for name in names if name in keys), None)
        if key is None:
            continue
        ours, theirs = tuple(slots.get().shape), buffers[key].shape
        if ours != theirs:
            message = f"{slots.names[0]} has the shape {ours}, but {key} in {path} has {theirs}"
            raise DataError(message, "Checkpoint", path=path)
        found[slots] = key

    lacking = [it for it in all_slots if it.is_parameter and it not in found]
    missing = [it.names[0] for it in lacking if it.get().is_meta or not found]
    if missing:
        some = ", ".join(missing[:3]) + (", ..." if len(missing) > 3 else "")
        message = f"{path} lacks {len(missing)} of the model's weights: {some}"
        raise DataError(message, "Checkpoint", path=path)
    return found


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
