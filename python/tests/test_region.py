"""How regions sleep and wake on any device.

`test_region_cuda.py` has what needs PyTorch's CUDA allocator.
"""

import threading

import pytest
from regions import MIB, filled, same

import memlane
from memlane.torch import Region


@pytest.mark.parametrize("to", ["host", "disk"])
def test_tensors_wake_with_their_addresses_and_latest_values(device, tmp_path, to):
    region = Region(device, spill_dir=tmp_path)
    tensors, expected = filled(region, 4, 1000, 3 * MIB, 33 * MIB)
    addresses = [it.data_ptr() for it in tensors]
    for _ in range(2):
        region.sleep(to)
        stats = region.stats()
        assert region.asleep and stats.device == 0
        plain = stats.plain_host + stats.plain_disk
        assert getattr(stats, f"plain_{to}") == plain == stats.size >= 36 * MIB
        # The free room in the slabs may shrink, and random integers hardly do.
        assert 32 * MIB < getattr(stats, to) == stats.host + stats.disk <= plain
        region.wake()
        assert same(tensors, expected) and [it.data_ptr() for it in tensors] == addresses
        for tensor in (*tensors, *expected):
            tensor.data.add_(1)
    stats = region.stats()
    assert (stats.sleeps, stats.wakes) == (2, 2)
    assert stats.saved == stats.restored == 2 * stats.size
    assert (stats.plain_host, stats.disk) == (stats.size if to == "host" else 0, 0)


def test_a_discarded_region_wakes_as_zeros(device):
    region = Region(device, frozen=True)
    (tensor,), _ = filled(region, MIB)
    region.sleep()
    region.wake()
    region.sleep("discard")
    assert region.stats().host == 0
    region.wake()
    assert not tensor.any()


@pytest.mark.parametrize("to", ["host", "disk"])
def test_a_frozen_region_is_written_once_until_it_is_unfrozen(device, tmp_path, to):
    region = Region(device, spill_dir=tmp_path, frozen=True)
    tensors, expected = filled(region, MIB)
    for _ in range(3):
        region.sleep(to)
        region.wake()
    assert same(tensors, expected) and region.stats().saved == region.stats().size
    region.frozen = False
    tensors[0].data.fill_(7)
    # Freezing it again doesn't bring the old copy back.
    region.frozen = True
    region.sleep(to)
    region.wake()
    assert region.frozen and tensors[0].eq(7).all()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_region_grows_between_sleeps(device, frozen):
    region, tensors, expected = Region(device, frozen=frozen), [], []
    for _ in range(3):
        more = filled(region, 4096, 2 * MIB)
        tensors, expected = tensors + more[0], expected + more[1]
        region.sleep()
        region.wake()
        assert same(tensors, expected)


def test_sleeping_and_waking_twice_are_harmless(device, tmp_path):
    region = Region(device, spill_dir=tmp_path)
    region.sleep("disk")
    region.wake()
    tensors, expected = filled(region, MIB)
    for to in ["host", "host", "disk", "disk", "host"]:
        region.sleep(to)
    stats = region.stats()
    assert (stats.host, stats.plain_disk, stats.saved) == (0, stats.size, 2 * stats.size)
    region.wake()
    tensors[0] += 1
    region.wake()
    assert same(tensors, [expected[0] + 1])


def test_regions_sleep_apart(device):
    first, second = Region(device), Region(device)
    ours, theirs = filled(first, 4096), filled(second, 4096)
    assert ours[0][0] in first and ours[0][0] not in second and ours[1][0] not in first
    first.sleep("discard")
    assert same(*theirs)
    with pytest.raises(memlane.InvalidError, match="another region"):
        second.adopt(ours[0][0])


def test_what_the_host_budget_cannot_hold_goes_to_disk(device, tmp_path):
    region = Region(device, host_budget="40MiB", spill_dir=tmp_path)
    both = filled(region, 32 * MIB, 32 * MIB)
    region.sleep("host")
    assert (region.stats().host, region.stats().disk) == (32 * MIB, 32 * MIB)
    region.wake()
    assert same(*both)


def test_threads_may_sleep_and_wake_at_once(device):
    region = Region(device)
    both = filled(region, MIB)

    def churn():
        for _ in range(10):
            region.sleep()
            region.wake()

    threads = [threading.Thread(target=churn) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert region.stats().sleeps == region.stats().wakes > 0 and same(*both)
