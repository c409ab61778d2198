"""Lends a streamed weight an address, for a kernel that takes raw pointers.

The address is that of a copy, which lasts until the running module's call returns, or the
running `backward` of a function. Meanwhile every read and write of the weight goes to that copy.
Whatever has been written there is then kept.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from ..._errors import Error
from .reading import capture_of, copied
from .source import MODULE_CALL, Source, View
from .staying.exposure import ADDRESSES
from .writing import replace_buffer

if TYPE_CHECKING:
    from .graphs import Capture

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


class AddressLoan:
    """A copy that stands for a weight, in every use and on every thread, while kernels have it.

    It begins and ends under the lender's turn to write.
    """

    def __init__(self, source: Source) -> None:
        with torch.inference_mode(False):
            self.flat = copied(source)
        self._before = self.flat.clone()
        self._streams: set[torch.cuda.Stream] = set()
        self.holders = 0
        if self.flat.is_cuda:
            self._made = torch.cuda.current_stream(self.flat.device).record_event()
        source.loan, source.flat = self, self.flat

    def note_use(self) -> None:
        """Orders the current stream behind the copy's making, and the loan's end behind it."""
        if self.flat.is_cuda and not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream(self.flat.device)
            stream.wait_event(self._made)
            self.flat.record_stream(stream)
            self._streams.add(stream)

    def end(self, source: Source) -> None:
        for stream in list(self._streams):
            torch.cuda.current_stream(self.flat.device).wait_stream(stream)
        try:
            if source.flat is self.flat and not _is_same(self._before, self.flat):
                replace_buffer(source, self.flat)
                source.fingerprints, source.lender.was_written = None, True
        except Error:
            # Nobody could be told, so the copy must stand.
            _keep_for_good(source, self.flat, f"a kernel's write to {source.name} found no room")
            source.lender.was_written = True
        finally:
            if source.loan is self:
                source.flat = source.loan = None


class _Loans:
    """The addresses that one call has taken."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._elements: dict[Source, torch.Tensor] = {}
        self._loans: dict[Source, AddressLoan] = {}
        self._captured: dict[Source, tuple[Capture, torch.Tensor]] = {}
        """The copies in a graph's memory, as they were lent."""

    def elements_of(self, source: Source) -> torch.Tensor:
        if source not in self._elements:
            with source.lender.writing:
                self._elements[source] = self._borrow(source)
        elif source.flat is not None:
            source.lender.note_use(source)
        return self._elements[source]

    def _borrow(self, source: Source) -> torch.Tensor:
        lender = source.lender
        if (flat := lender.residence.elements_of(source)) is not None:
            lender.note_use(source)
        elif (capture := capture_of(lender)) is not None:
            with torch.inference_mode(False):
                flat = copied(source)
            self._captured[source] = capture, flat.clone()
        else:
            flat = AddressLoan(source).flat
        if (loan := source.loan) is not None:
            loan.holders += 1
            loan.note_use()
            self._loans[source] = loan
        return flat

    def __del__(self) -> None:
        kept = kept_by([self._module])
        for source, flat in self._elements.items():
            with source.lender.writing:
                if point_into(kept, flat):
                    _keep_for_good(source, flat, f"a module keeps the address of {source.name}")
                elif (loan := self._loans.get(source)) is not None and source.loan is loan:
                    loan.holders -= 1
                    if not loan.holders:
                        loan.end(source)
        for source, (capture, before) in self._captured.items():
            if capture is capture_of(source.lender) and source.flat is None:
                # A replay can't keep a write, and nothing on the host could hear of one in time.
                is_same = self._elements[source].view(torch.uint8) == before.view(torch.uint8)
                torch._assert_async(is_same.all(), f"a graph has written to {source.name}")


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
        source.flat, source.loan, ADDRESSES[flat.data_ptr()] = flat, None, source
    source.lender.residence.shared[source] = flat.view(-1)
