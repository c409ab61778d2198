"""What a store holds and has done."""

import operator
from dataclasses import astuple, dataclass
from typing import Literal

Tier = Literal["device", "host", "file"]
Coding = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class RowStats:
    """What the caches of an offload's experts and embedding tables have done, in all."""

    hits: int = 0
    """Rows that a call found on the device."""
    misses: int = 0
    bytes: int = 0
    """What the misses have moved to the device, as stored."""
    passes: int = 0
    """The forward passes that took rows. In decoding, each is a token."""

    @property
    def hits_per_token(self) -> float:
        return self.hits / max(self.passes, 1)

    @property
    def bytes_per_token(self) -> float:
        return self.bytes / max(self.passes, 1)

    def __sub__(self, before: "RowStats") -> "RowStats":
        """What they have done since."""
        return RowStats(*map(operator.sub, astuple(self), astuple(before)))


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A store's figures at one moment. Sizes are in bytes."""

    used: dict[Tier, int]
    """As stored, which is what the budgets count."""
    plain: dict[Tier, int]
    """What `used` would be if no copy were coded."""
    peak: dict[Tier, int]
    budget: dict[Tier, int]
    moved: dict[tuple[Tier, Tier], int]
    """From a tier, to a tier, at the plain size."""
    moved_stored: dict[tuple[Tier, Tier], int]
    """What really crossed, which is less where copies are coded."""
    reserved: int = 0
    """The memory that the driver has given for the device budget."""
    pinned: int
    """The host tier's memory: what buffers use, and what is kept for the next."""
    hits: int
    """Leases that found their buffer in place."""
    misses: int
    stalls: int
    """Leases that had to wait."""
    stall_seconds: float
    evictions: int
    fallbacks: tuple[str, ...]
    rows: RowStats = RowStats()
    """Only an offload has these."""
