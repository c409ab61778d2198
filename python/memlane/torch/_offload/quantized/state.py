"""Finds and replaces the tensors of a quantized module, wherever its quantizer keeps them."""

from __future__ import annotations

import contextlib
import ctypes
import enum
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..loading.lazy import Lazy
from ..weight import Weight
from .classes import attributes_of, class_of, is_wrapper

Change = Callable[[torch.Tensor, str], torch.Tensor]

# Tensors of up to this many bytes, such as a quantizer's tables and scalars, aren't worth moving.
SMALL_PART = 1024
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_OUR_MARK = "_memlane_offload"
_PACKED = frozenset({torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32})
_SCALARS = frozenset({bool, float, str, type(None), torch.dtype, torch.device, torch.Size})
_DEPTH = 5
# The range of addresses in which Linux and GPU drivers place a process's memory.
_ADDRESSES = range(1 << 33, 1 << 57)
# A Python that is linked at a fixed address, as Debian's is, has its heap in this range. Sizes fall
# in it too, so such a number counts as an address only if one of the tensors starts there.
_LOW_ADDRESSES = range(1 << 22, 1 << 33)


def is_quantized(module: torch.nn.Module) -> bool:
    """Whether `module` has a tensor of another library's class, or saves a packed matrix."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is None or tensor.layout != torch.strided or tensor.is_nested:
            continue
        if is_wrapper(tensor) or (class_of(tensor) is not None and _has_elements(tensor)):
            return True
        is_packed = tensor.dtype in _PACKED or (tensor.itemsize == 1 and tensor.is_floating_point())
        if not is_packed or tensor.dim() < 2 or name in module._non_persistent_buffers_set:
            continue
        # In a module whose children have parameters, such a buffer is a mask or an index.
        if name in module._parameters or not any(list(it.parameters()) for it in module.children()):
            return True
    return False


def is_part(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is fully described by its bytes, its class and its attributes."""
    is_known = type(tensor) in (torch.Tensor, torch.nn.Parameter) or isinstance(
        tensor, Weight | Lazy
    )
    return (is_known or class_of(tensor) is not None) and _has_elements(tensor)


def _has_elements(tensor: torch.Tensor) -> bool:
    return (
        not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and tensor.numel() > 0
    )


class Walk:
    """Replaces each tensor of the visited modules with `change(tensor, path)`.

    A tensor that is reached twice, such as a tied weight, is changed once.
    """

    def __init__(self, change: Change) -> None:
        self._change = change
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._low: dict[int, str] = {}
        self.addresses: list[str] = []
        """The paths at which something that looks like a pointer is kept."""
        self.classes: set[type] = set()
        """The classes of the tensors that were visited."""

    def through(self, module: torch.nn.Module) -> Walk:
        # The quantizers' `__torch_function__` costs time, and has nothing to add.
        with torch._C.DisableTorchFunctionSubclass():
            for table in (module._parameters, module._buffers):
                self._items(table, list(table), "", _DEPTH)
            names = [it for it in vars(module) if it not in _MODULE_FIELDS and it != _OUR_MARK]
            self._items(vars(module), names, "", _DEPTH)
            if self._low:
                met = (old for old, _ in self._seen.values() if isinstance(old, torch.Tensor))
                plain = (it for it in met if torch._C._has_storage(it) and not _is_python(it))
                starts = {it.data_ptr() for it in plain}
                self.addresses += [path for it, path in self._low.items() if it in starts]
        return self

    def _items(self, table: Any, keys: Any, prefix: str, depth: int) -> None:
        for key in keys:
            old = table[key]
            if (
                type(old) not in _SCALARS
                and (new := self._visit(old, f"{prefix}{key}", depth)) is not old
            ):
                table[key] = new

    def _visit(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, int):
            # Large sizes overlap with GPU addresses, so multiples of 1 GiB are taken for sizes.
            if int(value) in _ADDRESSES and value % (1 << 30):
                self.addresses.append(path)
            elif int(value) in _LOW_ADDRESSES:
                self._low[value] = path
            return value
        if known := self._seen.get(id(value)):
            return known[1]
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path, depth)
        if isinstance(value, ctypes.c_void_p | ctypes._Pointer):
            self.addresses.append(path)
        if depth <= 0 or _is_opaque(value):
            return value
        self._seen[id(value)] = value, value
        if isinstance(value, tuple):
            items = list(value)
            self._items(items, range(len(items)), f"{path}.", depth - 1)
            if any(new is not old for new, old in zip(items, value, strict=True)):
                self._seen[id(value)] = value, getattr(value, "_make", type(value))(items)
        elif isinstance(value, list):
            self._items(value, range(len(value)), f"{path}.", depth - 1)
        else:
            table = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            self._items(table, list(table), f"{path}.", depth - 1)
        return self._seen[id(value)][1]

    def _tensor(self, old: torch.Tensor, path: str, depth: int) -> torch.Tensor:
        self.classes.add(type(old))
        if is_wrapper(old):
            new = self._wrapper(old, path, depth)
        else:
            new = self._change(old, path) if is_part(old) else old
        self._seen[id(old)] = old, new
        self._seen[id(new)] = new, new
        self._items(vars(new), attributes_of(new), f"{path}.", depth - 1)
        return new

    def _wrapper(self, outer: Any, path: str, depth: int) -> torch.Tensor:
        names, context = outer.__tensor_flatten__()
        inner = {}
        for name in names:
            old = getattr(outer, name)
            inner[name] = self._visit(old, f"{path}.{name}", depth)
            if inner[name] is not old:
                setattr(outer, name, inner[name])
        devices = {it.device for it in inner.values() if isinstance(it, torch.Tensor)}
        if len(devices) != 1 or outer.device in devices:
            return outer  # type: ignore[no-any-return]
        # The inner tensors have moved, so rebuild the wrapper to give it their device.
        with torch._C._EnableTorchFunction():
            moved = type(outer).__tensor_unflatten__(inner, context, outer.size(), outer.stride())
        vars(moved).update(vars(outer) | vars(moved))
        moved.requires_grad_(outer.requires_grad)
        with contextlib.suppress(RuntimeError):
            # Swapping keeps ties, as `Module.to` does. It fails if something watches the tensor.
            torch.utils.swap_tensors(outer, moved)
            return outer  # type: ignore[no-any-return]
        return moved  # type: ignore[no-any-return]


def _is_python(tensor: torch.Tensor) -> bool:
    """Whether `tensor` dispatches in Python, as stand-ins and wrappers do. Those have no memory."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_opaque(value: object) -> bool:
    """Whether the walk skips `value`.

    Other modules and functions hold none of this module's tensors. Nor do configurations, which are
    also large.
    """
    return (
        callable(value)
        or isinstance(value, ModuleType | enum.Enum)
        or hasattr(type(value), "to_json_string")
    )


def parts_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns the module's tensors by path, with each wrapper's inner tensors in its place."""
    found: dict[str, torch.Tensor] = {}
    Walk(lambda tensor, path: found.setdefault(path, tensor)).through(module)
    return found
