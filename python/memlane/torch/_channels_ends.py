"""What a process remembers of each keyed channel, so that a gradient finds its tensor.

A tensor that wants a gradient goes with a ticket. The receiver answers each ticket once, on the
reverse channel: with the gradient, or by declining it. Answers come in any order.
"""

import contextlib
import itertools
import math
import multiprocessing.util
import os
import threading
import time
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from .._errors import DeadlineError, Error, InvalidError, PeerError
from .._native import Inlet, Outlet, Transfer
from . import _distributed_tensors as tensors
from ._region_pools import outside_regions


class Turns:
    """Lets one thread at a time use an end, within its deadline."""

    def __init__(self) -> None:
        self._lock, self._pid = threading.Lock(), os.getpid()

    @contextlib.contextmanager
    def take(self, timeout: float) -> Iterator[float]:
        """Gives the time that is left."""
        if self._pid != os.getpid():
            raise InvalidError("a forked child can't use its parent's channel")
        if self._lock.acquire(blocking=False):
            left = timeout
        else:
            began = time.monotonic()
            if not self._lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
                message = f"timed out after {timeout:g}s behind another thread's call on the key"
                raise DeadlineError(message, "Timeout", waited=timeout)
            left = max(0, timeout - time.monotonic() + began)
        try:
            yield left
        finally:
            self._lock.release()


class Sending:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet, self._answers = outlet, outlet.reverse()
        self._sending, self._reading = Turns(), Turns()
        self._tickets = itertools.count(1)
        # The tickets whose answers are still wanted, with the devices that they are wanted on.
        self._open: dict[int, torch.device] = {}
        self._early: dict[int, Tensor | None] = {}

    def send(self, tensor: Tensor, wants_gradient: bool, timeout: float) -> int:
        """Gives the ticket, or 0."""
        data, stream = tensors.readable(tensor), tensors.stream_on(tensor.device)
        ticket = next(self._tickets) if wants_gradient else 0
        if ticket:
            self._open[ticket] = tensor.device
        try:
            with self._sending.take(timeout) as left:
                memory = tensors.memory(data)
                self._outlet.send(memory, str(data.dtype), data.shape, ticket, stream, left)
        except BaseException:
            self.forget(ticket)
            raise
        return ticket

    def gradient(self, ticket: int, timeout: float) -> Tensor | None:
        if ticket not in self._open:
            raise InvalidError("a gradient passes through a send only once")
        deadline = time.monotonic() + timeout
        while ticket not in self._early:
            with self._reading.take(max(0, deadline - time.monotonic())) as left:
                if ticket not in self._early:
                    self._read_answer(left, timeout)
        gradient = self._early[ticket]
        self.forget(ticket)
        return gradient

    def _read_answer(self, patience: float, timeout: float) -> None:
        ticket, dtype, shape = self._answers.peek(patience)
        gradient = None
        if dtype is not None:
            device = self._open.get(ticket, torch.device("cpu"))
            gradient = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            stream = tensors.stream_on(device)
            self._answers.recv(tensors.memory(gradient), dtype, shape, stream, timeout)
        if ticket in self._open:
            self._early[ticket] = gradient

    def forget(self, ticket: int) -> None:
        self._open.pop(ticket, None)
        self._early.pop(ticket, None)


class Receiving:
    def __init__(self, inlet: Inlet) -> None:
        self.inlet, self.turns = inlet, Turns()
        self._answers, self._answering = inlet.reverse(), threading.RLock()
        self._in_flight: deque[Transfer] = deque()
        self._declined: deque[tuple[int, float]] = deque()
        self._is_posting = False

    def answer(self, ticket: int, gradient: Tensor | None, timeout: float) -> None:
        """It doesn't block: the sender may itself be blocked, sending the next microbatch."""
        with self._answering:
            if gradient is None:
                # The garbage collector may call this between a ticket and its gradient.
                self._declined.append((ticket, timeout))
                if self._is_posting:
                    return
            self._is_posting = True
            try:
                if gradient is not None:
                    self._post(ticket, gradient, timeout)
                while self._declined:
                    self._in_flight.append(self._answers.decline(*self._declined.popleft()))
                # An answer that has failed is the sender's to miss.
                while self._in_flight and self._in_flight[0].is_done():
                    self._in_flight.popleft()
            finally:
                self._is_posting = False

    def _post(self, ticket: int, gradient: Tensor, timeout: float) -> None:
        # A copy, since the caller may change a gradient of its own once `backward` has returned.
        # Nobody has a handle to wait for, so it mustn't lie in a region that could go to sleep.
        with outside_regions(gradient.device):
            data = tensors.copy_of(gradient.to_dense() if gradient.is_sparse else gradient)
        memory, stream = tensors.memory(data), tensors.stream_on(data.device)
        self._in_flight.append(
            self._answers.post(data, memory, str(data.dtype), data.shape, ticket, stream, timeout)
        )

    def flush(self) -> None:
        """Waits until each answer has gone out, failed or timed out."""
        for transfer in list(self._in_flight):
            with contextlib.suppress(Error):
                transfer.wait(math.inf)


class Ends:
    """The channels of a process group, by key and peer, or the lone ones, by key and directory."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.sending: dict[tuple[str, object], Sending] = {}
        self.receiving: dict[tuple[str, object], Receiving] = {}
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        self._at_exit = multiprocessing.util.Finalize(None, self.flush, exitpriority=0)

    def flush(self) -> None:
        for end in list(self.receiving.values()):
            end.flush()

    def clear(self) -> None:
        self._at_exit.cancel()
        self.sending.clear()
        self.receiving.clear()

    @contextlib.contextmanager
    def renewing(self, name: tuple[str, object], is_sending: bool) -> Iterator[None]:
        """Forgets a lone channel that has ended, so that the next call meets a new peer."""
        try:
            yield
        except Error as error:
            is_lone = not isinstance(name[1], int)
            if is_lone and (isinstance(error, PeerError) or hasattr(error, "had_ended")):
                (self.sending if is_sending else self.receiving).pop(name, None)
            raise
