"""Makes a sleeping tensor raise an error, where touching it would end the process."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from ... import _native

_MESSAGE = "the tensor's memlane region is asleep; call wake() first"

_forbid = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_allow = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)

sleepers: WeakKeyDictionary[UntypedStorage, _native.Region] = WeakKeyDictionary()
"""The sealed storages, whose `data_ptr` raises, each with its region."""


class Seal:
    """Sets an access error on each storage, which covers all its views, and clears it on waking.

    PyTorch 2.11 can't clear that error. There, each known tensor is pointed to a placeholder
    storage that has the error.
    """

    def __init__(self, memory: _native.Region, device: torch.device) -> None:
        self._memory, self._device = memory, device
        self._forbidden: WeakKeyDictionary[UntypedStorage, None] = WeakKeyDictionary()
        self._data = WeakIdKeyDictionary()
        self._blanks: dict[tuple[torch.dtype, bool], Tensor] = {}

    def close(self, storages: Iterable[UntypedStorage], tensors: Iterable[Tensor]) -> None:
        if _forbid is None:
            return
        if _allow is not None:
            for storage in storages:
                self._forbidden[storage], sleepers[storage] = None, self._memory
                _forbid(storage._cdata, _MESSAGE)
            return
        for tensor in tensors:
            with torch.inference_mode(tensor.is_inference()):
                stand_in = self._blank(tensor).as_strided(tensor.shape, tensor.stride())
                self._data[tensor] = tensor.data
                tensor.data = stand_in

    def open(self) -> None:
        for storage in list(self._forbidden):
            assert _allow is not None
            _allow(storage._cdata)
            sleepers.pop(storage, None)
        self._forbidden.clear()
        for tensor, data in list(self._data.items()):
            # It may have been given other data in its sleep.
            if sleepers.get(tensor.untyped_storage()) is self._memory:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = data
        self._data.clear()

    def _blank(self, like: Tensor) -> Tensor:
        """A tensor of this kind, on a storage that has room for any shape and no memory."""
        kind = like.dtype, like.is_inference()
        if kind not in self._blanks:
            storage: UntypedStorage = torch._C._construct_storage_from_data_pointer(  # type: ignore[assignment]
                0, self._device, 1 << 60
            )
            blank = torch.empty(0, dtype=like.dtype, device=self._device)
            self._blanks[kind] = blank.set_(storage, 0, (0,), (1,))
            sleepers[storage] = self._memory
            assert _forbid is not None
            _forbid(storage._cdata, _MESSAGE)
        return self._blanks[kind]
