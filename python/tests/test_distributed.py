"""Results. Every rank can work out every other's input, so each checks against a reference."""

import functools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, on_path
from torch.distributed import ReduceOp

import memlane
from memlane.torch import read

SIZE = 3


@pytest.fixture(scope="module")
def ranks():
    with Ranks(SIZE) as ranks:
        yield ranks


@pytest.fixture(params=["cpu", "host-backend", "cuda"])
def path(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, whose reductions are exact in any type."""
    drawn = torch.randint(0, 5, (2, *shape), generator=torch.Generator().manual_seed(seed))
    return (drawn[0] + 1j * drawn[1] if dtype.is_complex else drawn[0]).to(dtype)


def same(found, expected):
    if isinstance(found, list):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            same(*pair)
    else:
        assert found.dtype == expected.dtype and torch.equal(found.cpu(), expected), (
            found,
            expected,
        )


def every_collective(rank, device, is_async, is_strided, rows):
    def put(tensor):
        if not is_strided:
            return tensor.to(device, copy=True)
        wide = torch.zeros(*tensor.shape, 2, dtype=tensor.dtype, device=device)
        return wide[..., 1].copy_(tensor)

    def room(count):
        return put(torch.full((count, 3), -1.0))

    def call(collective, *arguments, **more):
        work = collective(*arguments, **more, async_op=is_async)
        assert work.wait() and work.is_completed() if is_async else work is None

    everyone = range(SIZE)
    parts = [values(it, rows, 3) for it in everyone]
    wholes = [values(10 + it, SIZE * rows, 3) for it in everyone]
    own = slice(rank * rows, (rank + 1) * rows)

    call(dist.all_reduce, data := put(parts[rank]))
    same(data, sum(parts))
    call(dist.broadcast, data := put(parts[rank]), 1)
    same(data, parts[1])
    call(dist.reduce, data := put(parts[rank]), 2)
    same(data, sum(parts) if rank == 2 else parts[rank])
    call(dist.all_gather, outputs := [room(rows) for _ in everyone], put(parts[rank]))
    same(outputs, parts)
    call(dist.all_gather_into_tensor, data := room(SIZE * rows), put(parts[rank]))
    same(data, torch.cat(parts))
    data = room(SIZE * rows)
    call(dist.all_gather_into_tensor, data, data[own].copy_(parts[rank]))
    same(data, torch.cat(parts))
    outputs = [room(rows) for _ in everyone]
    call(dist.gather, put(parts[rank]), outputs if rank == 1 else None, 1)
    same(outputs, parts if rank == 1 else [room(rows).cpu()] * SIZE)
    call(dist.scatter, data := room(rows), list(map(put, parts)) if rank == 2 else None, 2)
    same(data, parts[rank])
    call(dist.reduce_scatter_tensor, data := room(rows), put(wholes[rank]))
    same(data, sum(wholes)[own])
    data = put(wholes[rank])
    call(dist.reduce_scatter_tensor, data[own], data)
    same(data[own], sum(wholes)[own])
    call(dist.all_to_all_single, data := room(SIZE * rows), put(wholes[rank]))
    same(data, torch.cat([whole[own] for whole in wholes]))
    call(dist.barrier)

    # Uneven: rank 0 has nothing for itself.
    sent = [[values(20 + SIZE * a + b, rows * (a + 2 * b), 3) for b in everyone] for a in everyone]
    mine = [row[rank] for row in sent]
    call(dist.all_to_all, outputs := [room(len(it)) for it in mine], list(map(put, sent[rank])))
    same(outputs, mine)
    splits = [len(it) for it in mine], [len(it) for it in sent[rank]]
    call(dist.all_to_all_single, data := room(sum(splits[0])), put(torch.cat(sent[rank])), *splits)
    same(data, torch.cat(mine))
    call(dist.all_gather, outputs := [room(len(it)) for it in sent[0]], put(sent[0][rank]))
    same(outputs, sent[0])
    call(dist.reduce_scatter, data := room(len(sent[0][rank])), [put(it * rank) for it in sent[0]])
    same(data, sent[0][rank] * sum(everyone))

    pair, gathered = (
        [put(parts[rank]), put(wholes[rank])],
        [room(SIZE * rows), room(SIZE**2 * rows)],
    )
    scattered = room(rows)
    for calls in (
        lambda: [dist.all_gather_into_tensor(*it) for it in zip(gathered, pair, strict=True)],
        lambda: dist.reduce_scatter_tensor(scattered, pair[1]),
        lambda: [dist.all_reduce(it) for it in pair],
    ):
        with dist._coalescing_manager(device=device, async_ops=is_async) as manager:
            calls()
        manager.wait()
    same(gathered, [torch.cat(parts), torch.cat(wholes)])
    same(scattered, sum(wholes)[own])
    same(pair, [sum(parts), sum(wholes)])

    data = room(rows)
    ring = [
        dist.P2POp(dist.isend, put(parts[rank]), (rank + 1) % SIZE),
        dist.P2POp(dist.irecv, data, (rank - 1) % SIZE),
    ]
    assert all(work.wait() for work in dist.batch_isend_irecv(ring))
    same(data, parts[rank - 1])


@pytest.mark.parametrize(
    ("is_async", "is_strided", "rows"),
    [
        (False, False, 2),
        (True, True, 5),
        (False, True, 50_001),
        (True, False, 50_001),
        (False, False, 0),
    ],
)
def test_every_collective_matches_its_reference(ranks, path, is_async, is_strided, rows):
    ranks.run(on_path, path, every_collective, is_async, is_strided, rows)


def every_reduction(rank, device):
    folds = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*floats, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]:
        parts = [values(it, 99, dtype=dtype) for it in range(SIZE)]
        for op, fold in list(folds.items())[: 4 if dtype in floats else None]:
            dist.all_reduce(data := parts[rank].to(device, copy=True), op)
            same(data, functools.reduce(fold, parts))
    for dtype in [*floats, torch.int32, torch.complex64]:
        parts = [values(it, 99, dtype=dtype) for it in range(SIZE)]
        dist.all_reduce(data := (parts[rank] * SIZE).to(device), ReduceOp.AVG)
        same(data, sum(parts))
    dist.broadcast(data := parts[rank].to(device, copy=True), 0)
    same(data, parts[0])
    dist.group.WORLD.allreduce([data := parts[rank].to(device, copy=True).conj()]).wait()
    same(data.resolve_conj(), sum(parts).conj().resolve_conj())
    dist.all_reduce(data := torch.ones(4, device=device), dist._make_nccl_premul_sum(rank + 0.5))
    same(data, torch.full((4,), 4.5))
    dist.all_reduce(data := torch.eye(SIZE)[: rank + 1].sum(0).to(device).to_sparse())
    same(data.to_dense(), torch.tensor([3.0, 2, 1]))


def test_every_reduction_of_every_type_matches_its_reference(ranks, path):
    ranks.run(on_path, path, every_reduction)


def objects(rank):
    dist.all_gather_object(found := [None] * SIZE, {"rank": "x" * rank})
    assert found == [{"rank": "x" * it} for it in range(SIZE)]
    dist.broadcast_object_list(found := [rank, str(rank)], 1)
    assert found == [1, "1"]
    dist.scatter_object_list(found := [None], ["a", "bb", "ccc"], 0)
    assert len(found[0]) == rank + 1
    dist.gather_object(rank, found := [None] * SIZE if rank == 0 else None, 0)
    assert found == ([0, 1, 2] if rank == 0 else None)
    if rank == 0:
        dist.send_object_list(["hello"], 2)
    if rank == 2:
        assert dist.recv_object_list(found := [None], 0) == 0 and found == ["hello"]


def test_objects_travel(ranks):
    ranks.run(objects)


def tags(rank, device):
    def one(value=-1):
        return torch.full((200_000,), float(value), device=device)

    if rank == 0:
        # A send doesn't wait for a collective that is under way.
        barrier = dist.barrier(async_op=True)
        for work in [dist.isend(one(tag), 1, tag=tag) for tag in (1, 2)]:
            work.wait()
        barrier.wait()
        first, second, third = one(), one(), one()
        anyone, specific = dist.irecv(first, tag=7), dist.irecv(second, 2, tag=7)
        dist.barrier()
        assert specific.get_future().wait()[0][0] == 21 and anyone.wait()
        assert (anyone._source_rank(), first[0]) == (2, 20)
        dist.barrier()
        assert (dist.recv(third, tag=7), third[0]) == (1, 10)
        return
    if rank == 1:
        for tag in (2, 1):
            dist.recv(data := one(), 0, tag=tag)
            same(data, one(tag).cpu())
    dist.barrier()
    dist.barrier()
    if rank == 2:
        dist.send(one(20), 0, tag=7)
        dist.send(one(21), 0, tag=7)
    dist.barrier()
    if rank == 1:
        dist.send(one(10), 0, tag=7)


def test_tags_are_independent_and_receives_match_in_order(ranks, path):
    ranks.run(on_path, path, tags)


def handles(rank, device):
    data, signal = torch.ones(5, device=device), torch.zeros(1)
    if rank == 0:
        work = dist.all_reduce(data, async_op=True)
        future = work.get_future().then(lambda done: done.value()[0] * 2)
        with pytest.raises(memlane.DeadlineError):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed() and not future.done()
        for peer in (1, 2):
            dist.send(signal, peer)
    else:
        dist.recv(signal, 0)
        future = (
            dist.all_reduce(data, async_op=True).get_future().then(lambda it: it.value()[0] * 2)
        )
    # A blocking call keeps its place behind it.
    dist.all_reduce(later := torch.ones(2, device=device))
    same([future.wait(), later], [torch.full((5,), 6.0), torch.full((2,), 3.0)])


def test_a_handle_times_out_goes_on_and_resolves_its_future(ranks, device):
    ranks.run(handles, device)


def subgroups(rank, device):
    groups = [([0, 2], dist.new_group([0, 2])), ([1, 2], dist.new_group([1, 2]))]
    for members, group in [*groups, ([1], dist.new_group([1]))]:
        if rank in members:
            # One group takes tensors of both kinds.
            for place in (device, "cpu", device):
                dist.all_reduce(data := torch.tensor(2.0**rank, device=place), group=group)
                assert data == sum(2**it for it in members)
            dist.destroy_process_group(group)
            with pytest.raises(memlane.InvalidError, match="destroyed"):
                group.allreduce([data]).wait()
    dist.barrier()


def test_subgroups_overlap_and_end_alone(ranks, device):
    ranks.run(subgroups, device)


def streams(rank, device):
    stream, (data, received) = torch.cuda.Stream(device), torch.zeros(2, 1 << 20, device=device)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for is_async in (False, True):
            torch.cuda._sleep(100_000_000)
            work = dist.all_reduce(data.fill_(1 + is_async), async_op=is_async)
            if work:
                work.wait()
            assert (data == SIZE * (1 + is_async)).all()
        torch.cuda._sleep(100_000_000)
        # The temporary's memory would be reused at once if the send didn't keep it.
        sending = dist.isend(data.fill_(rank) + 1, (rank + 1) % SIZE)
        torch.full_like(data, -1)
        dist.recv(received, (rank - 1) % SIZE)
        assert sending.wait() and (received == (rank - 1) % SIZE + 1).all()


def test_calls_follow_the_callers_stream(ranks, gpu):
    ranks.run(streams, gpu)


def refusals(rank):
    one, world = torch.ones(3), dist.group.WORLD
    for words, call in {
        "BAND doesn't apply to torch.float32": lambda: dist.all_reduce(one, ReduceOp.BAND),
        "AVG doesn't apply to torch.bool": lambda: dist.all_reduce(one.bool(), ReduceOp.AVG),
        "on meta": lambda: dist.all_reduce(one.to("meta")),
        "expanded": lambda: dist.all_reduce(one[:1].expand(3), async_op=True),
        "dense": lambda: dist.broadcast(one.to_sparse(), 0),
        "8 elements, and must have 9": lambda: dist.all_gather_into_tensor(torch.ones(8), one),
        "2 tensors for 3 ranks": lambda: dist.all_gather([one, one], one),
        "float32 and torch.int32": lambda: dist.reduce_scatter_tensor(one[:1].int(), one),
        "doesn't split 3 rows": lambda: dist.all_to_all_single(one + 1, one, [1, 1, 2], [1, 1, 1]),
        "has no rank 5": lambda: world.send([one], 5, 0),
        "one tensor": lambda: world.allreduce([one, one]),
    }.items():
        with pytest.raises(memlane.InvalidError, match=words):
            call()
    dist.all_reduce(one)
    assert one.tolist() == [3, 3, 3]
    dist.send(one, (rank + 1) % SIZE)
    with pytest.raises(memlane.MismatchError):
        dist.recv(torch.ones(4), (rank - 1) % SIZE)
    dist.recv(one, (rank - 1) % SIZE)
    with pytest.raises(memlane.MismatchError, match="rank 0"):
        dist.all_reduce(torch.ones(1 + (rank > 0)))


def test_bad_input_is_refused_and_harms_nothing(ranks):
    ranks.run(refusals)


def losses(rank, device, group, hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    torch.manual_seed(rank)
    layers = torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers).to(device), process_group=group
    )
    if hook == "fp16":
        model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    if hook == "power":
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), []
    inputs = torch.randn(8, 16).to(device)
    for _ in range(6):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :4]).square().mean()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


# A hook's last callback holds its group. If one of Gloo's threads drops it last, that thread joins
# itself, which aborts the process.
GLOO_GROUPS = []


def beside_gloo(rank, device, hook):
    ours, gloo = dist.new_group([0, 1]), dist.new_group([0, 1], backend="gloo")
    GLOO_GROUPS.append(gloo)
    if rank < 2:
        found, expected = (losses(rank, device, group, hook) for group in (ours, gloo))
        # A sum of two has the same bits in either order.
        assert found == expected and found[-1] < found[0], (found, expected)


@pytest.mark.parametrize("hook", [None, "fp16", "power"])
def test_ddp_has_the_losses_that_it_has_on_gloo(ranks, device, hook):
    if hook == "power" and device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("PyTorch's hook fails for CPU tensors wherever there is a GPU")
    ranks.run(beside_gloo, device, hook)


def sharded(rank, device):
    import torch.distributed._functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if device.type == "cuda":
        # Or the mesh would give each rank a GPU of its own.
        torch.cuda.set_device(device)
        torch.cuda.init()
    mesh, own = init_device_mesh(device.type, (SIZE,)), torch.full((3,), float(rank), device=device)
    assert functional.all_reduce(own, "sum", mesh).tolist() == [3, 3, 3]
    assert functional.all_gather_tensor(own[:1], 0, mesh).tolist() == [0, 1, 2]
    assert functional.reduce_scatter_tensor(own, "max", 0, mesh).tolist() == [2]
    assert functional.all_to_all_single(own, None, None, mesh).tolist() == [0, 1, 2]

    torch.manual_seed(0)
    model, whole = torch.nn.Linear(4, 7).to(device), torch.nn.Linear(4, 7).to(device)
    whole.load_state_dict(model.state_dict())
    inputs = torch.randn(SIZE, 5, 4).to(device)
    fully_shard(model, mesh=mesh)(inputs[rank]).square().mean().backward()
    whole(inputs).square().mean().backward()
    torch.testing.assert_close(model.weight.grad.full_tensor(), whole.weight.grad)


def test_functional_collectives_and_fsdp_work_on_a_mesh(ranks, device):
    ranks.run(sharded, device)


def from_a_lease(rank, device):
    store = memlane.Store(device, device_budget="4MiB", host_budget="8MiB", lease_timeout=0.1)
    ones, sevens = (store.put(torch.full((1 << 20,), value)) for value in (1.0, 7.0))
    found, late = torch.zeros(1 << 20, device=device), dist.new_group()
    for start in (
        lambda tensor: dist.isend(tensor, 1) if rank == 0 else dist.irecv(found, 0),
        lambda tensor: dist.broadcast(tensor if rank == 0 else found, 0, async_op=True),
    ):
        if rank == 0:
            with read(ones) as tensor:
                work = start(tensor)
            with pytest.raises(memlane.NoRoomError):
                sevens.read()
        dist.barrier(late)
        if rank != 0:
            work = start(None) if rank == 1 or found[0] == -1 else None
        assert work is None or (work.wait() and (rank == 0 or (found == 1).all()))
        found.fill_(-1)
        del work


def test_a_call_keeps_the_lease_of_its_tensor(ranks, device):
    ranks.run(from_a_lease, device)


def coalescing(rank):
    cpu, found = torch.device("cpu"), torch.zeros(3)
    with dist._coalescing_manager(device=cpu, async_ops=True) as manager:
        time.sleep(0.1 * (rank == 0))
        dist.irecv(found, (rank - 1) % SIZE)
        dist.isend(torch.ones(3), (rank + 1) % SIZE)
    manager.wait()
    assert found.tolist() == [1, 1, 1]

    with dist._coalescing_manager(device=cpu, async_ops=True) as manager:
        dist.all_reduce(torch.ones(1 + rank))
    with pytest.raises(memlane.MismatchError):
        manager.wait()


def test_coalesced_calls_are_waited_for_and_their_errors_raised(ranks):
    ranks.run(coalescing)


def calling_back(rank):
    a, b, c = (torch.full((1,), value) for value in (1.0, 10.0, 100.0))
    # Rank 0 adds its callback before the first call has ended, and the others after.
    time.sleep(0.1 * (rank != 0))
    first, second = (dist.all_reduce(it, async_op=True) for it in (a, b))
    if rank != 0:
        first.wait()
    first.get_future().then(lambda _: dist.all_reduce(c)).wait()
    second.wait()
    assert (a, b, c) == (3, 30, 300)


def test_a_callbacks_collective_has_one_place_in_every_ranks_order(ranks):
    ranks.run(calling_back)
