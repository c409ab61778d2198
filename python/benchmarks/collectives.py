"""`dist.all_reduce` of CPU tensors, beside Gloo or DeepSpeed in the same processes."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import deepspeed_shm
import torch
import torch.distributed as dist
from harness import Outcome, Row, Settings, Skipped, take_turns
from jobs import ALLREDUCE_RANKS, ALLREDUCE_SIZES, THREADED_RANKS, THREADED_SIZES

import memlane.torch  # noqa: F401

# From here up, it matters whose cache the data is in.
TOUCHED_FROM = 16 << 10

_AllReduce = Callable[[torch.Tensor], object]


def cases(settings: Settings) -> Iterator[Row]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    for ranks in [it for it in ALLREDUCE_RANKS if it <= max(len(os.sched_getaffinity(0)), 2)]:
        yield from _rows(context, _beside_gloo, "allreduce", ranks, ALLREDUCE_SIZES, settings)


def with_threads(settings: Settings) -> Iterator[Outcome]:
    """Ranks start anew, as under a launcher. PyTorch's threads can't be trusted after a fork."""
    if deepspeed_shm.source() is None:
        yield from (Skipped(case, "deepspeed isn't installed") for case in settings.wanted)
        return
    deepspeed_shm.build()
    context = multiprocessing.get_context("spawn")
    for ranks in THREADED_RANKS:
        if ranks > len(os.sched_getaffinity(0)):
            wanted = (it for it in settings.wanted if f"/{ranks}/" in it)
            yield from (Skipped(case, f"it needs {ranks} cores") for case in wanted)
            continue
        try:
            yield from _rows(
                context, _beside_deepspeed, "allreduce-threads", ranks, THREADED_SIZES, settings
            )
        finally:
            deepspeed_shm.remove_files(str(os.getpid()))


def _rows(
    context: Any,
    play: Callable[["_Rank"], None],
    name: str,
    ranks: int,
    sizes: Iterable[int],
    settings: Settings,
) -> Iterator[Row]:
    cases = {size: case for size in sizes if settings.wants(case := f"{name}/{ranks}/{size}")}
    rows, pipe = context.Pipe(duplex=False)
    job = ranks, cases, 3 if settings.quick else 5, settings.dir / f"store-{ranks}", pipe
    processes = [
        context.Process(target=play, args=(_Rank(it, *job),)) for it in range(ranks) if cases
    ]
    for process in processes:
        process.start()
    try:
        for _ in cases:
            while not wait([rows], timeout=0.5):
                if any(process.exitcode for process in processes):
                    raise RuntimeError(f"a rank of {ranks} has failed")
            yield rows.recv()
    finally:
        for process in processes:
            process.kill()
            process.join()


@dataclass
class _Rank:
    rank: int
    ranks: int
    cases: dict[int, str]
    rounds: int
    store: Path
    pipe: Connection

    def join(self) -> None:
        limit = timedelta(seconds=60)
        dist.init_process_group("memlane", f"file://{self.store}", limit, self.ranks, self.rank)

    def race(self, peer: str, theirs: _AllReduce, dtype: torch.dtype, most: int, work: int) -> None:
        """Values go up to `most`, and a turn reduces about `work` bytes."""
        for size, case in self.cases.items():
            # Whole multiples of one random tensor: every order of adding gives the same, known sum.
            shape, seeded = (size // dtype.itemsize,), torch.manual_seed(size)
            drawn = torch.randint(-most, most, shape, generator=seeded).to(dtype)
            own, total = drawn * (self.rank + 1), drawn * (self.ranks * (self.ranks + 1) // 2)
            sides = [
                partial(_turn, it, own, total, own.clone()) for it in (dist.all_reduce, theirs)
            ]
            calls = max(1, min(30, work // size))
            for side in sides:
                side(min(calls, 3))
            ours, others = take_turns(self.rounds, *(partial(side, calls) for side in sides))
            if self.rank == 0:
                self.pipe.send(Row(case, "us", ours, peer, others))
        dist.destroy_process_group()


def _beside_gloo(me: _Rank) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    me.join()
    gloo = partial(dist.all_reduce, group=dist.new_group(backend="gloo"))
    me.race("Gloo", gloo, torch.float32, 1000, 16 << 20)


def _beside_deepspeed(me: _Rank) -> None:
    """Each rank is bound to its cores, as DeepSpeed's launcher does."""
    cores = sorted(os.sched_getaffinity(0))
    share = len(cores) // me.ranks
    os.sched_setaffinity(0, cores[me.rank * share :][:share])
    torch.set_num_threads(share)
    me.join()
    theirs = deepspeed_shm.joined(me.rank, me.ranks, str(os.getppid()))
    me.race("DeepSpeed's shared-memory allreduce", theirs, torch.bfloat16, 16, 512 << 20)


def _turn(
    all_reduce: _AllReduce, own: torch.Tensor, total: torch.Tensor, data: torch.Tensor, calls: int
) -> float:
    """The median call of the slowest rank, in microseconds."""
    is_touched, times = own.nbytes >= TOUCHED_FROM, []
    inputs = [data if is_touched else own.clone() for _ in range(calls)]
    dist.barrier()
    for tensor in inputs:
        if is_touched:
            tensor.copy_(own)
            # Or a rank's clock would run while another still writes or reads.
            dist.barrier()
        began = time.perf_counter()
        all_reduce(tensor)
        times.append(time.perf_counter() - began)
        if is_touched:
            _verify(tensor, total)
    for tensor in [] if is_touched else inputs:
        _verify(tensor, total)
    slowest = torch.tensor(statistics.median(times) * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def _verify(found: torch.Tensor, total: torch.Tensor) -> None:
    if not torch.equal(found, total):
        raise RuntimeError(f"the sum of {total.nbytes} bytes is wrong")
