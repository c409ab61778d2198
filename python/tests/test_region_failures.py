"""Sleeps and wakes that are refused, fail or are interrupted."""

import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from regions import MIB, filled, is_mapped, same

import memlane
from memlane.torch import Region


@contextmanager
def limit(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_a_refused_sleep_leaves_the_region_awake(device):
    region = Region(device, host_budget="1MiB", coding="never")
    both = filled(region, 2 * MIB)
    with pytest.raises(memlane.NoRoomError, match="host_budget") as caught:
        region.sleep("host")
    assert (caught.value.asked, caught.value.budget) == (region.stats().size, MIB)
    with pytest.raises(memlane.NoRoomError, match="spill_dir"):
        region.sleep("disk")
    with pytest.raises(memlane.InvalidError, match="host, disk or discard"):
        region.sleep("tape")
    assert not region.asleep and same(*both)
    with pytest.raises(TypeError):
        region.sleep(None)
    assert same(*both)


def test_a_failed_sleep_loses_nothing_and_keeps_no_stale_copy(device, tmp_path):
    region = Region(device, host_budget="40MiB", spill_dir=tmp_path)
    tensors, expected = filled(region, 32 * MIB, 32 * MIB)
    with limit(resource.RLIMIT_FSIZE, 8 * MIB), pytest.raises(memlane.NoRoomError):
        region.sleep("host")
    assert not region.asleep and same(tensors, expected)
    for tensor in (*tensors, *expected):
        tensor += 1
    region.sleep("host")
    region.wake()
    assert same(tensors, expected)


def test_a_spill_directory_that_cannot_be_used_is_refused_at_once(device, tmp_path):
    (tmp_path / "spill").touch()
    with pytest.raises(memlane.IoError, match="spill"):
        Region(device, spill_dir=tmp_path / "spill")


def test_a_failed_wake_takes_no_memory_and_can_be_tried_again(device, tmp_path):
    region = Region(device, spill_dir=tmp_path)
    both = filled(region, 20 * MIB)
    region.sleep("disk")
    descriptors = Path("/proc/self/fd").iterdir()
    spill = next(it for it in descriptors if it.resolve().is_relative_to(tmp_path))

    def flip():
        with spill.open("r+b") as file:
            byte = os.pread(file.fileno(), 1, MIB)
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), MIB)
            os.fsync(file.fileno())

    flip()
    with pytest.raises(memlane.DataError):
        region.wake()
    assert region.asleep and region.stats().device == 0
    flip()
    region.wake()
    assert same(*both)


def test_a_wake_without_enough_memory_is_all_or_none():
    region = Region("cpu")
    both = filled(region, 32 * MIB, 32 * MIB)
    addresses = [it.data_ptr() for it in both[0]]
    region.sleep()
    status = Path("/proc/self/status").read_text()
    data = int(status.split("VmData:")[1].split()[0]) * 1024
    with limit(resource.RLIMIT_DATA, data + 48 * MIB), pytest.raises(memlane.NoRoomError):
        region.wake()
    assert region.asleep and not any(map(is_mapped, addresses))
    region.wake()
    assert same(*both)


def test_an_interrupted_sleep_or_wake_loses_nothing(tmp_path):
    region = Region("cpu", spill_dir=tmp_path)
    tensor = torch.ones(64 * MIB, dtype=torch.int32)
    region.adopt(tensor)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for call, asleep in [(lambda: region.sleep("disk"), True), (region.wake, False)]:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                call()
            assert region.asleep == asleep
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert tensor.min() == tensor.max() == 1
