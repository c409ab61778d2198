"""The handles of calls that don't block."""

import errno
import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import DeadlineError, IoError
from .._native import Queue, Turn


def _started(target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name="memlane-work", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise IoError(f"can't start a thread: {error}", "Io", code=errno.EAGAIN) from error
    return thread


def seconds(timeout: timedelta | None) -> float:
    """Converts a timeout to seconds. In PyTorch, zero or less means that there is no timeout."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else math.inf


def late(waited: float) -> DeadlineError:
    return DeadlineError(f"timed out after {waited:g}s; the work goes on", "Timeout", waited=waited)


class Work(dist.Work):
    """A call's handle. Once the call has ended, any stream can read the result from its tensors."""

    _future: Future[Any] | None = None

    def __init__(self, device: torch.device, outputs: list[Tensor]) -> None:
        super().__init__()
        self._device, self._outputs = device, outputs

    def settle(self, limit: float) -> bool:
        """Waits for at most `limit` seconds, and returns whether the call has ended."""
        raise NotImplementedError

    def _error(self) -> BaseException | None:
        """Returns the call's error, if any. Only valid once the call has ended."""
        raise NotImplementedError

    def _then(self, callback: Callable[[], None]) -> bool:
        """Registers `callback` for the call's end. Returns `False` instead if it has ended."""
        raise NotImplementedError

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.settle(seconds(timeout)):
            raise late(seconds(timeout))
        if (error := self._error()) is not None:
            raise error
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.settle(0)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._error() if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[Any]:
        if self._future is None:
            devices: Any = [self._device] if self._device.type == "cuda" else None
            promise: Future[Any] = Future(devices=devices)
            # DDP waits in C++, which sees an error only if a callback raised it.
            future = promise.then(lambda _: self.result())
            if not self._then(lambda: promise.set_result(None)):
                promise.set_result(None)
            self._future = future
        return self._future


class Queued(Work):
    """The handle of a queued job. The queue's thread also runs the callbacks of its future."""

    def __init__(
        self, device: torch.device, outputs: list[Tensor], queue: Queue, turn: Turn
    ) -> None:
        super().__init__(device, outputs)
        self._queue, self._turn = queue, turn

    def settle(self, limit: float) -> bool:
        return self._turn.wait(limit)

    def _error(self) -> BaseException | None:
        return self._turn.error()

    def _then(self, callback: Callable[[], None]) -> bool:
        # Collectives that a callback makes would run before the later queued ones on a rank that is
        # behind, and after them on a rank that is ahead. To keep one order on all ranks, the future
        # waits for the jobs that are already queued.
        is_overtaken = self._queue.has_overtaken(self._turn)
        return (self._queue.submit(lambda: None) if is_overtaken else self._turn).then(callback)


class Watched(Work):
    """A handle with no thread of its own. The first caller to see the call end finishes it."""

    def __init__(self, device: torch.device, outputs: list[Tensor]) -> None:
        super().__init__(device, outputs)
        self._failure: BaseException | None = None
        self._has_ended, self._finishing = False, threading.Lock()

    def settle(self, limit: float) -> bool:
        return self._has_ended or self._watch(limit)

    def _error(self) -> BaseException | None:
        return self._failure

    def _then(self, callback: Callable[[], None]) -> bool:
        def watch() -> None:
            self.settle(math.inf)
            callback()

        if self.is_completed():
            return False
        _started(watch)
        return True

    def _watch(self, limit: float) -> bool:
        """Waits, and returns the result of `_finish`, or `False` after `limit` seconds."""
        raise NotImplementedError

    def _put_in_place(self) -> None:
        """Runs as the last step of a call that succeeded."""

    def _finish(self, failure: BaseException | None) -> bool:
        with self._finishing:
            if not self._has_ended:
                self._failure, self._has_ended = failure or _outcome(self._put_in_place), True
        return True


class Together(Watched):
    """A handle that ends when all its parts have, with the error of the first part that has one."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__(torch.device("cpu"), [])
        self._parts = parts

    def _watch(self, limit: float) -> bool:
        deadline = time.monotonic() + limit
        if not all(part.settle(max(0, deadline - time.monotonic())) for part in self._parts):
            return False
        return self._finish(next(filter(None, (part.exception() for part in self._parts)), None))


class Done(Work):
    """The handle of a blocking call. All share one, since making one costs as much as a call."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), [])

    def settle(self, limit: float) -> bool:
        return True

    def _error(self) -> None:
        return None

    def _then(self, callback: Callable[[], None]) -> bool:
        return False

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


def _outcome(job: Callable[[], None]) -> BaseException | None:
    try:
        job()
    except BaseException as error:
        return error
    return None
