"""Ranks on one GPU that pass for a host each, so that their data goes through NCCL."""

import copy
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, pass_for_a_host
from torch import nn

import memlane
import memlane.torch

pytestmark = pytest.mark.usefixtures("gpu")

ONE_QUEUE, IN_ORDER = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}
# More than NCCL buffers, so a send ends only beside its receive.
COUNT = 1 << 22


def on_hosts(size, function, *arguments, settings=(), **options):
    with Ranks(size) as ranks:
        ranks.alone(pass_for_a_host, settings)
        return ranks.run(function, *arguments, timeout=45, **options)


def train(rank, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64)).to(device)
    alone, batches = copy.deepcopy(model), torch.randn(3, 2, 8, 64, device=device)
    shared = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05)
    for batch in batches:
        shared(batch[rank]).square().mean().backward()
        alone(batch).square().mean().backward()
        for it in (model, alone):
            torch.optim.SGD(it.parameters(), 0.1).step()
            it.zero_grad()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    names = [(it / "comm").read_text() for it in Path("/proc/self/task").iterdir()]
    assert "memlane-sentry\n" in names, "the group isn't on the network"


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_ddp_trains_as_one_process_does(device):
    on_hosts(2, train, device)


def exchange(rank):
    """Every receive is waiting in NCCL before its rank sends, or makes a collective call."""
    size = dist.get_world_size()
    peers = [it for it in range(size) if it != rank]
    own, total = torch.full((COUNT,), rank + 1.0, device="cuda"), torch.ones(COUNT, device="cuda")
    inboxes = [torch.zeros_like(own) for _ in peers]
    for turn in range(3):
        works = [dist.irecv(inbox, peer) for inbox, peer in zip(inboxes, peers, strict=True)]
        time.sleep(0.1)
        if turn == 1:
            dist.all_reduce(total)
        elif turn == 2:
            # The ranks launch this and their sends in different orders.
            time.sleep(rank % 2 / 10)
            works.append(dist.all_reduce(total, async_op=True))
            time.sleep((rank + 1) % 2 / 10)
        works += [dist.isend(own, peer) for peer in peers[:: -1 if rank % 2 else 1]]
        for work in works:
            work.wait()
        assert all((it == peer + 1).all() for it, peer in zip(inboxes, peers, strict=True))
        for inbox in inboxes:
            inbox.zero_()
        dist.barrier()
    assert (total == size * size).all()


@pytest.mark.parametrize("size", [2, 6])
@pytest.mark.parametrize("settings", [{}, ONE_QUEUE, IN_ORDER, ONE_QUEUE | IN_ORDER], ids=repr)
def test_all_ranks_may_receive_from_all_before_any_sends(size, settings):
    on_hosts(size, exchange, settings=settings)


def connect_late(rank):
    """Rank 0 waits in NCCL for rank 1, which sends only after rank 0 has met rank 2."""
    data = [torch.full((COUNT,), float(rank), device="cuda") for _ in range(2)]
    (data[0] == 0).all().item()
    if rank < 2:
        (dist.send if rank else dist.recv)(data[0], 1 - rank)
    if rank == 0:
        waiting = dist.irecv(data[0], 1)
        time.sleep(0.2)
        dist.send(data[1], 2)
        waiting.wait()
    else:
        dist.recv(data[1], (rank + 1) % 3)
        dist.send(data[1], rank - 1)
    assert (data[rank > 0] == 0).all()
    dist.barrier()


@pytest.mark.parametrize("settings", [{}, ONE_QUEUE | IN_ORDER], ids=repr)
def test_a_new_peer_is_connected_while_a_receive_waits(settings):
    on_hosts(3, connect_late, settings=settings)


def leave(rank):
    dist.barrier()
    if rank == 0:
        with pytest.raises(memlane.PeerError):
            dist.all_reduce(torch.ones(4, device="cuda"), async_op=True).wait()
    else:
        dist.group.WORLD.abort()


def test_an_abort_on_another_host_is_a_typed_error():
    on_hosts(2, leave)
