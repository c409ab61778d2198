"""What every case shares: the sides take turns, and each is judged by its median."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    quick: bool
    dir: Path
    """Where files go. It is on a real disk, and removed afterwards."""
    wants: Callable[[str], bool]
    """Whether the case of that name was asked for."""


@dataclass(frozen=True)
class Row:
    case: str
    unit: str
    ours: list[float]
    peer: str
    theirs: list[float]

    def ratio(self) -> float:
        """Above 1, ours is ahead."""
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        return ratio if self.unit == "GB/s" else 1 / ratio


@dataclass(frozen=True)
class Skipped:
    """A case that this machine lacks something for."""

    case: str
    why: str


Cases = Callable[[Settings], Iterator[Row | Skipped]]


def take_turns(rounds: int, *sides: Callable[[], float]) -> list[list[float]]:
    """Each side's figures. A side holds the clock, so that it can leave its preparation out."""
    figures = [[side() for side in sides] for _ in range(rounds)]
    return [list(column) for column in zip(*figures, strict=True)]
