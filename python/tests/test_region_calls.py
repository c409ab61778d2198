"""A region doesn't go to sleep under a process group's unfinished call."""

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, on_path

import memlane
from memlane.torch import Region


def unfinished(rank, device):
    region, bystander, side = Region(device), Region(device), dist.new_group()
    # Too large for a send to end before its receive has begun.
    data, whole = torch.zeros(8 << 20), torch.zeros(16 << 20, device=device)
    region.adopt(data)
    calls = [
        (lambda: dist.irecv(data, 1), lambda: dist.send(data, 0), 2),
        (lambda: dist.isend(data, 1), lambda: dist.recv(data, 0), 1),
        (lambda: dist.all_reduce(data, async_op=True), lambda: dist.all_reduce(data), 3),
        (
            lambda: dist.all_gather(list(whole.chunk(2)), data, async_op=True),
            lambda: dist.all_gather(list(whole.chunk(2)), data),
            rank + 1,
        ),
    ]
    for start, answer, expected in calls:
        data.fill_(rank + 1)
        if rank == 0:
            work = start()
            with pytest.raises(memlane.InvalidError, match="wait"):
                region.sleep()
            bystander.sleep()
            bystander.wake()
        dist.barrier(side)
        work.wait() if rank == 0 else answer()
        region.sleep()
        region.wake()
        assert data.eq(expected).all()


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.mark.parametrize("path", ["cpu", "host-backend", "cuda"])
def test_a_sleep_is_refused_until_the_calls_on_its_tensors_have_ended(ranks, path, request):
    if path == "cuda":
        request.getfixturevalue("gpu")
    ranks.run(on_path, path, unfinished)
