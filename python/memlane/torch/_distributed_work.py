"""Calls that don't block: their handles, and the thread that runs them in order."""

import errno
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import DeadlineError, InvalidError, IoError


def _started(target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name="memlane-work", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise IoError(f"can't start a thread: {error}", "Io", code=errno.EAGAIN) from error
    return thread


def seconds(timeout: timedelta | None) -> float:
    """PyTorch writes no timeout as zero or less."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else math.inf


def late(waited: float) -> DeadlineError:
    return DeadlineError(f"timed out after {waited:g}s; the work goes on", "Timeout", waited=waited)


class Work(dist.Work):
    """Once it has ended, its tensors hold the result for every stream."""

    def __init__(self, device: torch.device, outputs: list[Tensor]) -> None:
        super().__init__()
        self._device, self._outputs = device, outputs
        self._error: BaseException | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._promise: Future[Any] | None = None
        self._future: Future[Any] | None = None
        self._turn: tuple[Queue, int] | None = None

    def end(self, error: BaseException | None, is_quiet: Callable[[], None] = lambda: None) -> None:
        """Calls `is_quiet` as soon as no callback of the future's can run here any more."""
        with self._lock:
            self._error, promise = error, self._promise
            if promise is None:
                is_quiet()
            self._ended.set()
        if promise is not None:
            promise.set_result(None)
            is_quiet()

    def settle(self, limit: float) -> bool:
        """Whether it has ended, after waiting at most so many seconds."""
        return self._ended.wait(None if limit > threading.TIMEOUT_MAX else limit)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.settle(seconds(timeout)):
            raise late(seconds(timeout))
        if self._error is not None:
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[Any]:
        if self._future is None and self._turn and self._turn[0].has_overtaken(self._turn[1]):
            # A callback's own calls would come before the later ones on a rank that is behind, and
            # after them on one that is ahead. So the future waits for those on every rank.
            after = Work(self._device, self._outputs)
            self._turn[0].submit(after, self.synchronize)
            after._turn = None
            self._future = after.get_future()
        with self._lock:
            if self._future is None:
                devices: Any = [self._device] if self._device.type == "cuda" else None
                self._promise = Future(devices=devices)
                # Only an error raised in a callback is one to C++, where DDP waits.
                self._future = self._promise.then(lambda _: self.result())
                if self._ended.is_set():
                    self._promise.set_result(None)
            return self._future


class Watched(Work):
    """It has no thread: whoever first sees that it has ended finishes it."""

    def __init__(self, device: torch.device, outputs: list[Tensor]) -> None:
        super().__init__(device, outputs)
        self._finishing = threading.Lock()

    def is_completed(self) -> bool:
        return self.settle(0)

    def get_future(self) -> Future[Any]:
        if self._future is None and not self.is_completed():
            _started(lambda: self.settle(math.inf))
        return super().get_future()

    def settle(self, limit: float) -> bool:
        return self._ended.is_set() or self._watch(limit)

    def _watch(self, limit: float) -> bool:
        """Gives `False` at the limit, and otherwise what `_finish` does."""
        raise NotImplementedError

    def _put_in_place(self) -> None:
        """The last step, if all went well."""

    def _finish(self, failure: BaseException | None) -> bool:
        if self._finishing.acquire(blocking=False):
            self.end(failure or _outcome(self._put_in_place))
        return self._ended.wait()


class Together(Watched):
    """It ends when all its parts have, with the first one's error."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__(torch.device("cpu"), [])
        self._parts = parts

    def _watch(self, limit: float) -> bool:
        deadline = time.monotonic() + limit
        if not all(part.settle(max(0, deadline - time.monotonic())) for part in self._parts):
            return False
        return self._finish(next(filter(None, (part.exception() for part in self._parts)), None))


class Done(Work):
    """What a blocking call returns. One serves for all, since a handle costs as much as a call."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), [])
        self.end(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class Queue:
    """Runs jobs in order, on a thread that starts with the first."""

    def __init__(self) -> None:
        self.unfinished = self._submitted = 0
        self._jobs: deque[tuple[Work, Callable[[], None]]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._pid = os.getpid()

    def is_serving(self) -> bool:
        """Whether the caller is a callback on this queue's thread."""
        return threading.current_thread() is self._thread

    def has_overtaken(self, turn: int) -> bool:
        """Whether a job that came after that one is unfinished, and another may still be added."""
        is_open = not (self._is_closed or self.is_serving())
        return is_open and self._submitted > turn and self.unfinished > 0

    def submit(self, work: Work, job: Callable[[], None]) -> None:
        if self._pid != os.getpid():
            raise InvalidError("a forked child can't use its parent's process group")
        if self.is_serving():
            # A callback may wait for calls of its own, as PowerSGD's does. On a rank whose future
            # was ready sooner the callback has run at once, so this is the order there too.
            work.end(_outcome(job))
            return
        with self._changed:
            if self._is_closed:
                raise InvalidError("the process group has been destroyed")
            if self._thread is None:
                self._thread = _started(self._serve)
            self._jobs.append((work, job))
            self.unfinished += 1
            self._submitted += 1
            work._turn = self, self._submitted
            self._changed.notify()

    def close(self, timeout: float | None = None) -> bool:
        """Refuses more jobs, and says whether the others have ended in that time."""
        if self._pid != os.getpid():
            return True
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._thread is None or self.is_serving():
            return True
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._is_closed)
                if not self._jobs:
                    return
                work, job = self._jobs.popleft()
            work.end(_outcome(job), self._count_off)
            # Or its tensors would live until the next job.
            del work, job

    def _count_off(self) -> None:
        with self._changed:
            self.unfinished -= 1


def _outcome(job: Callable[[], None]) -> BaseException | None:
    try:
        job()
    except BaseException as error:
        return error
    return None
