"""Accounts for a checkpoint in full: each tensor has a source, and each key a use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..._errors import DataError, InvalidError
from ..._native import Buffer, Store
from . import folder
from .initial_values import work_out
from .library import Library, library_of
from .slots import Slots
from .ties import untie

_NAMES_SHOWN = 4


class Saved(NamedTuple):
    """A tensor that comes from the checkpoint."""

    key: str
    nbytes: int
    dtype: torch.dtype
    """The type that the model uses it in."""


@dataclass
class Account:
    """Where a model's tensors come from. Those that are in neither table are the model's own."""

    slots: list[Slots]
    """The tensors, as the checkpoint ties them."""
    saved: dict[Slots, Saved]
    worked_out: dict[Slots, torch.Tensor]
    library: Library
    settings: dict[str, object]


def account(
    model: torch.nn.Module,
    all_slots: list[Slots],
    path: Path,
    variant: str | None,
    keep: Sequence[str],
    ignore: Sequence[str],
) -> Account:
    """Changes nothing. A refusal gives every reason that it has found."""
    buffers = Store("cpu").open_checkpoint(path, variant=variant)
    library, prefix = _library_within(model)
    home = folder.folder_of(path)
    config = folder.config_of(home)

    kept = _kept(all_slots, keep)
    wanted = [it for it in all_slots if _is_saved(it) and it not in kept]
    own = {
        alias: (slots, name)
        for slots in all_slots
        for name in slots.names
        for alias in (name, _without_peft(name, prefix))
    }
    targets = library.targets(buffers, {alias: slots.get() for alias, (slots, _) in own.items()})

    held: dict[Slots, dict[str, str]] = {it: {} for it in wanted}
    unused, twice, converted = {}, [], []
    for key, target in targets.items():
        slots, name = own.get(target.name, (None, ""))
        if slots is None:
            unused[key] = target.name
        elif slots in held and target.is_converted:
            converted.append(key)
        elif slots in held and held[slots].setdefault(name, key) != key:
            twice.append(f"{held[slots][name]} and {key}")
    pairs = [(it, name, key) for it in held for name, key in held[it].items()]

    worked_out, lacking = {}, []
    for slots in (it for it in wanted if not held[it]):
        may_lack = library.may_lack(_without_peft(slots.names[0], prefix))
        if may_lack and (value := work_out(model, slots)) is not None:
            worked_out[slots] = value
        else:
            lacking.append(slots.names[0])
    needless = library.needless(unused, [key for _, _, key in pairs], config)
    unused_keys = [it for it in unused if it not in needless and not _is_among(it, ignore)]

    reasons = _of_folder(library.model, path, config)
    if converted:
        # Its other findings would only be what follows from this one.
        reasons += _about(converted, "has {} that transformers merges, splits or reorders: {}")
    else:
        reasons += _about(twice, "has {} twice: {}")
        reasons += _mismatches([(it.get(), name, key, buffers[key]) for it, name, key in pairs])
        reasons += _about(lacking, "lacks {} of the model's: {} (`keep` names those that stay)")
        reasons += _about(
            unused_keys, "has {} that the model has no place for: {} (`ignore` leaves them out)"
        )
    if reasons:
        raise DataError(f"{path} {'; it '.join(reasons)}", "Checkpoint", path=path)

    in_order = {
        it: {n: keys[n] for n in it.names if n in keys} for it, keys in held.items() if keys
    }
    saved = {
        it: Saved(key, buffers[key].nbytes, library.dtype_of(targets[key].name, it.get().dtype))
        for it, key in untie(in_order, buffers, path, variant).items()
    }
    others = [it for it in all_slots if it not in in_order]
    settings = {} if home is None else library.settings(home)
    return Account([*saved, *others], saved, worked_out, library, settings)


def _library_within(model: Any) -> tuple[Library, str]:
    """The rules of the model that PEFT or `torch.compile` has wrapped, and its prefix."""
    inner = getattr(model, "_orig_mod", model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    name = next(name for name, module in model.named_modules() if module is inner)
    return library_of(inner), f"{name}." if name else ""


def _without_peft(name: str, prefix: str) -> str:
    return name.removeprefix(prefix).replace(".base_layer.", ".").replace(".original_module.", ".")


def _is_saved(slots: Slots) -> bool:
    return slots.is_parameter or any(
        name not in module._non_persistent_buffers_set for module, name in slots.places
    )


def _is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, it) or fnmatchcase(name, f"{it}.*") for it in patterns)


def _kept(all_slots: list[Slots], keep: Sequence[str]) -> set[Slots]:
    kept = set()
    for pattern in keep:
        found = [it for it in all_slots if any(_is_among(name, [pattern]) for name in it.names)]
        if not found:
            raise InvalidError(f"`keep` has {pattern!r}, which is no tensor or module of the model")
        for slots in found:
            if slots.get().is_meta and _is_saved(slots):
                message = f"`keep` names {slots.names[0]}, which is on the meta device"
                raise InvalidError(f"{message}; give it a value first")
        kept.update(found)
    return kept


def _of_folder(model: Any, path: Path, config: dict[str, Any]) -> list[str]:
    reasons = []
    if folder.is_quantized(config) and getattr(model, "hf_quantizer", None) is None:
        reasons.append("has a `quantization_config`, and the model's layers aren't quantized")
    if folder.has_adapter(path):
        reasons.append(
            "has an adapter (adapter_config.json), which `from_pretrained` would apply; "
            "merge it, or pass the base's own file or index as `checkpoint`"
        )
    return reasons


def _mismatches(pairs: list[tuple[torch.Tensor, str, str, Buffer]]) -> list[str]:
    shapes, types = [], []
    for ours, name, key, theirs in pairs:
        if not _can_convert(getattr(torch, theirs.dtype, None), ours.dtype):
            types.append(f"{key} is {theirs.dtype}, for a model's {ours.dtype}")
        elif tuple(ours.shape) != theirs.shape:
            shapes.append(f"{name} has the shape {tuple(ours.shape)}, but {key} has {theirs.shape}")
    return [
        *_about(types, "has {} whose type a cast can't change, as it would miss their scales: {}"),
        *_about(shapes, "has {} of another shape: {}"),
    ]


def _can_convert(stored: torch.dtype | None, used: torch.dtype) -> bool:
    """Integers and floats of 8 bits or fewer are codes, which mean nothing without their scales."""

    def kind(dtype: torch.dtype) -> object:
        is_code = dtype.is_floating_point and dtype.itemsize == 1
        return dtype if is_code else (dtype.is_floating_point, dtype.is_complex)

    return stored is not None and kind(stored) == kind(used)


def _about(names: list[str], text: str) -> list[str]:
    if not names:
        return []
    some = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    return [text.format(f"{len(names)} tensor{'s' * (len(names) > 1)}", some)]
