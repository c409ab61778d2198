import contextlib
import os
import resource
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, interrupt_soon, on_path

import memlane
from memlane.torch import recv, send


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(params=["cpu", "host-backend", "cuda"])
def path(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


def kinds(rank, device):
    torch.manual_seed(0)
    samples = [
        torch.tensor(True),
        torch.empty(2, 0, 3),
        torch.randn(3, 4, dtype=torch.complex64).conj(),
        torch.randn(4, 5).bfloat16().t(),
        torch.arange(300_000),
    ]
    for source, target in ((device, device), (device, "cpu"), ("cpu", device)):
        for sample in samples:
            if rank == 0:
                assert not send(sample.to(source), "sample", 1).requires_grad
                continue
            found = recv("sample", 0, device=target)
            assert (found.dtype, found.device) == (sample.dtype, torch.device(target))
            assert torch.equal(found.cpu(), sample)
    for key in "ab":
        send(torch.tensor(ord(key)), key, 1 - rank)
    assert [chr(recv(key, 1 - rank)) for key in "ba"] == ["b", "a"]


def test_a_message_carries_its_type_and_shape(ranks, path):
    ranks.run(on_path, path, kinds)


def pipeline(rank, device, orders, dir):
    """Each activation is larger than a channel's buffer."""
    torch.manual_seed(0)
    stages = [torch.nn.Linear(8, 600).to(device), torch.nn.Linear(600, 2).to(device)]
    batches, weights = torch.randn(3, 256, 8).to(device), stages[rank].weight
    for batch in batches:
        (stages[1](stages[0](batch).relu()).square().mean() / 2).backward()
    expected, weights.grad = weights.grad, None
    peer = None if dir else 1 - rank

    def loss():
        return stages[1](recv("hidden", peer, device=device, dir=dir).relu_()).square().mean()

    if rank == 0:
        ends = [send(stages[0](batch), "hidden", peer, dir=dir) for batch in batches]
    elif orders[1]:
        ends = [loss() for _ in batches]
    for place in orders[rank] or [None] * 3:
        end = loss() if place is None else ends[place]
        # The first stage's weight scales what the second has sent.
        (end / 4 if rank == 0 else end * 2).backward()
    torch.testing.assert_close(weights.grad / (4 if rank else 1), expected)


@pytest.mark.parametrize("orders", [([0, 1, 2], None), ([2, 0, 1], [1, 2, 0])])
def test_a_pipeline_has_the_gradients_of_one_process(ranks, path, orders):
    ranks.run(on_path, path, pipeline, orders, None)


def test_lone_processes_train_a_pipeline(ranks, device, tmp_path):
    ranks.alone(pipeline, device, ([2, 1, 0], None), tmp_path)


def disagreeing(rank):
    if rank == 0:
        leaves = [torch.ones(2, requires_grad=True) for _ in range(6)]
        with torch.no_grad():
            assert not send(leaves[0], "x", 1).requires_grad
        send(leaves[1], "x", 1)
        tokens = [send(leaf, "x", 1) for leaf in leaves[2:]]
        sum(tokens).backward(retain_graph=True)
        assert [leaf.grad for leaf in leaves[:5]] == [None] * 5
        assert leaves[5].grad.tolist() == [5, 5]
        with pytest.raises(memlane.InvalidError, match="only once"):
            tokens[-1].backward()
    else:
        assert not recv("x", 0).requires_grad
        recv("x", 0).sum().backward()
        with torch.no_grad():
            assert not recv("x", 0).requires_grad
        assert not recv("x", 0, out=torch.ones(2)).requires_grad
        assert recv("x", 0).requires_grad
        loss = (recv("x", 0) * 5).sum()
        loss.backward(retain_graph=True)
        with pytest.raises(memlane.InvalidError, match="only once"):
            loss.backward()
    dist.barrier()


def test_no_gradient_is_awaited_in_vain_or_given_to_another_tensor(ranks):
    ranks.run(disagreeing, timeout=10)


def weights_in_place(rank, device, dir):
    torch.manual_seed(rank)
    model = torch.nn.Conv2d(3, 4, 2).to(device)
    if rank == 0:
        for weight in model.parameters():
            send(weight, "weights", dir=dir)
        return [weight.tolist() for weight in model.parameters()]
    model.to(memory_format=torch.channels_last)
    stale = model.bias.square().sum()
    for wrong in (torch.ones(48), model.weight.double()):
        with pytest.raises(memlane.MismatchError, match=r"\[4, 3, 2, 2\]"):
            recv("weights", out=wrong, dir=dir)
    for weight in model.parameters():
        place = weight.data_ptr(), weight.stride()
        assert recv("weights", out=weight, dir=dir) is weight
        assert (weight.data_ptr(), weight.stride()) == place and weight.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        stale.backward()
    return [weight.tolist() for weight in model.parameters()]


def test_weights_arrive_in_place_and_a_mismatch_keeps_the_message(ranks, path, tmp_path):
    sent, received = ranks.alone(on_path, path, weights_in_place, tmp_path)
    assert sent == received


def waiting(rank):
    leaf = torch.ones(1, requires_grad=True)
    if rank == 0:
        with pytest.raises(memlane.DeadlineError):
            recv("x", 1, timeout=0.05)
        began = time.monotonic()
        for wait in (lambda: recv("x", 1), send(leaf, "y", 1).backward):
            with pytest.raises(KeyboardInterrupt):
                interrupt_soon()
                wait()
        assert time.monotonic() - began < 10
    dist.barrier()
    if rank == 0:
        assert recv("x", 1) == 7
    else:
        send(torch.tensor(7), "x", 0)


def test_a_timeout_or_ctrl_c_leaves_the_channel_as_it_was(ranks):
    ranks.run(waiting)


def astray(rank):
    leaf = torch.ones(1, requires_grad=True)
    if rank == 0:
        # Fills the channel but for one message, which the next ticket takes.
        count = 0
        with pytest.raises(memlane.DeadlineError):
            while True:
                send(torch.ones(1), "probe", 1, timeout=0.01)
                count += 1
        for _ in range(count - 1):
            send(torch.ones(1), "x", 1)
        with pytest.raises(memlane.DeadlineError):
            send(leaf, "x", 1, timeout=0.01)
        send(torch.tensor(count), "count", 1)
        send(torch.ones(1), "x", 1)
    else:
        assert not any([recv("x", 0).requires_grad for _ in range(recv("count", 0))])


def test_the_ticket_of_a_failed_send_passes_to_no_other_tensor(ranks):
    ranks.run(astray)


def dying(rank, dir):
    if rank == 1:
        kept = recv("x", dir=dir)
        assert kept.requires_grad
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(memlane.PeerError, match="died"):
        send(torch.ones(1, requires_grad=True), "x", dir=dir).backward()


def test_a_killed_stage_raises_in_backward(tmp_path):
    with Ranks(2) as ranks:
        ranks.alone(dying, tmp_path, dying=[1])


def last_gradient(rank, dir):
    if rank == 1:
        return recv("x", dir=dir).sum().backward()
    leaf = torch.ones(1 << 20, requires_grad=True)
    token = send(leaf, "x", dir=dir)
    time.sleep(0.5)
    token.backward()
    assert (leaf.grad == 1).all()


def test_a_stage_that_exits_delivers_its_gradients_first(tmp_path):
    with Ranks(2) as ranks:
        ranks.start(last_gradient, tmp_path)
        ranks.pipes[1].send(None)
        ranks.results()


def test_bad_input_is_refused(tmp_path):
    one = torch.ones(1)
    for words, call in {
        "expected a tensor": lambda: send([1], "x", dir=tmp_path),
        "a key is a string": lambda: send(one, 3, dir=tmp_path),
        "1024 bytes": lambda: send(one, "x" * 2000, dir=tmp_path),
        'the "memlane" backend': lambda: send(one, "x", 1),
        "not both": lambda: recv("x", out=one, device="cpu", dir=tmp_path),
        "-1 seconds": lambda: recv("x", timeout=-1, dir=tmp_path),
    }.items():
        with pytest.raises(memlane.InvalidError, match=words):
            call()


def held():
    """This process's threads, descriptors, mappings and MiB of shared memory."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    mappings = len(Path("/proc/self/maps").read_text().splitlines())
    shared = int(status["RssShmem"].split()[0]) >> 10
    return int(status["Threads"]), len(os.listdir("/proc/self/fd")), mappings, shared


def ever_new_keys(rank):
    """Most tokens are dropped, so that their answers are read by no `backward`."""
    leaf, kept = torch.zeros((), requires_grad=True), []
    if rank == 0:
        send(torch.tensor(1), "unread", 1)
        late = [send(leaf * 1, key, 1) for key in ("late", "mismatched")]
    else:
        late = [recv("late", 0)]
        with pytest.raises(memlane.MismatchError):
            recv("mismatched", 0, out=torch.ones(2))
    for number in range(17_000):
        key = f"request {number}"
        if rank == 0:
            token = send(leaf + number, key, 1)
            if number % 50 == 0:
                token.backward()
                kept.append(token)
        else:
            found = recv(key, 0)
            assert found.item() == number
            if number % 50 == 0:
                found.backward()
                kept.append(found)
    assert held()[3] < 40
    if rank == 0:
        send(torch.tensor(2), "unread", 1)
        sum(late).backward()
        assert leaf.grad == 340 + 1000 + 10_000
    else:
        assert [recv("unread", 0), recv("unread", 0)] == [1, 2]
        (late[0] * 1000 + recv("mismatched", 0) * 10_000).backward()
    dist.barrier()


@pytest.mark.slow
def test_more_keys_than_rings_lose_no_message_and_no_gradient(ranks):
    ranks.run(ever_new_keys)


def unwanted_answers(rank):
    leaf = torch.ones(1, requires_grad=True)
    for _ in range(400):
        send(leaf, "x", 1) if rank == 0 else recv("x", 0).sum().backward()
        dist.barrier()
    # Leaving waits for each answer, so none may be stuck behind those that nobody has read.
    if rank == 1:
        began = time.monotonic()
        dist.group.WORLD.ends.flush()
        assert time.monotonic() - began < 10
    dist.barrier()


def test_the_answers_to_dropped_tokens_do_not_pile_up(ranks):
    ranks.run(unwanted_answers, timeout=20)


def ever_new_tags(rank):
    found, before = torch.zeros((), dtype=torch.int64), held()
    for tag in range(17_000):
        if rank == 0:
            dist.isend(torch.tensor(tag), 1, tag=tag).wait()
        else:
            dist.irecv(found, None if tag % 100 == 0 else 0, tag=tag).wait()
            assert found == tag
        if tag % 100 == 0:
            dist.barrier()
    threads, _, _, shared = held()
    assert threads - before[0] < 10 and shared - before[3] < 40, (before, threads, shared)


@pytest.mark.slow
def test_more_tags_than_rings(ranks):
    ranks.run(ever_new_tags)


def many_lone_keys(rank, dir):
    leaf, kept, before = torch.zeros((), requires_grad=True), [], held()
    # One key stays unanswered and one unread, while all the others come and go.
    if rank == 0:
        late = [send(leaf + value, "late", dir=dir) for value in (1, 2)]
        for value in (3, 4):
            send(torch.tensor(value), "half read", dir=dir)
    else:
        late = [recv("late", dir=dir) for _ in range(2)]
        assert recv("half read", dir=dir) == 3
    for number in [*range(200), 0, 1, 0]:
        if rank == 0:
            kept.append(send(leaf + number, f"key {number}", dir=dir))
        else:
            kept.append(recv(f"key {number}", dir=dir))
            assert kept[-1] == number
        kept[-1].backward()
    threads, descriptors, mappings, _ = (
        now - then for now, then in zip(held(), before, strict=True)
    )
    assert threads < 100 and descriptors < 250 and mappings < 1000, (threads, descriptors, mappings)
    if rank == 0:
        sum(late).backward()
        assert leaf.grad == 203 + 2000
        send(torch.tensor(5), "half read", dir=dir)
    else:
        (sum(late) * 1000).backward()
        assert [recv("half read", dir=dir) for _ in range(2)] == [4, 5]


@pytest.mark.slow
def test_lone_keys_are_closed_and_met_again_with_nothing_lost(tmp_path):
    with Ranks(2) as ranks:
        ranks.alone(many_lone_keys, tmp_path)


def at_home(rank, home):
    with mock.patch.dict(os.environ, HOME=str(home)):
        if rank == 0:
            return send(torch.tensor(7), "x", dir="~/meet", timeout=20).item()
        return recv("x", dir=home / "meet", timeout=20).item()


def test_a_tilde_is_the_home_folder(ranks, tmp_path):
    (tmp_path / "meet").mkdir()
    assert ranks.alone(at_home, tmp_path) == [0, 7]


def no_threads(rank):
    usual, pages = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm").read_text()
    # That leaves no room for a thread's stack.
    most = int(pages.split()[0]) * resource.getpagesize() + (4 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (most, usual[1]))
    # glibc keeps the stacks of threads that have ended, and a forked child has its parent's too.
    ended = threading.Event()
    threading.stack_size(8 << 20)
    with contextlib.suppress(RuntimeError):
        while True:
            threading.Thread(target=ended.wait, daemon=True).start()
    with pytest.raises(memlane.Error, match="thread"):
        dist.irecv(torch.ones(1))
    resource.setrlimit(resource.RLIMIT_AS, usual)
    ended.set()
    found, sent = torch.ones(1), dist.isend(torch.tensor([5.0]), 1 - rank)
    dist.recv(found)
    assert sent.wait() and found == 5
    dist.barrier()


def test_a_thread_that_cannot_start_is_an_error_of_ours():
    with Ranks(2) as ranks:
        ranks.run(no_threads)
