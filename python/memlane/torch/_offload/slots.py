"""Where a model keeps its tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .loading.lazy import Lazy
from .quantized.classes import bare, class_of, is_wrapper, like
from .quantized.state import SMALL_PART, Walk, is_quantized, parts_of


@dataclass(eq=False)
class Slots:
    """One parameter or buffer, and all the places that are tied to it."""

    is_parameter: bool
    names: list[str] = field(default_factory=list)
    places: list[tuple[torch.nn.Module, str]] = field(default_factory=list)
    is_untied: bool = False
    """Whether these places were split from a tie, whose tensor stays with the others."""

    @property
    def is_offloaded(self) -> bool:
        """Buffers stay on the device, since a forward pass may write to them."""
        return self.is_parameter and is_plain(self.get())

    def _table(self, module: torch.nn.Module) -> dict[str, Any]:
        return module._parameters if self.is_parameter else module._buffers

    def get(self) -> torch.Tensor:
        module, name = self.places[0]
        tensor: torch.Tensor = self._table(module)[name]
        return tensor

    def set(self, tensor: torch.Tensor) -> None:
        for module, name in self.places:
            self._table(module)[name] = tensor


@dataclass(eq=False)
class Part(Slots):
    """A tensor of a quantized module. Its places are paths, such as `weight.quant_state.absmax`.

    It stands for the elements alone: each place keeps its own class and attributes.
    """

    is_large: bool = False
    is_ordinary: bool = False
    """Whether it is a plain parameter or buffer, as a bias is, and so keeps its path."""

    @property
    def is_offloaded(self) -> bool:
        """What its module writes to it is kept, so it may be a buffer."""
        return self.is_large

    def get(self) -> torch.Tensor:
        module, path = self.places[0]
        return super().get() if self.is_ordinary else bare(parts_of(module)[path])

    def set(self, tensor: torch.Tensor) -> None:
        def change(old: torch.Tensor, path: str) -> torch.Tensor:
            if (module, path) not in self.places:
                return old
            return tensor if self.is_ordinary and _is_ordinary(module, path) else like(old, tensor)

        walk = Walk(change)
        for module in dict.fromkeys(it for it, _ in self.places):
            walk.through(module)


def slots_of(model: torch.nn.Module) -> list[Slots]:
    held = list(_held_by(model))
    parts = {_identity(tensor) for *_, tensor, is_part in held if is_part}
    found: dict[object, Slots] = {}
    for prefix, module, path, tensor, _ in held:
        is_parameter, key = path.partition(".")[0] in module._parameters, _identity(tensor)
        if key in parts:
            part = Part(is_parameter, is_ordinary=_is_ordinary(module, path))
            slots = found.setdefault(key, part)
            assert isinstance(slots, Part)
            slots.is_large |= path in module._parameters or tensor.nbytes > SMALL_PART
        else:
            slots = found.setdefault((is_parameter, key), Slots(is_parameter))
        slots.names.append(f"{prefix}.{path}" if prefix else path)
        slots.places.append((module, path))
    return list(found.values())


def _held_by(
    model: torch.nn.Module,
) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor, bool]]:
    """Each tensor with its module's name, its module and its path, and whether it is a `Part`."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        own = {**module._parameters, **module._buffers}
        parts = parts_of(module) if is_quantized(module) else {}
        # A plain attribute that is on another device is meant to be there.
        devices = {it.device for it in own.values() if it is not None} if parts else set()
        for path, tensor in parts.items():
            if path.partition(".")[0] in own or (tensor.device in devices and not tensor.is_meta):
                yield prefix, module, path, tensor, True
        for name, whole in own.items():
            if whole is not None and not (parts and (name in parts or is_wrapper(whole))):
                yield prefix, module, name, whole, False


def _is_ordinary(module: torch.nn.Module, path: str) -> bool:
    tensor = module._parameters.get(path, module._buffers.get(path))
    return tensor is not None and class_of(tensor) is None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is only its bytes, unlike a sparse or a quantized one."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, Lazy)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and tensor.numel() > 0
    )


def _identity(tensor: torch.Tensor) -> object:
    """Tensors can also be tied by sharing their memory."""
    if tensor.is_meta or not is_plain(bare(tensor)):
        return id(tensor)
    tensor = bare(tensor)
    place = (
        (tensor.stored, tensor.storage_offset()) if isinstance(tensor, Lazy) else tensor.data_ptr()
    )
    return tensor.device, place, tensor.dtype, tensor.shape, tensor.stride()
