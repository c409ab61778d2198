"""Lends a streamed weight an address, for a kernel that takes raw pointers.

The address is that of a copy, which lasts until the running module's call returns, or the
running `backward` of a function. Whatever the kernel has written there is then kept.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ..._errors import Error
from .reading import capture_of, copied
from .source import MODULE_CALL, Source, View
from .staying.exposure import ADDRESSES
from .writing import keep

# A module's call, and the backward pass of a function of autograd.
_CALLS = frozenset({MODULE_CALL, torch.autograd.function.BackwardCFunction.apply.__code__})
# Among the locals of that call's frame, which end with it.
_KEY = "_memlane_addresses"


def lent(source: Source, view: View) -> int:
    source.check_alive()
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code not in _CALLS:
        frame = frame.f_back
    if frame is None:
        source.refuse("it has an address only while a module is being called")
    names = frame.f_locals
    if _KEY not in names:
        names[_KEY] = _Loans(names["self"])
    return int(names[_KEY].elements_of(source).data_ptr() + view.offset * view.dtype.itemsize)


class _Loans:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._elements: dict[Source, torch.Tensor] = {}
        self._before: dict[Source, torch.Tensor] = {}
        """The copies as they were lent. Their weights may be written in other ways meanwhile."""

    def elements_of(self, source: Source) -> torch.Tensor:
        if source not in self._elements:
            if (flat := source.flat) is not None:
                source.lender.note_use(source)
            else:
                with torch.inference_mode(False):
                    flat = copied(source)
                if capture_of(source.lender) is None:
                    self._before[source] = flat.clone()
            self._elements[source] = flat
        return self._elements[source]

    def __del__(self) -> None:
        kept = kept_by([self._module])
        for source, flat in self._elements.items():
            if point_into(kept, flat):
                _keep_for_good(source, flat, f"a module keeps the address of {source.name}")
            elif source in self._before and not _is_same(self._before[source], flat):
                try:
                    keep(source, flat)
                except Error:
                    # Nobody could be told, so the copy must stand.
                    _keep_for_good(source, flat, f"a kernel's write to {source.name} found no room")
                    source.lender.was_written = True


def kept_by(modules: Iterable[torch.nn.Module]) -> set[int]:
    """Whatever may be an address among their attributes."""
    values = (it for module in modules for it in list(vars(module).values()))
    return {it for it in map(_as_address, values) if it}


def point_into(addresses: Iterable[int], flat: torch.Tensor) -> bool:
    start, length = flat.data_ptr(), flat.nbytes
    return any(0 <= it - start < length for it in addresses)


def _as_address(value: object) -> int | None:
    if isinstance(value, ctypes.c_void_p | ctypes._Pointer):
        return ctypes.cast(value, ctypes.c_void_p).value
    return value if type(value) is int else None


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def _keep_for_good(source: Source, flat: torch.Tensor, why: str) -> None:
    """The weight never lies anywhere else from now on."""
    if source.stay is None:
        source.lender.warn_of_copy(f"{why}; it stays where it is")
        source.flat, ADDRESSES[flat.data_ptr()] = flat, source
    source.lender.residence.shared[source] = flat.view(-1)
