"""The exceptions. The native module picks among them by name."""

from typing import TYPE_CHECKING, Any


class Error(RuntimeError):
    """The base class of memlane's exceptions.

    `kind` is the name of the Rust error's variant, such as `TooLarge` or `Died`. That variant's
    fields are attributes, such as `asked`, `budget` or `rank`. Times are in seconds.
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
    """The row `index` is out of range for a table that has `rows` rows."""


class UnsupportedError(Error):
    """The device, or a feature of it, isn't available."""


class NoRoomError(Error):
    """A budget is too small, or the device, the host or a disk is out of space."""


class DeadlineError(Error, TimeoutError):
    """A wait timed out, for example for a peer or a lease."""


class PeerError(Error):
    """Another rank died, left, failed or aborted."""


class MismatchError(Error):
    """Ranks disagree on a call, or a message isn't what was expected."""


class DataError(Error):
    """A checkpoint or a stored copy is damaged, or data changed while it was being read."""


class IncompleteStepError(Error):
    """An offloaded optimizer's step stopped after updating `done` of its `total` parameters."""


class IoError(Error, OSError):
    """The operating system refused a call. `code` is its errno."""
