"""The tensors that autograd saves in one forward pass, and their copies in a stash."""

from __future__ import annotations

import weakref

import torch
from torch._compile import _disable_dynamo

from ...._native import Stash, Stashed
from ..._devices import current_stream
from ..source import GRAIN, Lender, View

# The link stays busy for as long as a large product takes.
_WINDOW = 256 << 20


class Saver:
    """Moves a saved storage to the stash once only the autograd graph refers to it.

    Until then a copy would free no memory, and a kernel might still write to it. So weights,
    buffers and inputs never leave.
    """

    def __init__(self, lender: Lender, least: int) -> None:
        assert lender.weights is not None
        lender.stash = lender.stash or Stash(lender.weights.store)
        self._lender, self._stash, self._least = lender, lender.stash, least
        self._waiting: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()
        """By their storages' ids, the oldest first."""
        self._operation = -1
        """The sequence number of the autograd operation that last looked for storages to move."""

    @_disable_dynamo
    def pack(self, tensor: torch.Tensor) -> Saved:
        with torch._C.DisableTorchFunctionSubclass():
            saved = Saved(tensor)
            if self._is_activation(tensor):
                storage = tensor.untyped_storage()
                if (copy := self._waiting.get(id(storage))) is None:
                    self.send_away()
                    copy = self._waiting[id(storage)] = _Copy(storage, self._lender, self._stash)
                copy.add(saved)
            return saved

    def send_away(self, *, is_over: bool = False) -> None:
        """Moves the storages that can leave.

        With `is_over` the last one stays, since the backward pass needs it first.
        """
        before, self._operation = self._operation, torch._C._autograd._get_sequence_nr()
        if (before != self._operation or is_over) and self._lender.weights is not None:
            for key, copy in list(self._waiting.items())[: -1 if is_over else None]:
                if copy.leave():
                    del self._waiting[key]

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_dense or tensor.is_nested or tensor.is_quantized or not tensor.numel():
            return False
        if tensor.device != self._lender.device or isinstance(tensor._base, torch.nn.Parameter):
            return False
        # Memory that PyTorch didn't allocate has an owner that the reference count doesn't show.
        storage = tensor.untyped_storage()
        return storage.nbytes() >= self._least and storage.resizable()


class Saved:
    """One saved tensor. It checks for in-place writes, which autograd doesn't do under hooks."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # An output would keep its own graph alive.
        is_weight = isinstance(tensor, torch.nn.Parameter)
        self.at: torch.Tensor | View = tensor if is_weight else tensor.detach()
        """The tensor, or how it lies in its copy."""
        self.version = tensor._version
        self.copy: _Copy | None = None

    @_disable_dynamo
    def unpack(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(at := self.at, View):
                assert self.copy is not None
                return at.within(self.copy.bytes())
            if at._version != self.version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a {at.dtype} of shape {tuple(at.shape)} is at version "
                    f"{at._version}; expected version {self.version}"
                )
            # Whoever gets it then counts as a holder of its storage.
            return at if self.copy is None else at.detach()


class _Copy:
    """The part of one storage that is saved. It comes back once for all that have a share in it."""

    def __init__(self, storage: torch.UntypedStorage, lender: Lender, stash: Stash) -> None:
        self._storage: torch.UntypedStorage | None = storage
        self._lender, self._stash = lender, stash
        self._stream = current_stream(lender.device)
        self._on = None if self._stream is None else torch.cuda.current_stream(lender.device)
        self._shares: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._stashed: tuple[Stashed, int] | None = None
        self._back: tuple[int | None, torch.Tensor] | None = None
        """The stream on which the bytes were copied back, and the tensor that holds them."""
        self._unread = 0

    def add(self, saved: Saved) -> None:
        saved.copy = self
        self._shares.add(saved)

    def leave(self) -> bool:
        """Moves the bytes to the stash if it can, and returns whether it did.

        A storage that has been written to stays, and raises when it is unpacked.
        """
        storage = self._storage
        assert storage is not None
        # Each share has one reference, and the storage's object another.
        if torch._C._storage_Use_Count(storage._cdata) > len(self._shares) + 1:
            return False
        shares = {it: it.at for it in self._shares if isinstance(it.at, torch.Tensor)}
        if not shares or any(at._version != it.version for it, at in shares.items()):
            return False
        views = {it: View.of(at) for it, at in shares.items()}
        # Keep the alignment, since PyTorch chooses kernels by it.
        start = min(it.offset * it.dtype.itemsize for it in views.values()) // GRAIN * GRAIN
        end = max((it.offset + it.span) * it.dtype.itemsize for it in views.values())
        if end > storage.nbytes():
            return False
        if self._on is not None:
            # The stream that allocated it must not reuse it before this stream has copied it.
            next(iter(shares.values())).record_stream(self._on)
        self._lender.training.ask("activations", _WINDOW)
        address, window = storage.data_ptr() + start, self._lender.room
        self._stashed = self._stash.push(address, end - start, window, self._stream), end - start
        for saved, view in views.items():
            saved.at = view._replace(offset=view.offset - start // view.dtype.itemsize)
        self._storage = None
        return True

    def bytes(self) -> torch.Tensor:
        assert self._stashed is not None
        (stashed, length), device = self._stashed, self._lender.device
        back, stream = self._back, current_stream(device)
        if back is None or back[0] != stream:
            data = torch.empty(length, dtype=torch.uint8, device=device)
            self._stash.read(stashed, data.data_ptr(), self._lender.room, stream)
            back, self._unread = (stream, data), len(self._shares)
        # A graph that is retained must not keep it on the device.
        self._unread -= 1
        self._back = back if self._unread > 0 else None
        return back[1]
