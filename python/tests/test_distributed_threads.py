"""Whose threads do a collective's work."""

import ctypes
import gc
import multiprocessing
import os
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks

import memlane
import memlane.torch

COUNT = 1 << 20


def names_of_threads():
    return [(it / "comm").read_text().strip() for it in Path("/proc/self/task").iterdir()]


def summed(rank, **options):
    """It checks the sum against PyTorch's own, and says how many calls have used threads."""
    drawn = [torch.randn(COUNT, generator=torch.manual_seed(it)).bfloat16() for it in range(2)]
    found = drawn[rank].clone()
    if work := dist.all_reduce(found, **options):
        work.wait()
    assert torch.equal(found, drawn[0] + drawn[1])
    return options.get("group", dist.group.WORLD)._native.threads()[1]


def borrow(rank, path):
    os.environ["MEMLANE_THREADS"] = "3"
    torch.set_num_threads(3)
    dist.init_process_group("memlane", f"file://{path}", rank=rank, world_size=2)
    torch.ones(COUNT).sum()
    before = len(names_of_threads())
    assert summed(rank) == 1 and len(names_of_threads()) == before
    # More than its share would stall a region, and one is none to lend.
    for calls, threads in ((2, 4), (3, 1)):
        torch.set_num_threads(threads)
        assert summed(rank) == calls and names_of_threads().count("memlane-helper") == 2
    torch.set_num_threads(3)
    assert summed(rank, async_op=True) == 4 and names_of_threads().count("memlane-work") == 1
    del os.environ["MEMLANE_THREADS"]
    assert dist.new_group([0, 1])._native.threads()[0] == 3
    dist.destroy_process_group()


def test_a_blocking_call_borrows_pytorchs_threads_if_they_fit_the_share(tmp_path):
    with Ranks(2, multiprocessing.get_context("spawn")) as ranks:
        ranks.alone(borrow, tmp_path / "store")


def bound(rank, path):
    dist.init_process_group("memlane", f"file://{path}", rank=rank, world_size=2)
    assert len(os.sched_getaffinity(0)) == 1
    share = dist.group.WORLD._native.threads()[0]
    dist.destroy_process_group()
    os.environ["MEMLANE_THREADS"] = "2"
    dist.init_process_group("memlane", f"file://{path}-2", rank=rank, world_size=2)
    summed(rank, async_op=True)
    time.sleep(0.2)
    tasks = Path("/proc/self/task").iterdir()
    (helper,) = (int(it.name) for it in tasks if "helper" in (it / "comm").read_text())
    cores = os.sched_getaffinity(helper)
    dist.destroy_process_group()
    return share, cores


@pytest.mark.slow
def test_openmps_binding_leaves_a_rank_its_share_and_the_helpers_all_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = os.sched_getaffinity(0)
    with Ranks(2, multiprocessing.get_context("spawn")) as ranks:
        for share, found in ranks.alone(bound, tmp_path / "store"):
            assert share <= max(1, len(cores) // 2) and found == cores


def in_a_fork(rank, path):
    """PyTorch's own threads are gone in the child, and a parallel region would hang there."""
    torch.set_num_threads(2)
    data = torch.ones(COUNT)
    if (child := os.fork()) == 0:
        try:
            os.environ["MEMLANE_THREADS"] = "2"
            dist.init_process_group("memlane", f"file://{path}", rank=rank, world_size=2)
            dist.all_reduce(data)
            os._exit(data[-1] != 2 or "memlane-helper" not in names_of_threads())
        finally:
            os._exit(2)
    for _ in range(600):
        if (ended := os.waitpid(child, os.WNOHANG))[0]:
            return ended[1]
        time.sleep(0.05)
    os.kill(child, 9)
    return "it hangs"


def test_a_forked_rank_uses_helpers(tmp_path):
    with Ranks(2) as ranks:
        assert ranks.alone(in_a_fork, tmp_path / "store") == [0, 0]


def beside_a_held_gil(rank):
    data, whole = torch.full((4,), rank + 1.0), torch.zeros(8)
    # Unlike a tensor's methods, reading this never lets go of the GIL.
    last, usual = ctypes.c_float.from_address(whole[-1].data_ptr()), sys.getswitchinterval()
    if rank == 1:
        time.sleep(0.3)
    sys.setswitchinterval(1000)
    try:
        dist.all_reduce(data, async_op=True)
        dist.broadcast(data, 0, async_op=True)
        work, deadline = dist.all_gather_into_tensor(whole, data, async_op=True), time.time() + 20
        while last.value != 3 and time.time() < deadline:
            pass
        found = last.value
    finally:
        sys.setswitchinterval(usual)
    work.wait()
    return found, threading.active_count()


def test_calls_that_do_not_block_need_neither_a_python_thread_nor_the_gil():
    with Ranks(2) as ranks:
        assert ranks.run(beside_a_held_gil) == [(3, 1)] * 2


def fail_in_the_queue(rank, form):
    def call():
        data = torch.ones(4, 4)
        with pytest.raises(memlane.Error):
            if form == "from anyone":
                dist.irecv(data).wait()
            else:
                dist.all_reduce(data.T[::2] if form == "staged" else data, async_op=True).wait()
        return weakref.ref(data)

    dist.barrier()
    if rank == 1:
        return dist.group.WORLD.abort()
    data = call()
    time.sleep(0.2)
    gc.collect()
    assert data() is None


@pytest.mark.parametrize("form", ["plain", "staged", "from anyone"])
def test_a_failed_call_keeps_no_tensor(form):
    with Ranks(2) as ranks:
        ranks.run(fail_in_the_queue, form)


def never_wait(rank):
    data = torch.ones(4)
    time.sleep(rank / 10)
    dist.all_reduce(data, async_op=True)
    data, deadline = weakref.ref(data), time.time() + 20
    while data() is not None and time.time() < deadline:
        time.sleep(0.01)
    return data() is None


def test_a_call_that_nobody_waits_for_releases_its_tensor():
    with Ranks(2) as ranks:
        assert ranks.run(never_wait) == [True, True]
