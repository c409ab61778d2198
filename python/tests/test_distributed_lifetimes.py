"""How a group starts and ends, and what happens when a rank doesn't play along."""

import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, interrupt_soon

import memlane
from memlane.torch import _distributed


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3) as ranks:
        yield ranks


def bound(rank, path, device):
    dist.init_process_group("memlane", f"file://{path}", world_size=3, rank=rank, device_id=device)
    try:
        pair = dist.new_group([0, 1])
        for group, size in [(dist.group.WORLD, 3), *([(pair, 2)] if rank < 2 else [])]:
            assert group.bound_device_id == device
            dist.barrier(group)
            dist.all_reduce(data := torch.ones(2, device=device), group=group)
            assert data.tolist() == [size, size]
    finally:
        dist.destroy_process_group()


def test_a_group_and_its_subgroups_are_bound_to_the_device_id(ranks, gpu, tmp_path):
    ranks.alone(bound, tmp_path / "store", gpu)


def gpu_for_other_hosts(rank, path):
    """Only the check that the card exists is left out, since no test machine has a fourth."""
    native, asked = _distributed.Group, []

    def spy(name, rank, size, store, gpu, *rest):
        asked.append(gpu)
        return native(name, rank, size, store, gpu, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_distributed, "Group", spy)
        patch.setattr(
            torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda")
        )
        patch.setattr(torch.accelerator, "device_count", lambda: 4)
        patch.setenv("LOCAL_RANK", "0")
        device = torch.device("cuda", rank + 1)
        dist.init_process_group(
            "memlane", f"file://{path}", world_size=3, rank=rank, device_id=device
        )
    dist.destroy_process_group()
    return asked


def test_the_device_id_chooses_the_gpu_that_talks_to_other_hosts(ranks, tmp_path):
    asked = ranks.alone(gpu_for_other_hosts, tmp_path / "store")
    assert asked == [["cuda:1"], ["cuda:2"], ["cuda:3"]]


def killed(rank, device):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))
    data, other = torch.ones(4, device=device), dist.new_group()
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    receives = [dist.irecv(data + 1, 1), dist.irecv(data + 1, tag=1)]
    with pytest.raises(RuntimeError, match="rank 1 died"):
        model(data[:2]).sum().backward()
    for call in (lambda: dist.all_reduce(data, group=other), *(work.wait for work in receives)):
        with pytest.raises(memlane.PeerError) as caught:
            call()
        assert (caught.value.kind, caught.value.rank) == ("Died", 1)


def test_a_killed_rank_raises_in_the_others(ranks, device):
    ranks.run(killed, device, dying=[1])


def late(rank):
    group = dist.new_group(timeout=timedelta(seconds=2))
    if rank != 2:
        with pytest.raises(memlane.DeadlineError) as caught:
            dist.all_reduce(torch.ones(1), group=group)
        assert (caught.value.missing, caught.value.waited) == ([2], 2)
    dist.barrier()


def test_a_timeout_names_the_late_rank(ranks):
    ranks.run(late)


def interrupted(rank):
    group, began = dist.new_group(), time.monotonic()
    dist.barrier()
    if rank == 0:
        waits = (
            lambda: dist.recv(torch.ones(1), 1, group),
            lambda: dist.recv(torch.ones(1), group=group, tag=1),
            lambda: dist.all_reduce(torch.ones(1), group=group),
        )
        for wait in waits:
            with pytest.raises(KeyboardInterrupt):
                interrupt_soon()
                wait()
        assert time.monotonic() - began < 10
    dist.barrier()
    if rank != 0:
        with pytest.raises(memlane.PeerError, match="rank 0 aborted"):
            dist.all_reduce(torch.ones(1), group=group)


def test_ctrl_c_ends_a_wait_and_the_peers_hear(ranks):
    ranks.run(interrupted)


def aborted(rank):
    group = dist.new_group()
    work = dist.barrier(group, async_op=True) if rank < 2 else None
    dist.barrier()
    if rank == 0:
        dist.distributed_c10d._abort_process_group(group)
    if work:
        with pytest.raises(memlane.PeerError, match="rank 0 aborted"):
            work.wait()
    dist.barrier()


def test_an_abort_fails_the_calls_under_way(ranks):
    ranks.run(aborted)


def again(rank, port):
    store = dist.TCPStore("127.0.0.1", port, is_master=False)
    descriptors = []
    for _ in range(4):
        dist.init_process_group("memlane", store=store, rank=rank, world_size=3)
        work = dist.all_reduce(data := torch.ones(1), async_op=True)
        dist.destroy_process_group()
        assert work.is_completed() and data == 3
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert descriptors[-1] <= descriptors[0] + 2, descriptors


def test_a_group_can_be_destroyed_and_made_again_on_one_store(ranks):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks.alone(again, server.port)


def two_jobs(rank, ports, directory):
    address = f"tcp://127.0.0.1:{ports[rank // 2]}"
    dist.init_process_group("memlane", address, rank=rank % 2, world_size=2)
    dist.all_reduce(data := torch.tensor(rank))
    # Both groups exist at once.
    store = dist.FileStore(str(directory / "store"))
    store.set(str(rank), "joined")
    store.wait(list("0123"), timedelta(seconds=10))
    dist.destroy_process_group()
    return data.item()


def test_jobs_on_one_host_keep_apart(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [it.getsockname()[1] for it in (a, b)]
    with Ranks(4) as ranks:
        assert ranks.alone(two_jobs, ports, tmp_path) == [1, 1, 5, 5]


def apart(rank, path):
    os.environ["MEMLANE_HOST_ID"] = str(rank)
    with pytest.raises(memlane.InvalidError, match="different hosts"):
        dist.init_process_group("memlane", f"file://{path}", rank=rank, world_size=2)


def test_several_hosts_with_no_gpu_are_refused(tmp_path):
    if torch.cuda.device_count():
        pytest.skip("needs a host with no GPU")
    with Ranks(2) as ranks:
        ranks.alone(apart, tmp_path / "store")


class Meddling(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        with pytest.raises(memlane.InvalidError, match="forked child"):
            dist.all_reduce(torch.ones(1), async_op=index == 1)
        if index == 2:
            dist.destroy_process_group()
        return index


def loading(rank, device):
    dist.all_reduce(torch.ones(1, device=device), async_op=True).wait()
    for _ in range(2):
        loader = torch.utils.data.DataLoader(
            Meddling(), num_workers=1, multiprocessing_context="fork", timeout=20
        )
        for index, batch in enumerate(loader):
            dist.all_reduce(data := batch.to(device))
            assert data == 3 * index


def test_forked_data_loader_workers_do_no_harm(ranks, device):
    ranks.run(loading, device)


SCRIPT = """
import torch, torch.distributed as dist, memlane.torch
dist.init_process_group("memlane")
data = torch.ones(1, device="cuda:0" if torch.cuda.is_available() else "cpu")
dist.all_reduce(data)
print(f"sum {data.item()}.", flush=True)
dist.irecv(data.clone(), tag=5)
if dist.get_rank() == 0:
    dist.all_reduce(data, async_op=True).get_future()
"""


@pytest.mark.slow
def test_torchrun_runs_a_job_that_exits_with_calls_unfinished(tmp_path):
    (script := tmp_path / "job.py").write_text(SCRIPT)
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        "--nproc-per-node=2",
        script,
    ]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout.count("sum 2.0.")) == (0, 2), ended.stderr
