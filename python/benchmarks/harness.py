"""What every case shares: the sides take turns, and each is judged by its median."""

import statistics
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    quick: bool
    dir: Path
    """Where files go. It is on a real disk, and removed afterwards."""
    device: str
    wanted: tuple[str, ...]
    """The cases that were asked for."""
    scales: tuple[tuple[str, float], ...]
    """Words of a case's name, and the share of its size at which it then runs."""

    def wants(self, case: str) -> bool:
        return case in self.wanted

    def scale(self, case: str) -> float:
        return next((share for words, share in reversed(self.scales) if words in case), 1.0)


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

    @classmethod
    def with_figure(cls, case: str, ours: list[float], why: str) -> "Skipped":
        """Our side has run, in GB/s, and has nothing to stand beside."""
        return cls(case, f"ours is {statistics.median(ours):.2f} GB/s, but {why}")


@dataclass(frozen=True)
class Failed:
    case: str
    why: str


Outcome = Row | Skipped | Failed


def attempt(case: str, measure: Callable[[], Outcome]) -> Outcome:
    """For cases that share their set-up, so that one's failure doesn't stop the next."""
    try:
        return measure()
    except Exception as error:
        traceback.print_exc()
        return Failed(case, describe(error))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def note(text: str) -> None:
    print("note:", text, file=sys.stderr, flush=True)


def take_turns(rounds: int, *sides: Callable[[], float]) -> list[list[float]]:
    """Each side's figures. A side holds the clock, so that it can leave its preparation out."""
    figures = [[side() for side in sides] for _ in range(rounds)]
    return [list(column) for column in zip(*figures, strict=True)]


def beside_the_fastest(
    case: str, rounds: int, ours: Callable[[], float], peers: Mapping[str, Callable[[], float]]
) -> Row:
    """All take turns, in GB/s. The peers that lose get a note."""
    figures, *theirs = take_turns(rounds, ours, *peers.values())
    *slower, best = sorted(zip(peers, theirs, strict=True), key=lambda it: statistics.median(it[1]))
    for name, speeds in slower:
        note(f"in {case}, {name} runs at {statistics.median(speeds):.2f} GB/s")
    return Row(case, "GB/s", figures, *best)
