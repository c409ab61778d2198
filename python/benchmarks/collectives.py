"""`dist.all_reduce` of CPU tensors, beside Gloo in the same processes."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import Row, Settings, take_turns
from jobs import ALLREDUCE_RANKS, ALLREDUCE_SIZES

import memlane.torch  # noqa: F401

# From here up, it matters whose cache the data is in.
TOUCHED_FROM = 16 << 10


def cases(settings: Settings) -> Iterator[Row]:
    cores = len(os.sched_getaffinity(0))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    for ranks in [count for count in ALLREDUCE_RANKS if count <= max(cores, 2)]:
        sizes = [size for size in ALLREDUCE_SIZES if settings.wants(f"allreduce/{ranks}/{size}")]
        if not sizes:
            continue
        rows, pipe = context.Pipe(duplex=False)
        job = (ranks, sizes, 3 if settings.quick else 5, settings.dir / f"store-{ranks}", pipe)
        processes = [context.Process(target=_rank, args=(it, *job)) for it in range(ranks)]
        for process in processes:
            process.start()
        try:
            for _ in sizes:
                while not wait([rows], timeout=0.5):
                    if any(process.exitcode for process in processes):
                        raise RuntimeError(f"a rank of {ranks} has failed")
                yield rows.recv()
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(
    rank: int, ranks: int, sizes: list[int], rounds: int, store: Path, pipe: Connection
) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("memlane", f"file://{store}", timedelta(seconds=60), ranks, rank)
    groups: list[Any] = [dist.group.WORLD, dist.new_group(backend="gloo")]
    for size in sizes:
        # Whole multiples of one random tensor: every order of adding gives the same, known sum.
        drawn = torch.randint(-1000, 1000, (size // 4,), generator=torch.manual_seed(size)).float()
        own, total = drawn * (rank + 1), drawn * (ranks * (ranks + 1) // 2)
        sides = [partial(_turn, group, own, total, own.clone()) for group in groups]
        for side in sides:
            side(1)
        calls = max(1, min(30, (16 << 20) // size))
        ours, theirs = take_turns(rounds, *(partial(side, calls) for side in sides))
        if rank == 0:
            pipe.send(Row(f"allreduce/{ranks}/{size}", "us", ours, "Gloo", theirs))
    dist.destroy_process_group()


def _turn(
    group: dist.ProcessGroup, own: torch.Tensor, total: torch.Tensor, data: torch.Tensor, calls: int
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
        dist.all_reduce(tensor, group=group)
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
