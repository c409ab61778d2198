"""The exceptions. The native module picks among them by name."""

from typing import TYPE_CHECKING, Any


class Error(RuntimeError):
    """Anything that goes wrong in memlane.

    `kind` is the name of the Rust error's variant, such as `TooLarge` or `Died`. That variant's
    numbers are attributes, such as `asked`, `budget` or `rank`. Times are in seconds.
    """

    kind: str

    def __init__(self, message: str, kind: str = "Invalid", **fields: object) -> None:
        super().__init__(message)
        self.kind = kind
        vars(self).update(fields)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class InvalidError(Error, ValueError):
    """An argument can't be used, or the call makes no sense in this state."""


class NoSuchRowError(InvalidError, IndexError):
    """An `index` is out of range for a table of so many `rows`."""


class UnsupportedError(Error):
    """The device, or an ability of it, isn't there."""


class NoRoomError(Error):
    """A budget, a memory or a disk is too small."""


class DeadlineError(Error, TimeoutError):
    """A peer or a lease took too long."""


class PeerError(Error):
    """Another rank died, left, failed or aborted."""


class MismatchError(Error):
    """Ranks disagree on a call, or a message isn't what was expected."""


class DataError(Error):
    """A checkpoint, or a spilled or coded copy, is damaged, or data has changed under a reader."""


class IncompleteStepError(Error):
    """An offloaded optimizer's step has stopped when `done` of its `total` parameters were."""


class IoError(Error, OSError):
    """The operating system refused a call. `code` is its errno."""
