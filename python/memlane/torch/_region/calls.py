"""The unfinished calls of process groups that use a region's tensors.

They run on the host, so a sleep's wait for the device doesn't wait for them.
"""

import os
from collections.abc import Iterable
from threading import RLock
from weakref import WeakSet

import torch

from ... import _native
from ..._errors import InvalidError
from .._distributed_work import Work


class Calls:
    def __init__(self, memory: _native.Region) -> None:
        self._memory = memory
        self._works: dict[int, Work] = {}
        with _lock:
            _of_regions.add(self)

    def refuse_if_unfinished(self) -> None:
        """Raises if a call is unfinished.

        Waiting could deadlock with a peer that is waiting for this rank.
        """
        if not self._forget_finished():
            raise InvalidError(
                "the region can't sleep while an isend, irecv or async_op call uses its tensors; "
                "wait() for the call first"
            )

    def _forget_finished(self) -> bool:
        """Says whether all have finished."""
        for key, work in self._works.copy().items():
            if not work.is_completed():
                return False
            self._works.pop(key, None)
        return True


_lock = RLock()
_of_regions: WeakSet[Calls] = WeakSet()


def note_call(work: Work, tensors: Iterable[torch.Tensor]) -> None:
    """Keeps the regions that hold these tensors awake until the work has ended."""
    if not _of_regions:
        return
    addresses = [it.untyped_storage().data_ptr() for it in tensors if _has_memory(it)]
    with _lock:
        regions = list(_of_regions)
    for calls in regions:
        if any(map(calls._memory.owns, addresses)):
            calls._forget_finished()
            calls._works[id(work)] = work


def _has_memory(tensor: torch.Tensor) -> bool:
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return tensor.layout == torch.strided and not is_wrapper


def _forget_the_parents() -> None:
    global _lock
    _lock = RLock()
    _of_regions.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
