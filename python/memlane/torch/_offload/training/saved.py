"""The tensors that autograd saves in one forward pass, and their copies in a stash."""

from __future__ import annotations

import weakref
from itertools import chain

import torch

from ...._native import Stash, Stashed
from ..._devices import current_stream
from ..source import GRAIN, Lender, View
from ..staying.exposure import source_under
from ..staying.running import outermost_module

# The link stays busy for as long as a large product takes.
_WINDOW = 256 << 20


class Saver:
    """A tensor leaves once the next one is saved.

    By then the operation that saved it is on the device's queue, and runs beside the copy. The last
    one stays, as the backward pass begins with it.
    """

    def __init__(self, lender: Lender, least: int) -> None:
        assert lender.weights is not None
        lender.stash = lender.stash or Stash(lender.weights.store)
        self._lender, self._stash, self._least = lender, lender.stash, least
        self._copies: weakref.WeakKeyDictionary[object, weakref.WeakSet[_Copy]] = (
            weakref.WeakKeyDictionary()
        )
        self._last: weakref.ref[_Copy] | None = None
        self._modules: set[int] = set()
        self._of_modules: weakref.WeakSet[object] = weakref.WeakSet()

    def pack(self, tensor: torch.Tensor) -> Kept | Saved:
        with torch._C.DisableTorchFunctionSubclass():
            if not self._is_activation(tensor):
                return Kept(tensor)
            view, storage = View.of(tensor), tensor.untyped_storage()
            size, whole = view.dtype.itemsize, storage.nbytes()
            # Alignment chooses kernels.
            start, end = view.offset * size // GRAIN * GRAIN, (view.offset + view.span) * size
            known = self._copies.setdefault(storage, weakref.WeakSet())
            copy = next((it for it in known if it.has(tensor, start, end)), None)
            if copy is None:
                if end - start < self._least:
                    return Kept(tensor)
                # Its other parts are likely to be saved too.
                start, end = (0, whole) if 2 * (end - start) >= whole else (start, end)
                known.add(copy := _Copy(tensor, start, end, self._lender, self._stash))
                last, self._last = None if self._last is None else self._last(), weakref.ref(copy)
                if last is not None:
                    last.leave()
            return Saved(copy, view._replace(offset=view.offset - copy.start // size))

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_dense or tensor.is_nested or tensor.is_quantized or not tensor.numel():
            return False
        if tensor.device != self._lender.device or isinstance(tensor._base, torch.nn.Parameter):
            return False
        storage = tensor.untyped_storage()
        if storage.nbytes() < self._least or source_under(tensor) is not None:
            return False
        if (module := outermost_module()) is not None and id(module) not in self._modules:
            self._modules.add(id(module))
            own = chain(module.parameters(), module.buffers())
            plain = (it for it in own if type(it) in (torch.Tensor, torch.nn.Parameter))
            self._of_modules.update(
                it.untyped_storage() for it in plain if it.layout == torch.strided
            )
        return storage not in self._of_modules


def unpack(packed: Kept | Saved) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return packed.tensor()


class Kept:
    """A tensor that stays where it is. With hooks, autograd leaves the check for writes to them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # An output would keep its own graph alive.
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._version = tensor._version

    def tensor(self) -> torch.Tensor:
        if self._tensor._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {self._tensor.dtype} of shape {tuple(self._tensor.shape)} "
                f"is at version {self._tensor._version}; expected version {self._version}"
            )
        return self._tensor


class _Copy:
    """A range of one storage. It comes back once for all that have saved a part of it."""

    def __init__(
        self, tensor: torch.Tensor, start: int, end: int, lender: Lender, stash: Stash
    ) -> None:
        self.start, self._end, self._version = start, end, tensor._version
        self._lender, self._stash, self._stream = lender, stash, current_stream(lender.device)
        self._on = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._at: Kept | Stashed = Kept(tensor)
        self._back: tuple[int | None, torch.Tensor] | None = None
        """The bytes that have come back, and the stream that they came on."""
        self.users = self._unread = 0

    def has(self, tensor: torch.Tensor, start: int, end: int) -> bool:
        return self.start <= start and end <= self._end and tensor._version == self._version

    def leave(self) -> None:
        """One that has been written to stays, and raises if it is needed."""
        if isinstance(at := self._at, Kept) and at._tensor._version == self._version:
            if self._lender.weights is None:
                return
            self._lender.training.ask("activations", _WINDOW)
            address = at.tensor().untyped_storage().data_ptr() + self.start
            length, window = self._end - self.start, self._lender.room
            if self._on is not None:
                # The stream that made it may have been told that this one is done with it.
                at.tensor().record_stream(self._on)
            self._at = self._stash.push(address, length, window, self._stream)

    def bytes(self) -> torch.Tensor:
        device = self._lender.device
        if isinstance(at := self._at, Kept):
            storage = at.tensor().untyped_storage()[self.start : self._end]
            return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        back, stream = self._back, current_stream(device)
        if back is None or back[0] != stream:
            data = torch.empty(self._end - self.start, dtype=torch.uint8, device=device)
            self._stash.read(at, data.data_ptr(), self._lender.room, stream)
            back, self._unread = (stream, data), self.users
        # A graph that is retained must not keep it on the device.
        self._unread -= 1
        self._back = back if self._unread > 0 else None
        return back[1]


class Saved:
    """How one saved tensor lies in a copy."""

    def __init__(self, copy: _Copy, view: View) -> None:
        self._copy, self._view = copy, view
        copy.users += 1

    def __del__(self) -> None:
        self._copy.users -= 1

    def tensor(self) -> torch.Tensor:
        return self._view.within(self._copy.bytes())
