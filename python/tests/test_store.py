import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import memlane
from memlane.torch import read, write

MIB = 1 << 20


@pytest.fixture
def store(device, tmp_path):
    budgets = {"device_budget": "2MiB", "host_budget": 2 * MIB}
    return memlane.Store(device, **budgets, spill_dir=tmp_path, lease_timeout=0.2)


def filled(value, device):
    return torch.full((MIB // 4,), value, dtype=torch.int32, device=device)


def contents(buffer, **where):
    with read(buffer, **where) as tensor:
        return tensor.clone().cpu()


def test_tensors_of_any_type_shape_and_layout_come_back_from_every_tier(store, device):
    base = torch.randn(6, 10, device=device)
    types = [torch.bfloat16, torch.bool, torch.int64, torch.complex128, torch.float8_e4m3fn]
    tensors = [base.to(it) for it in types]
    tensors += [base.T, base[1:, ::3], base[0, 0], base[:0], base.cpu(), torch.nn.Parameter(base)]
    tensors += [torch.randn(3, dtype=torch.complex64, device=device).conj()]
    for tensor in tensors:
        buffer = store.put(tensor)
        assert (buffer.shape, buffer.nbytes) == (tensor.shape, tensor.nbytes)
        assert getattr(torch, buffer.dtype) == tensor.dtype
        for tier in ("file", "host", "device"):
            buffer.move_to(tier)
            assert buffer.tiers[0] == tier
            for found in (contents(buffer), contents(buffer, host=True)):
                assert (found.dtype, found.tolist()) == (tensor.dtype, tensor.tolist())


def test_writes_survive_eviction_and_the_budgets_hold(store, device):
    buffers = [store.empty([MIB // 4], torch.int32) for _ in range(8)]
    plan = store.schedule(buffers)
    for _ in range(3):
        for number, buffer in enumerate(buffers):
            with write(buffer, host=number == 5) as tensor:
                assert tensor.device == (torch.device("cpu") if number == 5 else device)
                tensor += number
    del plan
    store.prefetch(buffers[:1])
    assert all(contents(it).equal(filled(3 * n, "cpu")) for n, it in enumerate(buffers))
    stats = store.stats()
    assert max(stats.peak["device"], stats.peak["host"]) <= 2 * MIB < stats.peak["file"]


def test_a_tensor_kept_past_its_lease_never_reads_another_buffer(store, device):
    buffer = store.put(filled(7, device))
    with read(buffer) as tensor:
        view = tensor[5:]
    with store.put(filled(8, device)).read_host() as lease:
        array = np.from_dlpack(lease)
    assert not array.flags.writeable
    with pytest.raises(memlane.InvalidError, match="released"):
        torch.from_dlpack(lease)
    with pytest.raises(memlane.DeadlineError, match="still leased"):
        buffer.write()

    del buffer
    others = [store.put(filled(-1, device)) for _ in range(6)]
    assert all(contents(it)[0] == -1 for it in others)
    assert (view == 7).all() and (array == 8).all()
    del view, array, others
    with write(store.empty([2 * MIB], "uint8")) as whole:
        assert not whole.any()


def test_a_tensor_outlives_its_store(device):
    with memlane.Store(device, device_budget=MIB).put(filled(7, device)).read() as lease:
        tensor = torch.from_dlpack(lease)
    del lease
    other = memlane.Store(device, device_budget=MIB).put(filled(8, device))
    assert (tensor == 7).all() and contents(other)[0] == 8


def test_copies_are_ordered_against_slow_kernels_on_other_streams(gpu):
    store = memlane.Store(gpu, device_budget=MIB, host_budget=8 * MIB)
    buffers, sums = [], []
    for number in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = filled(0, gpu)
            torch.cuda._sleep(20_000_000)
            buffers.append(store.put(tensor.add_(number)))
    for buffer in buffers:
        with torch.cuda.stream(torch.cuda.Stream()), read(buffer) as tensor:
            torch.cuda._sleep(20_000_000)
            sums.append(tensor.sum())
    torch.cuda.synchronize()
    assert [int(it) for it in sums] == [number * MIB // 4 for number in range(4)]


def test_it_needs_no_pytorch():
    script = """
import sys, numpy as np, memlane
array = np.arange(24.0).reshape(4, 6)[:, ::2]
buffer = memlane.Store("cpu", device_budget="1MiB").put(array)
with buffer.write() as lease:
    np.from_dlpack(lease)[0] = -1
with buffer.read() as lease:
    kept = np.from_dlpack(lease)
print(kept[:2].tolist(), "torch" in sys.modules)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ran.stdout == "[[-1.0, -1.0, -1.0], [6.0, 8.0, 10.0]] False\n"


def test_a_checkpoints_tensors_are_buffers(store, tmp_path):
    tensors = {"a": torch.randn(3, 5).bfloat16(), "b": torch.arange(7)}
    save_file(tensors, tmp_path / "model.safetensors")
    buffers = store.open_checkpoint(tmp_path)
    assert buffers.keys() == tensors.keys()
    assert all(contents(buffers[name]).equal(tensors[name]) for name in tensors)


def test_a_variant_can_be_chosen_and_a_path_may_start_at_home(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_file({"a": torch.ones(2)}, tmp_path / "model.safetensors")
    save_file({"a": torch.ones(2).half()}, tmp_path / "model.fp16.safetensors")
    assert store.open_checkpoint("~")["a"].dtype == "float32"
    assert store.open_checkpoint(tmp_path, variant="fp16")["a"].dtype == "float16"


def test_errors_carry_their_numbers_even_through_pickle(store):
    with pytest.raises(memlane.NoRoomError, match='"large" needs 3 MiB') as caught:
        store.empty([3 * MIB], "uint8", name="large").write()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.kind, error.tier, error.asked, error.budget) == (
        "TooLarge",
        "device",
        3 * MIB,
        2 * MIB,
    )
    with pytest.raises(OSError, match="/proc/nowhere") as caught:
        memlane.Store("cpu", spill_dir="/proc/nowhere")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda store: store.put([1, 2]), "a list isn't a tensor"),
        (lambda store: store.empty([1], "float128"), "no element type"),
        (lambda store: store.empty([1 << 40, 1 << 40, 0], "uint8"), "too large"),
        (lambda store: store.empty([1], "uint8").read(), "holds no data"),
        (lambda store: store.empty([1], "uint8").move_to("tape"), "device, host or file"),
        (lambda store: store.schedule([memlane.Store("cpu").empty([1], "bool")]), "store"),
        (lambda _: memlane.Store("tpu"), "cpu, cuda or cuda:N"),
        (lambda _: memlane.Store("cpu", host_budget="2 parsecs"), "is not a size"),
        (lambda _: memlane.Store("cpu", lease_timeout=float("nan")), "can't be NaN"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(memlane.InvalidError, match=words):
        call(memlane.Store("cpu", device_budget=MIB))


def test_a_wait_lets_other_threads_run_and_answers_ctrl_c():
    store = memlane.Store("cpu", device_budget=MIB, lease_timeout=float("inf"))
    buffer = store.put(torch.ones(3))
    with buffer.read(), pytest.raises(KeyboardInterrupt):
        # The timer needs the GIL to send it.
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        buffer.write()
    assert contents(buffer).tolist() == [1, 1, 1]


def test_a_fallback_is_logged_and_counted(caplog):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("needs a tmpfs")
    with caplog.at_level(logging.WARNING, "memlane"):
        store = memlane.Store("cpu", spill_dir=Path("/dev/shm"))
    assert any("/dev/shm" in it for it in store.stats().fallbacks) and "/dev/shm" in caplog.text


def test_a_copy_that_does_not_block_ends_before_its_host_lease(gpu):
    store = memlane.Store(gpu, host_budget=MIB)
    buffer = store.put(filled(7, "cpu"))
    with read(buffer, host=True) as tensor:
        torch.cuda._sleep(200_000_000)
        copy = tensor.to(gpu, non_blocking=True)
    with buffer.write_host() as lease:
        np.from_dlpack(lease).fill(0)
    assert (copy == 7).all()


def test_a_learned_plan_loads_ahead_and_a_trim_gives_memory_back(tmp_path):
    store = memlane.Store("cpu", host_budget="4MiB", spill_dir=tmp_path)
    buffers = [store.put(np.full(1 << 18, n, "u1")) for n in range(32)]
    plan = store.learn()
    for _ in range(2):
        assert [np.from_dlpack(it.read_host())[0] for it in buffers] == list(range(32))
        plan.end_pass()
    deadline = time.monotonic() + 60
    while not all("host" in it.tiers for it in buffers[:4]):
        assert time.monotonic() < deadline, "the next pass's start was never loaded"
    for buffer in buffers:
        buffer.discard()
    assert store.stats().pinned == 4 * MIB
    store.trim()
    assert store.stats().pinned == 0
