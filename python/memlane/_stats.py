"""A store's memory use and counters."""

import operator
from dataclasses import astuple, dataclass
from typing import Literal

Tier = Literal["device", "host", "file"]
Coding = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class RowStats:
    """The counters of an offload's row caches, summed over its experts and embedding tables."""

    hits: int = 0
    """Rows that a call found on the device."""
    misses: int = 0
    bytes: int = 0
    """The bytes that the misses copied to the device, counted as stored."""
    passes: int = 0
    """The forward passes that read rows. In decoding, there is one for each token."""

    @property
    def hits_per_token(self) -> float:
        return self.hits / max(self.passes, 1)

    @property
    def bytes_per_token(self) -> float:
        return self.bytes / max(self.passes, 1)

    def __sub__(self, before: "RowStats") -> "RowStats":
        """Returns the counts since the snapshot `before`."""
        return RowStats(*map(operator.sub, astuple(self), astuple(before)))


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of a store's memory use and counters. Sizes are in bytes."""

    used: dict[Tier, int]
    """The bytes in each tier after the lossless code. The budgets limit this figure."""
    plain: dict[Tier, int]
    """What `used` would be if no copy were coded."""
    peak: dict[Tier, int]
    budget: dict[Tier, int]
    moved: dict[tuple[Tier, Tier], int]
    """The bytes moved for each (source, destination) pair, counted before the lossless code."""
    moved_stored: dict[tuple[Tier, Tier], int]
    """The bytes actually transferred, which is less where copies are coded."""
    reserved: int = 0
    """The device memory that is allocated from the driver for the device budget."""
    pinned: int
    """The pinned host memory, including the part that is kept free for reuse."""
    hits: int
    """Leases whose buffer was already in the tier that they asked for."""
    misses: int
    stalls: int
    """Leases that had to wait."""
    stall_seconds: float
    evictions: int
    fallbacks: tuple[str, ...]
    rows: RowStats = RowStats()
    """The row caches' counters. They are zero except in an offload's statistics."""
