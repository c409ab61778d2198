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
from ._channels_table import End, Table
from ._region.pools import outside_regions

# For all keys, so that a key which is opened again repeats no ticket.
_tickets = itertools.count(1)

# Seconds. A short timeout on a send mustn't break an answer off in mid-message.
_LEAST_FOR_AN_ANSWER = 10.0


def has_ended(error: Error) -> bool:
    """Whether a lone channel is over, so that the next call must meet a new peer."""
    return isinstance(error, PeerError) or hasattr(error, "had_ended")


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


class Sending(End):
    def __init__(self, outlet: Outlet, is_lone: bool) -> None:
        super().__init__()
        self._outlet, self._answers = outlet, outlet.reverse()
        self._sending, self._reading = Turns(), Turns()
        self._is_lone, self._has_sent = is_lone, False
        self._unanswered: set[int] = set()
        # The tickets whose answers are still wanted, with the devices that they are wanted on.
        self._open: dict[int, torch.device] = {}
        self._early: dict[int, Tensor | None] = {}

    def send(self, tensor: Tensor, wants_gradient: bool, timeout: float) -> int:
        """Gives the ticket, or 0."""
        data, stream = tensors.readable(tensor), tensors.stream_on(tensor.device)
        ticket = next(_tickets) if wants_gradient else 0
        if ticket:
            self.tidy(timeout)
            self._unanswered.add(ticket)
            self._open[ticket] = tensor.device
        try:
            with self._sending.take(timeout) as left:
                memory = tensors.memory(data)
                self._outlet.send(memory, str(data.dtype), data.shape, ticket, stream, left)
        except BaseException:
            self._unanswered.discard(ticket)
            self.forget(ticket)
            raise
        self._has_sent = True
        return ticket

    def gradient(self, ticket: int, timeout: float) -> Tensor | None:
        if ticket not in self._open:
            raise InvalidError("a gradient passes through a send only once")
        deadline = time.monotonic() + timeout
        while ticket not in self._early:
            with self._reading.take(max(0, deadline - time.monotonic())) as left:
                if ticket not in self._early:
                    self._take_answer(*self._answers.peek(left), timeout)
        gradient = self._early[ticket]
        self.forget(ticket)
        return gradient

    def _take_answer(
        self, ticket: int, dtype: str | None, shape: list[int], timeout: float
    ) -> None:
        gradient = None
        if dtype is not None:
            device = self._open.get(ticket, torch.device("cpu"))
            gradient = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            stream = tensors.stream_on(device)
            self._answers.recv(tensors.memory(gradient), dtype, shape, stream, timeout)
        if ticket in self._open:
            self._early[ticket] = gradient
        self._unanswered.discard(ticket)

    def forget(self, ticket: int) -> None:
        self._open.pop(ticket, None)
        self._early.pop(ticket, None)

    def tidy(self, timeout: float) -> None:
        """Drops the gradients that no graph wants any more, which would otherwise pile up at the
        receiver.
        """
        if len(self._unanswered) + len(self._early) <= len(self._open):
            return
        try:
            with self._reading.take(0):
                while self._unanswered and (answer := self._answers.poll()):
                    if answer[0] in self._open and answer[1] is not None:
                        # Its `backward` makes room for it, on the right stream.
                        break
                    self._take_answer(*answer, max(timeout, _LEAST_FOR_AN_ANSWER))
        except DeadlineError:
            pass
        except Error:
            # No answer will come. A call that needs one gets the same error.
            self._unanswered.clear()

    def close(self) -> bool:
        if self._open:
            return False
        if self._is_lone:
            try:
                # A channel that has carried nothing may have no receiver to tell.
                if not self._outlet.sign_off() and self._has_sent:
                    return False
            except Error as error:
                self.failure = error
        elif self._unanswered or self._outlet.holds_ticket():
            return False
        # A token may keep this object for long.
        self._unanswered.clear()
        del self._outlet, self._answers
        return True


class Receiving(End):
    def __init__(self, inlet: Inlet, is_lone: bool) -> None:
        super().__init__()
        self._is_lone = is_lone
        # Whether a lone sender has closed the channel or gone, and left no message.
        self.is_over = False
        # The tickets that have been received and not answered.
        self.debts: set[int] = set()
        self.inlet, self.turns = inlet, Turns()
        self._answers, self._answering = inlet.reverse(), threading.RLock()
        self._in_flight: deque[Transfer] = deque()
        self._declined: deque[tuple[int, float]] = deque()
        self._is_posting = False

    def answer(self, ticket: int, gradient: Tensor | None, timeout: float) -> None:
        """It doesn't block: the sender may itself be blocked, sending the next microbatch."""
        with self._answering:
            self.debts.discard(ticket)
            if self.is_over:
                return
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
                self._forget_delivered()
            finally:
                self._is_posting = False

    def _forget_delivered(self) -> None:
        # If sending an answer fails, the sender notices that it is missing.
        while self._in_flight and self._in_flight[0].is_done():
            self._in_flight.popleft()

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

    def tidy(self, timeout: float) -> None:
        """Finds out whether a lone sender has closed the channel, or gone."""
        if not self._is_lone:
            return
        with contextlib.suppress(DeadlineError), self.turns.take(0):
            try:
                if not self.is_over and (message := self.inlet.poll()) and message[1] is None:
                    self.end()
            except Error as error:
                # The key's next call gets any other error again.
                if has_ended(error):
                    self.failure = error
                    self.end()

    def end(self) -> None:
        """Lets go of the channel, though a graph may keep this object for long."""
        with self._answering:
            self.is_over = True
            del self.inlet, self._answers

    def close(self) -> bool:
        # A lone sender could be sending at this moment, so it is always the one to close.
        if self._is_lone:
            return self.is_over
        if not self._answering.acquire(blocking=False):
            return False
        try:
            self._forget_delivered()
            if self.debts or self._declined or self._in_flight or self.inlet.holds_ticket():
                return False
            self.end()
            return True
        finally:
            self._answering.release()


class Ends:
    """The channels of a process group, by key and peer, or the lone ones, by key and directory."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.sending: Table[Sending] = Table()
        self.receiving: Table[Receiving] = Table()
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        self._at_exit = multiprocessing.util.Finalize(None, self.flush, exitpriority=0)

    def flush(self) -> None:
        for end in self.receiving.ends():
            end.flush()

    def clear(self) -> None:
        self._at_exit.cancel()
        self.sending.clear()
        self.receiving.clear()
