"""Lets a CUDA graph hold an offloaded model's uploads, and keeps what the graph reads.

Older releases of PyTorch have no hooks for this, so methods of `torch.cuda.CUDAGraph` are wrapped.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from ..._errors import InvalidError
from ..._native import Buffer, CaptureNotice, Recording, RowCache
from .source import GRAIN, Lender, Source

_LENDERS: weakref.WeakSet[Lender] = weakref.WeakSet()
_CAPTURES: weakref.WeakSet[Capture] = weakref.WeakSet()
_KEY, _NOTICE = "_memlane_captures", "_memlane_notice"
# A staging ring larger than this doesn't make the uploads faster.
_MOST_STAGING = 256 << 20


class Capture:
    """The weights, uploads and row caches of one offload that one graph uses."""

    def __init__(self, lender: Lender, unseen: list[Source]) -> None:
        """`unseen` are the weights that the graph may use without our noticing."""
        assert lender.weights is not None
        self._lender = weakref.ref(lender)
        self._device = lender.device
        sources = list(lender.sources)
        self._staying: dict[int, torch.Tensor] = {}
        self._loaded: dict[int, tuple[weakref.ref[Source], Buffer | None, int, str]] = {}
        for source in unseen:
            self.keep(source)
        self._watched: dict[int, tuple[torch.Tensor, torch.Tensor, str]] = {}
        self._uploaded: weakref.WeakSet[Source] = weakref.WeakSet()
        self._turns: list[Recording | RowCache] = []
        self._recording: Recording | None = None
        if any(it.flat is None and it.is_weight for it in sources):
            staging = (
                min((lender.residence.window or lender.room) // 2, _MOST_STAGING) // GRAIN * GRAIN
            )
            self._recording = Recording(lender.weights.store, self._stream(), max(staging, GRAIN))
        _CAPTURES.add(self)

    def __del__(self) -> None:
        others = [it._loaded for it in list(_CAPTURES) if it is not self]
        for key, (weak, *_) in getattr(self, "_loaded", {}).items():
            if (source := weak()) is not None and not any(key in it for it in others):
                source.is_captured = False

    def keep(self, source: Source) -> None:
        """Keeps a weight that is on the device there for as long as the graph lives."""
        if (flat := source.flat) is not None:
            self._staying[flat.data_ptr()] = flat.view(-1)
            if source.loan is not None:
                self._expect_unchanged(source)

    def _expect_unchanged(self, source: Source) -> None:
        self._loaded[id(source)] = weakref.ref(source), source.buffer, source.writes, source.name

    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self._device).cuda_stream)

    def _note(self, source: Source, turn: Recording | RowCache) -> None:
        source.is_captured = True
        self._uploaded.add(source)
        self._expect_unchanged(source)
        if turn not in self._turns:
            self._turns.append(turn)

    def load(self, source: Source, buffer: Buffer) -> torch.Tensor:
        """The weight's bytes, in the graph's own memory."""
        if self._recording is None:
            raise InvalidError(f"{source.name} was made while the graph was being captured")
        data = torch.empty(buffer.nbytes, dtype=torch.uint8, device=self._device)
        # First, so that a replay raises if the load does.
        self._note(source, self._recording)
        self._recording.load(buffer, data.data_ptr(), self._stream())
        return data

    def take(self, source: Source, cache: RowCache) -> int:
        """Records that the graph reads rows from the cache, and returns the capturing stream."""
        self._note(source, cache)
        return self._stream()

    def watch(self, source: Source, copy: torch.Tensor) -> torch.Tensor:
        """Remembers the contents of the graph's copy of a weight, whose address a kernel gets."""
        self._watched[id(copy)] = copy, copy.clone(), source.name
        return copy

    def assert_unwritten(self, copy: torch.Tensor) -> None:
        """Adds a device-side assertion that the graph hasn't written to the copy.

        Such a write would be lost, and the host couldn't detect it in time.
        """
        if (watched := self._watched.pop(id(copy), None)) is not None:
            is_same = copy.view(torch.uint8) == watched[1].view(torch.uint8)
            torch._assert_async(is_same.all(), f"a graph has written to {watched[2]}")

    def finish(self) -> None:
        try:
            for copy, *_ in list(self._watched.values()):
                self.assert_unwritten(copy)
        finally:
            self._watched.clear()
            self._end_capture()

    def _end_capture(self) -> None:
        if (lender := self._lender()) is not None:
            lender.capture = None
            recording, self._recording = self._recording, None
            if recording is not None:
                recording.finish()
            if self._turns:
                lender.measure_room()
            lender.residence.expose_if_unchanged()

    def begin_replay(self, ends: ExitStack) -> None:
        if not self._loaded:
            return
        lender, stream = self._lender(), self._stream()
        if lender is not None and lender.weights is not None:
            for weak, buffer, writes, name in self._loaded.values():
                source = weak()
                if source is None or source.buffer is not buffer or source.writes != writes:
                    raise InvalidError(
                        f"{name} streams, and has changed since this graph was captured; capture "
                        "it again, or call `torch.compiler.reset()` for a compiled model"
                    )
                if source.loan is not None and source in self._uploaded:
                    raise InvalidError(
                        f"a kernel has the address of a copy of {name}, whose writes this graph "
                        "wouldn't see; replay it once that module's call has returned"
                    )
            if any(isinstance(it, RowCache) for it in self._turns):
                lender.pager.count_replay()
        for turn in self._turns:
            turn.before_replay(stream)
            ends.callback(turn.after_replay, stream)

    def end_replay(self) -> None:
        """Only a replay's end tells whether a copy on the host was damaged, so this waits."""
        if self._turns:
            torch.cuda.current_stream(self._device).synchronize()
            for turn in self._turns:
                turn.check()


def follow_graphs(lender: Lender) -> None:
    if lender.device.type == "cuda":
        _wrap_graphs()
        _LENDERS.add(lender)


@functools.cache
def _wrap_graphs() -> None:
    for ours in (_capture_begin, _capture_end, _replay, _reset):
        name = ours.__name__.lstrip("_")
        setattr(torch.cuda.CUDAGraph, name, _wrapped(getattr(torch.cuda.CUDAGraph, name), ours))


def _wrapped(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def method(graph: Any, *args: Any, **kwargs: Any) -> Any:
        return ours(graph, lambda: theirs(graph, *args, **kwargs))

    return method


def _capture_begin(graph: Any, theirs: Callable[[], None]) -> None:
    # The end of an earlier capture's leases would fail this one.
    vars(graph).pop(_KEY, None)
    here = torch.device("cuda", torch.cuda.current_device())
    lenders = (it for it in list(_LENDERS) if it.weights is not None and it.device == here)
    unseen = {it: it.residence.before_capture() for it in lenders}
    notice = CaptureNotice()
    theirs()
    vars(graph)[_NOTICE] = notice
    captures = vars(graph)[_KEY] = []
    try:
        for lender, sources in unseen.items():
            lender.capture = Capture(lender, sources)
            captures.append(lender.capture)
    except BaseException:
        # The caller ends no capture whose start has failed.
        with suppress(Exception):
            graph.capture_end()
        raise


def _capture_end(graph: Any, theirs: Callable[[], None]) -> None:
    with ExitStack() as ends:
        ends.callback(vars(graph).pop, _NOTICE, None)
        ends.callback(theirs)
        for capture in vars(graph).get(_KEY, ()):
            ends.callback(capture.finish)


def _replay(graph: Any, theirs: Callable[[], None]) -> None:
    captures = vars(graph).get(_KEY, ())
    with ExitStack() as ends:
        for capture in captures:
            capture.begin_replay(ends)
        theirs()
    for capture in captures:
        capture.end_replay()


def _reset(graph: Any, theirs: Callable[[], None]) -> None:
    theirs()
    vars(graph).pop(_KEY, None)
