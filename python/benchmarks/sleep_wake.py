"""A sleep and a wake of 4 GiB of modified bf16 weights, beside torch_memory_saver.

Each side is a process of its own, since the peer is preloaded and ends its process on any error.
A figure is the bytes over the time of one sleep and one wake together, from the second cycle on.
`sleep-wake-host/first-sleep` is the first sleep alone, in which both sides pin their memory.

The peer is at its best when it keeps its pinned memory between sleeps, as we do. That isn't its
default, so `sleep-wake-host/peer-defaults` shows it as it comes.
"""

import importlib
import math
import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from harness import Failed, Outcome, Row, Settings, Skipped
from weights import DEVIATION, drop_from_cache, seconds_for

PEER = "torch_memory_saver"
MIB = 1 << 20
# Counts and bytes. As in a model, most bytes are in large matrices, and most tensors are small.
TENSORS = [(24, 112 * MIB), (32, 32 * MIB), (44, 8 * MIB), (256, MIB // 8)]
PATIENCE = 120.0
FIRST_SLEEP = "sleep-wake-host/first-sleep"


class Contest(NamedTuple):
    row: str
    ours: str
    theirs: str
    rounds: int
    quick_rounds: int


CONTESTS = [
    Contest("sleep-wake-host", "host", "host-retained", 5, 3),
    Contest("sleep-wake-host/peer-defaults", "host", "host", 2, 1),
    Contest("sleep-wake-disk", "disk", "disk", 2, 1),
]


def cases(settings: Settings) -> Iterator[Outcome]:
    """The sides start now, and measure when the outcomes are asked for."""
    ours, peer = Side("memlane", settings), Side(PEER, settings)
    for side in ours, peer:
        side.ask("start")
    return contests(settings, ours, peer)


def contests(settings: Settings, ours: "Side", peer: "Side") -> Iterator[Outcome]:
    def outcome(case: str) -> Outcome:
        if ours.failure:
            return Failed(case, ours.failure)
        if peer.failure:
            return Skipped.with_figure(case, ours.figures, peer.failure)
        return Row(case, "GB/s", ours.figures, PEER, peer.figures)

    with ours, peer:
        for contest in CONTESTS:
            shows_first = contest is CONTESTS[0] and settings.wants(FIRST_SLEEP)
            if shows_first or settings.wants(contest.row):
                ours.prepare(contest.ours, settings.scale(contest.row))
                peer.prepare(contest.theirs, settings.scale(contest.row))
            if shows_first:
                yield outcome(FIRST_SLEEP)
            if settings.wants(contest.row):
                ours.figures, peer.figures = [], []
                for _ in range(contest.quick_rounds if settings.quick else contest.rounds):
                    ours.measure()
                    peer.measure()
                yield outcome(contest.row)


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

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.figures: list[float] = []
        self.failure: str | None = None
        self.child: subprocess.Popen[str] | None = None
        if name == PEER and settings.device != "cuda":
            self.failure = f"{PEER} needs a GPU"
            return
        try:
            self.child = subprocess.Popen(
                [sys.executable, __file__, name, str(settings.dir), settings.device],
                env=peer_environment() if name == PEER else None,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        except (ImportError, OSError, RuntimeError) as error:
            self.failure = f"{name} didn't start: {error}"

    def prepare(self, way: str, scale: float) -> None:
        """Leaves the first sleep's speed as the only figure."""
        self.figures = []
        self.measure(f"prepare {way} {scale}")

    def measure(self, line: str = "cycle") -> None:
        if speed := self.ask(line):
            self.figures.append(float(speed))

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
        tensors: list[torch.Tensor],
        sleep: Callable[[], None],
        wake: Callable[[], None],
        folder: Path | None,
    ) -> None:
        self.tensors, self.sleep, self.wake, self.folder = tensors, sleep, wake, folder
        self.device, self.size = tensors[0].device.type, sum(it.nbytes for it in tensors)
        # Each tensor is another window on these weights.
        self.pattern = tensors[0].new_empty(max(map(len, tensors)) + len(tensors))

    def cycle(self) -> tuple[float, float]:
        """The speed of the sleep, and that of both moves."""
        self.pattern.normal_(0, DEVIATION)
        for n, tensor in enumerate(self.tensors):
            tensor.copy_(self.pattern[n : n + len(tensor)])

        free = self.free_on_gpu()
        asleep = seconds_for(self.sleep, self.device)[0]
        if self.device == "cuda" and (freed := self.free_on_gpu() - free) < 0.95 * self.size:
            raise RuntimeError(f"the driver got back {freed} of {self.size} bytes")
        if self.folder:
            chill(self.folder)
        awake = seconds_for(self.wake, self.device)[0]

        for n, tensor in enumerate(self.tensors):
            if not torch.equal(tensor, self.pattern[n : n + len(tensor)]):
                raise RuntimeError(f"tensor {n} woke with other bytes")
        return self.size / 1e9 / asleep, self.size / 1e9 / (asleep + awake)

    def free_on_gpu(self) -> int:
        return torch.cuda.mem_get_info()[0] if self.device == "cuda" else 0


def chill(folder: Path) -> None:
    """Drops the folder's files from the page cache. Those with no name are open in this process."""
    descriptors = Path("/proc/self/fd").iterdir()
    nameless = [path for path in descriptors if path.resolve().is_relative_to(folder.resolve())]
    drop_from_cache(*(path for path in [*folder.rglob("*"), *nameless] if path.is_file()))


def allocate(scale: float, device: str) -> list[torch.Tensor]:
    sizes = [size for count, size in TENSORS for _ in range(math.ceil(count * scale))]
    return [torch.empty(size // 2, dtype=torch.bfloat16, device=device) for size in sizes]


def our_work(way: str, scale: float, folder: Path, device: str) -> Work:
    from memlane.torch import Region

    region = Region(device, spill_dir=folder)
    if device == "cuda":
        with region:
            tensors = allocate(scale, device)
    else:
        region.adopt(*(tensors := allocate(scale, device)))
    if way == "disk":
        return Work(tensors, lambda: region.sleep("disk"), region.wake, folder)
    return Work(tensors, lambda: region.sleep("host"), region.wake, None)


def peer_work(way: str, scale: float, folder: Path, device: str) -> Work:
    saver, on_disk = importlib.import_module(PEER).torch_memory_saver, way == "disk"
    saver.set_disk_backup_dir(str(folder))
    saver.retain_cpu_backup = way == "host-retained"
    with saver.region(tag=way, enable_cpu_backup=not on_disk, enable_disk_backup=on_disk):
        tensors = allocate(scale, device)
    sleep, wake = (lambda: saver.pause(way)), (lambda: saver.resume(way))
    return Work(tensors, sleep, wake, folder if on_disk else None)


def serve(name: str, folder: Path, device: str) -> None:
    # Whatever a library prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    folder /= f"sleep-wake-{name}"
    folder.mkdir(exist_ok=True)
    works: dict[str, Work] = {}
    for line in map(str.strip, sys.stdin):
        answer: str | float = "ready"
        match line.split():
            case ["prepare", way, scale]:
                if line not in works:
                    make = peer_work if name == PEER else our_work
                    works[line] = make(way, float(scale), folder, device)
                work = works[line]
                # The first cycle pins memory and makes files, so only its sleep is reported.
                answer = work.cycle()[0]
            case ["cycle"]:
                answer = work.cycle()[1]
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
