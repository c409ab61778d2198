"""Leases against streams that the store can't name, and on a second GPU."""

import ctypes
import os

import numpy as np
import pytest
import torch

import memlane
from memlane.torch import read, write

MIB = 1 << 20
A_WHILE = 200_000_000


@pytest.fixture
def store(gpu):
    return memlane.Store(gpu, device_budget=4 * MIB, host_budget=4 * MIB)


@pytest.fixture
def driver(gpu):
    if torch.version.hip:
        pytest.skip("needs NVIDIA's driver")
    # It makes the context current.
    torch.zeros(1, device=gpu)
    return ctypes.CDLL("libcuda.so.1")


@pytest.fixture
def second_gpu(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", 1)


def filled(value, device):
    return torch.full((MIB // 4,), value, dtype=torch.int32, device=device)


def contents(buffer):
    with read(buffer) as tensor:
        return tensor.cpu()


def test_a_consumer_may_destroy_its_stream_and_leaves_no_thread(store, gpu, driver):
    buffer = store.put(filled(7, gpu))

    def consume():
        stream = ctypes.c_void_p()
        assert driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
        with buffer.read() as lease:
            return stream, lease.__dlpack__(stream=stream.value)

    before = len(os.listdir("/proc/self/task"))
    streams, capsules = zip(*(consume() for _ in range(64)), strict=True)
    assert all(driver.cuStreamDestroy_v2(stream) == 0 for stream in streams)
    del capsules
    with write(buffer) as tensor:
        tensor += 1
    assert (contents(buffer) == 8).all()
    assert len(os.listdir("/proc/self/task")) < before + 32


@pytest.mark.parametrize("handle", [2, -1])
def test_a_consumer_that_names_no_lasting_stream_does_not_read_early(store, gpu, driver, handle):
    buffer = store.put(filled(0, gpu))
    with write(buffer) as tensor:
        torch.cuda._sleep(A_WHILE)
        tensor.fill_(7)
    with buffer.read(check=False) as lease, torch.cuda.stream(torch.cuda.Stream()):
        assert (torch.from_dlpack(lease.__dlpack__(stream=handle)) == 7).all()


def test_a_lease_ends_behind_work_on_any_stream(store, gpu):
    buffer, side = store.put(filled(7, gpu)), torch.cuda.Stream()
    with read(buffer) as tensor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(A_WHILE)
            total = tensor.sum()
    with write(buffer) as tensor:
        tensor.zero_()
    torch.cuda.synchronize()
    assert total == 7 * MIB // 4


def test_a_download_has_ended_with_its_host_lease(store, gpu):
    buffer, source = store.empty([MIB // 4], "int32"), filled(7, gpu)
    torch.cuda.synchronize()
    with buffer.write_host() as lease, torch.cuda.stream(torch.cuda.Stream()):
        array = np.from_dlpack(lease)
        torch.cuda._sleep(A_WHILE)
        torch.from_dlpack(lease).copy_(source, non_blocking=True)
    assert (array == 7).all()


def test_a_dropped_host_tensor_keeps_its_lease_until_its_upload_has_ended(store, gpu):
    buffer = store.put(filled(7, "cpu"))
    tensor = torch.from_dlpack(buffer.read_host())
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(A_WHILE)
        uploaded = tensor.to(gpu, non_blocking=True)
    del tensor
    with buffer.write_host() as lease:
        np.from_dlpack(lease).fill(0)
    torch.cuda.synchronize()
    assert (uploaded == 7).all()


@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_store_on_the_cpu_takes_a_tensor_from_a_gpu(gpu, tier):
    store, want = memlane.Store("cpu", **{f"{tier}_budget": "32MiB"}), torch.arange(3 * MIB)
    with read(store.put(want.to(gpu)), host=tier == "host") as tensor:
        assert tensor.equal(want)


def test_cuda_means_the_current_gpu(second_gpu):
    with torch.cuda.device(second_gpu):
        assert memlane.Store("cuda").device == memlane.Store().device == "cuda:1"
    assert memlane.Store("cuda").device == memlane.Store().device == "cuda:0"


@pytest.mark.parametrize("host_budget", [0, 4 * MIB])
def test_a_store_works_on_a_gpu_that_is_not_the_current_one(gpu, second_gpu, host_budget):
    store = memlane.Store(second_gpu, device_budget=4 * MIB, host_budget=host_budget)
    for source in (gpu, second_gpu):
        buffer = store.put(filled(7, source))
        with write(buffer) as tensor:
            assert tensor.device == second_gpu
            tensor += 1
        assert (contents(buffer) == 8).all() and torch.cuda.current_device() == 0


def test_a_host_lease_outlasts_a_copy_to_another_gpu(store, second_gpu):
    buffer = store.put(filled(7, "cpu"))
    with read(buffer, host=True) as tensor, torch.cuda.device(second_gpu):
        torch.cuda._sleep(A_WHILE)
        uploaded = tensor.to(second_gpu, non_blocking=True)
    with buffer.write_host() as lease:
        np.from_dlpack(lease).fill(0)
    assert (uploaded == 7).all()
