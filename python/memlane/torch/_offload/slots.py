"""Where a model keeps its tensors."""

from dataclasses import dataclass, field
from typing import Any

import torch

from .loading.lazy import Lazy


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


def slots_of(model: torch.nn.Module) -> list[Slots]:
    found: dict[object, Slots] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for is_parameter, table in ((True, module._parameters), (False, module._buffers)):
            for name, tensor in table.items():
                if tensor is not None:
                    key = (is_parameter, _identity(tensor))
                    slots = found.setdefault(key, Slots(is_parameter))
                    slots.names.append(f"{prefix}.{name}" if prefix else name)
                    slots.places.append((module, name))
    return list(found.values())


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
    if tensor.is_meta or not is_plain(tensor):
        return id(tensor)
    place = (
        (tensor.stored, tensor.storage_offset()) if isinstance(tensor, Lazy) else tensor.data_ptr()
    )
    return tensor.device, place, tensor.dtype, tensor.shape, tensor.stride()
