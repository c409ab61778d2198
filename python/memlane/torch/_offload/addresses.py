"""Lends a streamed weight an address, for a kernel that takes raw pointers.

The address is that of a copy, which lasts until the running module's call returns, or the
running `backward` of a function. Meanwhile every read and write of the weight goes to that copy.
Whatever has been written there is then kept.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from ..._errors import NoRoomError
from .reading import capture_of, copied
from .source import MODULE_CALL, Source, View
from .staying.exposure import ADDRESSES
from .users import Users, join_users
from .writing import replace_buffer

if TYPE_CHECKING:
    from .graphs import Capture

# The code objects of a module's call and of an autograd function's `backward`.
_CALLS = frozenset({MODULE_CALL, torch.autograd.function.BackwardCFunction.apply.__code__})
# The loans are stored under this name in that call's frame, so they end when it returns.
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

    It begins and ends under the lender's `writing` lock.
    """

    def __init__(self, source: Source) -> None:
        with torch.inference_mode(False):
            self.flat = copied(source)
        source.lender.calls.wait_for_uploads()
        self._before = self.flat.clone()
        self._users = Users(self.flat)
        join_users(self.flat)
        self.holders = 0
        source.loan, source.flat = self, self.flat

    def end(self, source: Source) -> None:
        try:
            self._users.follow(self.flat)
            if source.flat is self.flat and not _is_same(self._before, self.flat):
                replace_buffer(source, self.flat)
                source.fingerprints, source.lender.was_written = None, True
            source.flat = source.loan = None
        except BaseException as error:
            # This runs in a destructor and can't raise, so the copy becomes the weight.
            why = "found no room" if isinstance(error, NoRoomError) else f"met {error!r}"
            _keep_for_good(source, self.flat, f"keeping a kernel's write to {source.name} {why}")
            source.lender.was_written = True


class _Loans:
    """The addresses that one call has taken."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._elements: dict[tuple[Source, Capture | None], torch.Tensor] = {}
        self._loans: dict[Source, AddressLoan] = {}

    def elements_of(self, source: Source) -> torch.Tensor:
        capture = capture_of(source.lender)
        if (source, capture) not in self._elements:
            with source.lender.writing:
                self._elements[source, capture] = self._borrow(source, capture)
        elif source.elements() is not None:
            source.lender.note_use(source)
        return self._elements[source, capture]

    def _borrow(self, source: Source, capture: Capture | None) -> torch.Tensor:
        flat = source.lender.residence.elements_of(source)
        if capture is not None and (flat is None or source.loan is not None):
            with torch.inference_mode(False):
                return capture.watch(source, copied(source))
        if flat is None:
            flat = AddressLoan(source).flat
        else:
            source.lender.note_use(source)
        if (loan := source.loan) is not None:
            loan.holders += 1
            self._loans[source] = loan
        return flat

    def __del__(self) -> None:
        kept = kept_by([self._module])
        with ExitStack() as ends:
            for key, flat in self._elements.items():
                ends.callback(self._give_back, *key, flat, point_into(kept, flat))

    def _give_back(
        self, source: Source, capture: Capture | None, flat: torch.Tensor, is_kept: bool
    ) -> None:
        with source.lender.writing:
            if is_kept:
                _keep_for_good(source, flat, f"a module keeps the address of {source.name}")
            elif capture is not None:
                capture.assert_unwritten(flat)
            elif (loan := self._loans.get(source)) is not None and source.loan is loan:
                loan.holders -= 1
                if not loan.holders:
                    loan.end(source)


def kept_by(modules: Iterable[torch.nn.Module]) -> set[int]:
    """The integers and pointers among the modules' attributes, which may be addresses."""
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
    """Leaves the weight at this address from now on."""
    if source.stay is None:
        source.lender.warn_of_copy(f"{why}; it stays where it is")
        source.flat, source.loan, ADDRESSES[flat.data_ptr()] = flat, None, source
    source.lender.residence.shared[source] = flat.view(-1)
