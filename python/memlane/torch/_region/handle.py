"""The `Region` that users hold."""

import gc
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Literal

import torch
from torch.utils.dlpack import from_dlpack

from ... import _native
from ..._errors import InvalidError, NoRoomError, UnsupportedError
from ..._stats import Coding
from .._devices import DeviceLike, resolve
from . import adopt as adoption
from .calls import Calls
from .guard import Tracker
from .pools import Pools, forget_workspaces
from .seal import sleepers


@dataclass(frozen=True, kw_only=True)
class RegionStats:
    """A snapshot of a region's memory use and counters. Sizes are in bytes."""

    size: int
    """The bytes that a sleep has to save, including the blocks that PyTorch has cached."""
    device: int
    host: int
    """Pinned memory, which is kept from one sleep to the next."""
    disk: int
    plain_host: int
    """What `host` would be if nothing were coded."""
    plain_disk: int
    sleeps: int
    wakes: int
    saved: int
    """The bytes that all sleeps have copied, counted before the lossless code."""
    restored: int
    """The bytes that all wakes have copied, counted before the lossless code."""


class Region:
    """Memory that can sleep on the host or on disk, and wake at the same addresses.

    Put tensors into a region by allocating them inside `with region:`, or with `adopt`. Put CUDA
    graphs into it with `capture`.

    `host_budget` limits the pinned memory, and what doesn't fit there is saved in `spill_dir`.
    `coding` says whether saved bytes are compressed with a lossless code. By default they are if
    that pays.
    """

    def __init__(
        self,
        device: DeviceLike | None = None,
        *,
        host_budget: int | str | None = None,
        spill_dir: str | PathLike[str] | None = None,
        frozen: bool = False,
        coding: Coding = "auto",
    ) -> None:
        self._device = resolve(device)
        self._memory = _native.Region(str(self._device), host_budget, spill_dir, coding)
        self._memory.set_frozen(frozen)
        self._tracker = Tracker(self._memory, self._device)
        self._calls = Calls(self._memory)
        self._entries = _Entries()
        self._pools: Pools | None = None
        self._capture_stream: torch.cuda.Stream | None = None
        if self._device.type == "cuda":
            torch.cuda.init()
            self._pools = Pools(self._device, self._memory.functions)
            weakref.finalize(self, self._pools.close).atexit = False

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def asleep(self) -> bool:
        return self._tracker.asleep

    @property
    def frozen(self) -> bool:
        """A hint that the contents change little between sleeps.

        A frozen region keeps its saved copies while it is awake, and a sleep saves only the slabs
        whose fingerprints have changed. Writes are never lost, whether or not it is frozen.
        """
        return self._memory.frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._memory.set_frozen(frozen)

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return self._owns(tensor) is True

    def __enter__(self) -> "Region":
        """Puts what this thread allocates on the region's GPU into the region."""
        pools = self._gpu_pools("`with region:`")
        with ExitStack() as stack:
            stack.enter_context(self._kept_awake(allocates=True))
            stack.callback(forget_workspaces)
            stack.enter_context(pools.for_this_thread())
            # Gradients would otherwise be allocated by autograd's own thread.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._entries.open.append(stack.pop_all())
        return self

    def __exit__(self, *_exception: object) -> None:
        self._entries.open.pop().close()

    @contextmanager
    def capture(
        self,
        *,
        share: torch.cuda.CUDAGraph | None = None,
        stream: torch.cuda.Stream | None = None,
        capture_error_mode: str = "global",
    ) -> Iterator[torch.cuda.CUDAGraph]:
        """Like `torch.cuda.graph`, but yields a new graph whose memory is in the region.

        `share` is an earlier graph of this region whose memory the new one may reuse. PyTorch's
        rules for graphs that share a pool then apply.
        """
        pools = self._gpu_pools("capturing a graph")
        if share is not None and getattr(share, "_memory", None) is not self._memory:
            raise InvalidError("`share` must be a graph that was captured into this region")
        if self._capture_stream is None:
            self._capture_stream = torch.cuda.Stream(self._device)
        stream = self._capture_stream if stream is None else stream
        with (
            self._kept_awake(allocates=True),
            _no_collection(),
            torch.cuda.device(self._device),
            pools.for_a_graph(None if share is None else share.pool()) as pool,
        ):
            graph = _Graph()
            graph._memory = self._memory
            with torch.cuda.graph(graph, pool, stream, capture_error_mode):
                yield graph

    def adopt(self, *things: adoption.Adoptable) -> None:
        """Moves modules, optimizers and tensors into the region, in place, from any CPU or GPU.

        Call it before capturing any graph that uses them. If memory runs out, only some tensors
        have moved, and a second call moves the rest.
        """
        with self._kept_awake():
            groups = adoption.by_storage(things, self._device)
            owners = [self._owns(group[0]) for group in groups]
            if False in owners:
                raise InvalidError("a tensor is in another region already; adopt a clone of it")
            self._tracker.contents.add(things)
            groups = [group for group, owner in zip(groups, owners, strict=True) if owner is None]
            # Another stream may still be writing to them, or reading the memory that they leave.
            sources = {group[0].device for group in groups}
            for device in sources:
                _synchronize(device)
            for group in groups:
                adoption.move(group, self._allocate(group[0].untyped_storage().nbytes()))
            _synchronize(self._device)
            if any(device.type == "cuda" for device in sources):
                torch.cuda.empty_cache()

    def sleep(self, to: Literal["host", "disk", "discard"] = "host") -> None:
        """Waits for the device, saves the contents, and gives the memory back to the driver.

        If saving fails, the region stays awake. A region that is already asleep can move from the
        host to disk, or be discarded.

        After `"discard"`, the region wakes filled with zeros, and its modules refuse to run until
        their parameters have been loaded. Module tensors that aren't in a `state_dict` are kept,
        since no load would restore them.
        """
        if not self.asleep:
            self._calls.refuse_if_unfinished()
            _synchronize(self._device)
        self._tracker.sleep(to)

    def wake(self) -> None:
        """Brings everything back at the same addresses. If that fails, the region stays asleep."""
        try:
            self._tracker.wake()
        except NoRoomError:
            if self._pools is None:
                raise
            torch.cuda.empty_cache()
            self._tracker.wake()

    def stats(self) -> RegionStats:
        return RegionStats(**self._memory.stats())

    def __repr__(self) -> str:
        state = "asleep" if self.asleep else "awake"
        return f"<Region on {self._device}, {self.stats().size} bytes, {state}>"

    @contextmanager
    def _kept_awake(self, *, allocates: bool = False) -> Iterator[None]:
        _refuse_in_capture(self._device)
        if self.asleep:
            raise InvalidError("the region is asleep; call wake() first")
        self._memory.enter()
        try:
            yield
        finally:
            self._tracker.contents.may_have_grown |= allocates
            self._memory.leave()

    def _gpu_pools(self, what: str) -> Pools:
        if self._pools is None:
            message = f"{what} needs a GPU; on the CPU, make the tensors first and `adopt` them"
            raise UnsupportedError(message, "Unsupported", ability="memory pools")
        return self._pools

    def _owns(self, tensor: torch.Tensor) -> bool | None:
        storage = tensor.untyped_storage()
        if storage in sleepers:
            return sleepers[storage] is self._memory
        return self._memory.owns(storage.data_ptr())

    def _allocate(self, size: int) -> torch.Tensor:
        if size == 0:
            return torch.empty(0, dtype=torch.uint8, device=self._device)
        if self._pools is None:
            return from_dlpack(self._memory.allocate(size))
        try:
            with self._pools.for_this_thread():
                fresh = torch.empty(size, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError:
            # While a pool is open, PyTorch doesn't give up its cache, where the old copies are.
            torch.cuda.empty_cache()
            with self._pools.for_this_thread():
                fresh = torch.empty(size, dtype=torch.uint8, device=self._device)
        if fresh not in self:
            message = "PyTorch allocated outside the region; check PYTORCH_ALLOC_CONF"
            raise UnsupportedError(message, "Unsupported", ability="memory pools")
        return fresh


class _Entries(threading.local):
    def __init__(self) -> None:
        self.open: list[ExitStack] = []


class _Graph(torch.cuda.CUDAGraph):
    _memory: _native.Region

    def replay(self) -> None:
        if self._memory.asleep:
            raise InvalidError("the graph's region is asleep; call wake() first")
        super().replay()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph, or an old region's memory, would ruin a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _refuse_in_capture(device: torch.device) -> None:
    if device.type != "cuda":
        return
    # PyTorch answers for the current GPU only.
    with torch.cuda.device(device):
        is_capturing = torch.cuda.is_current_stream_capturing()
    if is_capturing or torch.cuda.is_current_stream_capturing():
        raise InvalidError("a graph is being captured; use `region.capture()` to capture into it")


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        _refuse_in_capture(device)
        # Ctrl-C can't interrupt PyTorch's synchronize, so poll the current stream first.
        stream = torch.cuda.current_stream(device)
        while not stream.query():
            time.sleep(1e-4)
        torch.cuda.synchronize(device)
