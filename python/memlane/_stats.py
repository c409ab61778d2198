"""What a store holds and has done."""

from dataclasses import dataclass
from typing import Literal

Tier = Literal["device", "host", "file"]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A store's figures at one moment. Sizes are in bytes."""

    used: dict[Tier, int]
    peak: dict[Tier, int]
    budget: dict[Tier, int]
    moved: dict[tuple[Tier, Tier], int]
    """From a tier, to a tier."""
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
