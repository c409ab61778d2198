"""Accounts for a checkpoint in full: each tensor has a source, and each key a use."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..._errors import DataError, InvalidError
from . import folder
from .initial_values import work_out
from .library import Library, Loaded, Saved, library_of
from .loading.gguf import is_gguf
from .loading.load import Load
from .loading.scales import is_scale, refuse_unscaled
from .slots import Slots, slots_of
from .ties import untie
from .twins import take_quantized_layers, without_peft

_NAMES_SHOWN = 4
_HAS_ADAPTER = (
    "has an adapter (adapter_config.json), which `from_pretrained` would apply; "
    "merge it, or pass the base's own file or index as `checkpoint`"
)


@dataclass
class Checkpoint:
    """What `offload` was told of it."""

    path: Path
    variant: str | None
    keep: Sequence[str]
    ignore: Sequence[str]

    def refuse(self, reasons: list[str]) -> NoReturn:
        raise DataError(f"{self.path} {'; it '.join(reasons)}", "Checkpoint", path=self.path)


@dataclass
class Account:
    """Where a model's tensors come from. Those that are in neither table are the model's own."""

    slots: list[Slots]
    """The tensors, as the checkpoint ties them."""
    saved: dict[Slots, Saved]
    worked_out: dict[Slots, torch.Tensor]
    library: Library
    settings: dict[str, object]


def account(model: torch.nn.Module, checkpoint: Checkpoint, load: Load, undo: ExitStack) -> Account:
    """A refusal gives every reason that it has found.

    The model's only change is that it may get quantized layers, which `undo` takes out again.
    """
    path, (library, prefix) = checkpoint.path, _library_within(model)
    home = folder.folder_of(path)
    config = folder.config_of(home)
    if folder.has_adapter(path):
        checkpoint.refuse([_HAS_ADAPTER])
    if any(it.is_meta for it in model.parameters()) and hasattr(model, "tie_weights"):
        # accelerate's `init_empty_weights` unties them.
        model.tie_weights()  # type: ignore[operator]

    with load.running():
        tensors = load.open(path, checkpoint.variant)[0]
        loaded, layers = _quantized(library, checkpoint, config, load, undo) or (None, [])
        all_slots = slots_of(model)
        own = {
            alias: (slots, name)
            for slots in all_slots
            for name in slots.names
            for alias in (name, without_peft(name.removeprefix(prefix)))
        }
        is_quantized = loaded is not None
        loaded = loaded or library.load(
            load, tensors, {at: it.get() for at, (it, _) in own.items()}
        )

    # Quantized layers have come with their tensors.
    taken = {it for layer in layers for it in layer.modules()}
    filled = {it for it in all_slots if all(module in taken for module, _ in it.places)}
    kept = _kept(all_slots, checkpoint.keep)
    held: dict[Slots, dict[str, Saved]] = {
        it: {} for it in all_slots if _is_saved(it) and it not in kept and it not in filled
    }
    unused = {key: name for key, name in loaded.targets.items() if name not in own}
    twice = []
    for target, saved in loaded.saved:
        slots, name = own.get(target, (None, ""))
        if slots is None:
            unused.setdefault(saved.key, target)
        elif slots in held and (other := held[slots].setdefault(name, saved)) is not saved:
            twice.append(" and ".join(sorted([other.key, saved.key])))
    failed = {at: it for at, it in loaded.failures.items() if own.get(at, [None])[0] not in kept}

    worked_out, lacking = {}, []
    for slots in (it for it in held if not held[it]):
        name = without_peft(slots.names[0].removeprefix(prefix))
        if library.may_lack(name) and (value := work_out(model, slots)) is not None:
            worked_out[slots] = value
        elif name not in failed:
            lacking.append(slots.names[0])
    needless = library.needless(unused, [it for it in tensors if it not in unused], config)
    left = [it for it in unused if it not in needless and not _is_among(it, checkpoint.ignore)]
    wanted = {at: slots.get().dtype for at, (slots, _) in own.items() if slots in held}

    if reasons := [
        *_about([f"{at} ({it})" for at, it in failed.items()], "can't give {}: {}"),
        *_about(twice, "has {} twice: {}"),
        *([] if is_quantized else _codes(tensors, loaded.targets, wanted)),
        *_other_shapes(held),
        *_about(lacking, "lacks {} of the model's: {} (`keep` names those that stay)"),
        *_about(left, "has {} that the model has no place for: {} (`ignore` leaves them out)"),
    ]:
        checkpoint.refuse(reasons)

    in_order: list[Slots] = []
    sources: dict[Slots, Saved] = {}
    for slots in all_slots:
        parts = untie(slots, held[slots], path) if held.get(slots) else {}
        in_order += parts or [slots]
        sources |= parts
    settings = loaded.settings | ({} if home is None else library.settings(home))
    return Account(in_order, sources, worked_out, library, settings)


def _quantized(
    library: Library, checkpoint: Checkpoint, config: dict[str, Any], load: Load, undo: ExitStack
) -> tuple[Loaded, list[torch.nn.Module]] | None:
    """If it takes a quantizer to load it: what that gives, and the model's new layers."""
    is_described = folder.quantization_of(config) is not None
    has_quantizer = getattr(library.model, "hf_quantizer", None) is not None
    if has_quantizer or not (is_described or is_gguf(checkpoint.path)):
        return None
    if (found := library.load_twin(load, checkpoint.path, checkpoint.variant)) is None:
        if is_described:
            checkpoint.refuse(
                ["has a `quantization_config` that the model's library doesn't apply"]
            )
        return None
    twin, report = found
    refuse_unscaled([twin], load.keys)
    layers = take_quantized_layers(library.model, twin, undo)
    absent = dict.fromkeys(sorted(report["missing_keys"]), "it is missing")
    for name, theirs, ours in report["mismatched_keys"]:
        absent[name] = f"it has the shape {tuple(theirs)}, for a model's {tuple(ours)}"
    saved = [
        (name, Saved(name, slots.get()))
        for slots in slots_of(twin)
        for name in slots.names
        if _is_saved(slots) and name not in absent
    ]
    settings = {key: it for key, it in vars(twin).items() if key == "_weight_conversions"}
    return Loaded({it: it for it in report["unexpected_keys"]}, saved, absent, settings), layers


def _library_within(model: Any) -> tuple[Library, str]:
    """The rules of the model that PEFT or `torch.compile` has wrapped, and its prefix."""
    inner = getattr(model, "_orig_mod", model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    name = next(name for name, module in model.named_modules() if module is inner)
    return library_of(inner), f"{name}." if name else ""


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


def _codes(
    tensors: Mapping[str, torch.Tensor], targets: dict[str, str], wanted: dict[str, torch.dtype]
) -> list[str]:
    """A conversion that is given the scales too may cast the codes."""
    scaled = {name for key, name in targets.items() if is_scale(key) and not is_scale(name)}
    found = [
        f"{key} is {str(tensors[key].dtype).removeprefix('torch.')}, for a model's {wanted[name]}"
        for key, name in targets.items()
        if name in wanted and name not in scaled and not _can_cast(tensors[key].dtype, wanted[name])
    ]
    return _about(found, "has {} whose type a cast can't change, as it would miss their scales: {}")


def _other_shapes(held: dict[Slots, dict[str, Saved]]) -> list[str]:
    found = [
        f"{name} has the shape {tuple(slots.get().shape)}, but {it.key} has {tuple(it.value.shape)}"
        for slots, values in held.items()
        for name, it in values.items()
        if it.value.shape != slots.get().shape
    ]
    return _about(found, "has {} of another shape: {}")


def _can_cast(stored: torch.dtype, used: torch.dtype) -> bool:
    """Integers and floats of 8 bits or fewer are codes, which mean nothing without their scales."""

    def kind(dtype: torch.dtype) -> object:
        is_code = dtype.is_floating_point and dtype.itemsize == 1
        return dtype if is_code else (dtype.is_floating_point, dtype.is_complex)

    return kind(stored) == kind(used)


def _about(names: list[str], text: str) -> list[str]:
    if not names:
        return []
    some = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    return [text.format(f"{len(names)} tensor{'s' * (len(names) > 1)}", some)]
