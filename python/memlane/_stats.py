"""What a store holds and has done."""

from dataclasses import dataclass
from typing import Literal

Tier = Literal["device", "host", "file"]
Coding = Literal["auto", "always", "never"]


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
