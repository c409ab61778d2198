"""Which keys' ends stay open.

An open end holds a ring, and a lone one a thread and descriptors too. So only the ends that were
used last stay, and the others are closed as soon as that loses nothing. A key that comes back after
that is a regular one, which a run of keys that are used once doesn't push out.
"""

import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from .._errors import Error

Name = tuple[str, object]
"""A key, with the peer's rank or a lone channel's directory."""

_REMEMBERED = 4096
"""How many closed keys are known again."""

_TRIES = 4
"""How many ends are tried for each one that is opened. More than one, so that a backlog shrinks."""

# Reentrant, since a signal's handler may destroy a group.
_lock = threading.RLock()


class Room(NamedTuple):
    """How many ends of each kind stay open."""

    new: int
    regular: int


class End:
    def __init__(self) -> None:
        # One item for each call that is under way, since a list changes atomically.
        self.calls: list[None] = []
        # What the key's next call must raise, if the end was found to have failed.
        self.failure: Error | None = None

    def tidy(self, timeout: float) -> None:
        """Takes in what has arrived that no call will ask for. It waits for nothing that hasn't."""
        raise NotImplementedError

    def close(self) -> bool:
        """Lets go of the channel, unless that would lose something. It doesn't block."""
        raise NotImplementedError


E = TypeVar("E", bound=End)


class Table(Generic[E]):
    def __init__(self) -> None:
        # An end is in one of these three, each of which starts with its oldest.
        self._new: OrderedDict[Name, E] = OrderedDict()
        self._regular: OrderedDict[Name, E] = OrderedDict()
        self._leaving: OrderedDict[Name, E] = OrderedDict()
        self._closed: OrderedDict[Name, Error | None] = OrderedDict()
        self._lines = self._regular, self._new, self._leaving

    def take(self, name: Name, make: Callable[[], E], room: Room, timeout: float) -> E:
        """The key's end, which stays open until the caller pops an item from its `calls`."""
        with _lock:
            line = self._regular if name in self._regular else self._new
            end = line.get(name)
            if end is not None:
                line.move_to_end(name)
                end.calls.append(None)
                return end
            is_regular = name in self._leaving or name in self._closed
            if failure := self._closed.pop(name, None):
                raise failure
            end = self._leaving.pop(name, None) or make()
            line, most = (self._regular, room.regular) if is_regular else (self._new, room.new)
            line[name] = end
            if len(line) > most:
                self._leaving.update([line.popitem(last=False)])
            leaving = list(itertools.islice(self._leaving.items(), _TRIES))
            end.calls.append(None)
        try:
            for other in leaving:
                self._try_to_close(*other, timeout)
        except BaseException:
            end.calls.pop()
            raise
        return end

    def _try_to_close(self, name: Name, end: E, timeout: float) -> None:
        with _lock:
            if self._leaving.get(name) is not end:
                return
            self._leaving.move_to_end(name)
            if end.calls:
                return
            end.calls.append(None)
        try:
            end.tidy(timeout)
        finally:
            end.calls.pop()
        with _lock:
            if self._leaving.get(name) is not end:
                return
            # Out first, so that Ctrl-C can't leave a closed end in use.
            del self._leaving[name]
            if not end.calls and end.close():
                self._remember(name, end.failure)
            else:
                self._leaving[name] = end

    def _remember(self, name: Name, failure: Error | None) -> None:
        self._closed[name] = failure and failure.with_traceback(None)
        if len(self._closed) > _REMEMBERED:
            self._closed.popitem(last=False)

    def discard(self, name: Name, end: E) -> None:
        """Forgets an end whose channel is over, so that the next call opens another."""
        with _lock:
            for line in self._lines:
                if line.get(name) is end:
                    del line[name]
                    self._remember(name, None)

    def ends(self) -> list[E]:
        with _lock:
            return [end for line in self._lines for end in line.values()]

    def clear(self) -> None:
        with _lock:
            for line in self._lines:
                line.clear()
            self._closed.clear()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
