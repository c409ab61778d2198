"""The pools through which PyTorch's CUDA allocator takes a region's memory."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch


class _Routes(threading.local):
    """Where this thread allocates, by device.

    Releases of PyTorch differ on which of two open pools wins, so only one is ever open.
    """

    def __init__(self) -> None:
        self.open: dict[int, tuple[torch.cuda.MemPool, ExitStack]] = {}

    def switch(self, index: int, pool: torch.cuda.MemPool | None) -> torch.cuda.MemPool | None:
        """Returns the pool that was open."""
        before, context = self.open.pop(index, (None, ExitStack()))
        context.close()
        if pool is not None:
            context.enter_context(torch.cuda.use_mem_pool(pool, index))
            self.open[index] = pool, context
        return before


_routes = _Routes()


@contextmanager
def _routed(index: int, pool: torch.cuda.MemPool | None) -> Iterator[None]:
    before = _routes.switch(index, pool)
    try:
        yield
    finally:
        _routes.switch(index, before)


def outside_regions(device: torch.device) -> AbstractContextManager[None]:
    return _routed(device.index, None) if device.type == "cuda" else nullcontext()


def forget_workspaces() -> None:
    """cuBLAS keeps its workspace wherever it was first needed, and uses it for every model."""
    torch._C._cuda_clearCublasWorkspaces()


class Pools:
    def __init__(self, device: torch.device, functions: tuple[int, int]) -> None:
        self._index = device.index
        self._allocator = _immortal(torch._C._cuda_customAllocator(*functions))
        self._process = os.getpid()
        # PyTorch lets one thread at a time into a pool.
        self._idle: list[torch.cuda.MemPool] = []

    def _make(self) -> torch.cuda.MemPool:
        # Its destructor aborts the process if another pool is open, and the garbage collector
        # could run it at any time. `_release` does what is needed of it.
        with torch.cuda.device(self._index):
            pool = torch.cuda.MemPool(self._allocator)
        _immortal(pool)
        return pool

    def _release(self, pool: torch.cuda.MemPool) -> None:
        torch._C._cuda_releasePool(self._index, pool.id)

    @contextmanager
    def for_this_thread(self) -> Iterator[None]:
        try:
            pool = self._idle.pop()
        except IndexError:
            pool = self._make()
        try:
            with _routed(self._index, pool):
                yield
        finally:
            self._idle.append(pool)

    @contextmanager
    def for_a_graph(self, shared: tuple[int, int] | None) -> Iterator[Any]:
        """Gives the id of a pool that goes with the graph.

        It isn't any thread's pool, where a later tensor could get memory that the graph overwrites.
        """
        # What PyTorch allocates around a capture, such as a generator's state, is for all graphs.
        with _routed(self._index, None), ExitStack() as stack:
            if shared is None:
                pool = self._make()
                stack.callback(self._release, pool)
                shared = pool.id
            forget_workspaces()
            stack.callback(forget_workspaces)
            yield shared

    def close(self) -> None:
        """Releases the pools.

        Memory that tensors still use is freed by an `empty_cache` after they are dropped.
        """
        if os.getpid() != self._process or not self._idle:
            return
        while self._idle:
            self._release(self._idle.pop())
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()


def _immortal(value: Any) -> Any:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
