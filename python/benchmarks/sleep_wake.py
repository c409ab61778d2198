"""A sleep and a wake of 4 GiB of modified tensors, beside torch_memory_saver.

Each side is a process of its own, since the peer is preloaded and ends its process on any error.
A figure is the bytes over the time of one sleep and one wake together.

The peer is at its best when it keeps its pinned memory between sleeps, as we do. That isn't its
default, so `sleep-wake-host/peer-defaults` shows it as it comes.
"""

import importlib
import os
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from harness import Row, Settings, Skipped

PEER = "torch_memory_saver"
MIB = 1 << 20
# As in a model: most bytes are in large matrices, and most tensors are small.
SIZES = [112 * MIB] * 24 + [32 * MIB] * 32 + [8 * MIB] * 44 + [MIB // 8] * 256
TOTAL = sum(SIZES)
PATIENCE = 120.0


class Contest(NamedTuple):
    row: str
    ours: str
    theirs: str
    rounds: int
    quick_rounds: int


CASES = {
    "sleep-wake-host": [
        Contest("sleep-wake-host", "host", "host-retained", 5, 3),
        Contest("sleep-wake-host/peer-defaults", "host", "host", 2, 1),
    ],
    "sleep-wake-disk": [Contest("sleep-wake-disk", "disk", "disk", 2, 1)],
}


def cases(settings: Settings) -> Iterator[Row | Skipped]:
    wanted = [case for case in CASES if settings.wants(case)]
    if not wanted or not torch.cuda.is_available():
        yield from (Skipped(case, "needs a GPU") for case in wanted)
        return
    with Side("memlane", settings.dir) as ours, Side(PEER, settings.dir) as peer:
        for contest in (contest for case in wanted for contest in CASES[case]):
            ours.prepare(contest.ours)
            peer.prepare(contest.theirs)
            for _ in range(contest.quick_rounds if settings.quick else contest.rounds):
                ours.measure()
                peer.measure()
            if ours.failure:
                raise RuntimeError(f"{contest.row}: {ours.failure}")
            if peer.failure:
                figure = statistics.median(ours.figures)
                yield Skipped(contest.row, f"ours is {figure:.2f} GB/s, but {peer.failure}")
            else:
                yield Row(contest.row, "GB/s", ours.figures, PEER, peer.figures)


def peer_environment() -> dict[str, str]:
    with importlib.import_module(PEER).configure_subprocess():
        environment = dict(os.environ)
    # What is preloaded needs the CUDA runtime before PyTorch has loaded the one from its wheels.
    loaded = [
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    folders = {str(Path(path).parent) for path in loaded if "libcudart" in path}
    paths = [*folders, environment.get("LD_LIBRARY_PATH")]
    return environment | {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}


class Side(AbstractContextManager["Side"]):
    """A child that does as it is told, a line at a time. After a failure it does nothing."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.figures: list[float] = []
        self.failure: str | None = None
        self.child: subprocess.Popen[str] | None = None
        try:
            self.child = subprocess.Popen(
                [sys.executable, __file__, name, str(folder)],
                env=peer_environment() if name == PEER else None,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        except (ImportError, OSError, RuntimeError) as error:
            self.failure = f"{name} didn't start: {error}"

    def prepare(self, way: str) -> None:
        self.figures = []
        self.ask(way)

    def measure(self) -> None:
        if seconds := self.ask("cycle"):
            self.figures.append(TOTAL / float(seconds) / 1e9)

    def ask(self, line: str) -> str:
        if self.failure or not (self.child and self.child.stdin and self.child.stdout):
            return ""
        with suppress(BrokenPipeError):
            print(line, file=self.child.stdin, flush=True)
        is_ready = select.select([self.child.stdout], [], [], PATIENCE)[0]
        answer: str = self.child.stdout.readline().strip() if is_ready else ""
        if not answer:
            self.failure = f"{self.name} {'failed' if is_ready else 'hung'} at {line!r}"
        return answer

    def __exit__(self, *_exception: object) -> None:
        if self.child:
            self.child.kill()
            with suppress(BrokenPipeError):
                self.child.communicate()


class Work:
    """The tensors of one side, and how they sleep and wake."""

    def __init__(
        self,
        inside: AbstractContextManager[object],
        sleep: Callable[[], None],
        wake: Callable[[], None],
        folder: Path | None,
    ) -> None:
        self.sleep, self.wake, self.folder = sleep, wake, folder
        with inside:
            self.tensors = [torch.empty(n // 4, dtype=torch.int32, device="cuda") for n in SIZES]
        self.pattern = torch.randint(1 << 30, (max(SIZES) // 4,), dtype=torch.int32, device="cuda")

    def cycle(self) -> float:
        self.pattern += 1
        for n, tensor in enumerate(self.tensors):
            torch.add(self.pattern[: len(tensor)], n, out=tensor)
        torch.cuda.synchronize()
        free = torch.cuda.mem_get_info()[0]

        seconds = timed(self.sleep)
        freed = torch.cuda.mem_get_info()[0] - free
        if freed < 0.95 * TOTAL:
            raise RuntimeError(f"the driver got back {freed} of {TOTAL} bytes")
        if self.folder:
            chill(self.folder)
        seconds += timed(self.wake)

        for n, tensor in enumerate(self.tensors):
            if not torch.equal(tensor, self.pattern[: len(tensor)] + n):
                raise RuntimeError(f"tensor {n} woke with other bytes")
        return seconds


def timed(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def chill(folder: Path) -> None:
    """Drops the folder's files from the page cache. Those with no name are open in this process."""
    descriptors = Path("/proc/self/fd").iterdir()
    nameless = [path for path in descriptors if path.resolve().is_relative_to(folder.resolve())]
    for path in [*folder.rglob("*"), *nameless]:
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def our_work(way: str, folder: Path) -> Work:
    from memlane.torch import Region

    region = Region(spill_dir=folder)
    if way == "disk":
        return Work(region, lambda: region.sleep("disk"), region.wake, folder)
    return Work(region, lambda: region.sleep("host"), region.wake, None)


def peer_work(way: str, folder: Path) -> Work:
    saver, on_disk = importlib.import_module(PEER).torch_memory_saver, way == "disk"
    saver.set_disk_backup_dir(str(folder))
    saver.retain_cpu_backup = way == "host-retained"
    inside = saver.region(tag=way, enable_cpu_backup=not on_disk, enable_disk_backup=on_disk)
    sleep, wake = (lambda: saver.pause(way)), (lambda: saver.resume(way))
    return Work(inside, sleep, wake, folder if on_disk else None)


def serve(name: str, folder: Path) -> None:
    # Whatever a library prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    folder /= f"sleep-wake-{name}"
    folder.mkdir(exist_ok=True)
    works: dict[str, Work] = {}
    for line in map(str.strip, sys.stdin):
        if line != "cycle":
            way = line
            if way in works:
                print("ready", file=answers, flush=True)
                continue
            # Its first cycle, in which memory is pinned and files are made, isn't counted.
            works[way] = (peer_work if name == PEER else our_work)(way, folder)
        print(works[way].cycle(), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]))
