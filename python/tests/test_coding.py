"""The lossless code, through the store, offloading and regions."""

import copy
import ctypes
import time

import pytest
import torch
from models import downloaded, logits, on_meta, size_of
from regions import MIB
from transformers import AutoModelForCausalLM

import memlane
from memlane._native import Uploads, Weights
from memlane.torch import Region, offload, read

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def weights(size, seed=0):
    drawn = torch.randn(size // 2, generator=torch.Generator().manual_seed(seed))
    return (drawn * 0.02).bfloat16()


def layers():
    """Twelve weights of 2 MiB."""
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(12)))
    for seed, layer in enumerate(model):
        layer.weight = torch.nn.Parameter(weights(2 * MIB, seed).view(1024, 1024))
    return model


def same_bits(found, expected):
    return torch.equal(found.cpu().view(torch.uint8), expected.cpu().view(torch.uint8))


def once_coded(owner, share):
    """Its statistics, once the host's copies have shrunk to `share` in the background."""
    deadline = time.monotonic() + 120
    while (stats := owner.stats()).used["host"] >= share * stats.plain["host"]:
        assert time.monotonic() < deadline, stats
        time.sleep(0.01)
    return stats


@pytest.mark.parametrize("coding", ["sometimes", "AUTO", "", True, None, 1])
def test_another_coding_is_refused_with_the_choices(coding):
    model = torch.nn.Linear(4, 4)
    before = model.weight
    for make in [
        lambda: memlane.Store("cpu", coding=coding),
        lambda: Region("cpu", coding=coding),
        lambda: offload(model, "1MiB", device="cpu", coding=coding),
    ]:
        with pytest.raises(memlane.InvalidError, match=f'"auto", "always" or "never".*{coding}'):
            make()
    assert model.weight is before


@pytest.mark.parametrize(
    ("coding", "size", "shrinks"),
    [
        ("auto", 4 * MIB, True),
        ("auto", MIB // 4, False),
        ("always", MIB // 4, True),
        ("never", 4 * MIB, False),
    ],
)
def test_the_statistics_show_plain_and_stored_bytes(device, tmp_path, coding, size, shrinks):
    budgets = {"device_budget": 8 * MIB, "host_budget": 8 * MIB}
    store = memlane.Store(device, spill_dir=tmp_path, coding=coding, **budgets)
    expected = weights(size)
    buffer = store.put(expected)
    for tier in ("host", "file"):
        buffer.move_to(tier)
        with read(buffer) as tensor:
            assert same_bits(tensor, expected)
        stats = store.stats()
        assert stats.plain[tier] == stats.plain["device"] == stats.used["device"] == size
        assert size * 0.6 < stats.used[tier] < size * 0.72 if shrinks else stats.used[tier] == size
    # A lease on what comes from disk is granted only when the move has been counted.
    plain, stored = stats.moved["file", "device"], stats.moved_stored["file", "device"]
    assert plain == size and (size * 0.6 < stored < size * 0.72 if shrinks else stored == size)
    assert f"plain={stats.plain}" in repr(stats)


@pytest.mark.slow
def test_smollm2_gives_the_same_logits_from_under_72_percent_of_its_size(device):
    path = downloaded(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    for parameter in model.parameters():
        # Loading may leave a weight where it lies in the file, and kernels go by its alignment.
        parameter.data = parameter.data.clone()
    expected, size = logits(copy.deepcopy(model).to(device), device), size_of(model)
    for subject, options in [
        (copy.deepcopy(model), {}),
        (on_meta(SMOL, dtype=torch.bfloat16), {"checkpoint": path, "host_budget": size}),
        (model, {"host_budget": size * 72 // 100}),
    ]:
        handle = offload(subject, size // 4, device=device, **options)
        assert all(same_bits(logits(subject, device), expected) for _ in range(2))
        stats = once_coded(handle, 0.72)
        # What stays on the device needs no copy there.
        assert 0.75 * size < stats.plain["host"] and stats.used["host"] < 0.72 * stats.plain["host"]
        assert same_bits(logits(subject, device), expected)


@pytest.mark.parametrize("coding", ["auto", "never"])
@torch.no_grad()
def test_an_offloaded_model_is_coded_unless_told_not_to_be(device, coding):
    model, x = layers(), weights(8192).view(4, 1024).to(device)
    expected, size = copy.deepcopy(model).to(device)(x), size_of(model)
    handle = offload(model, 4 * MIB, device=device, coding=coding)
    assert all(same_bits(model(x), expected) for _ in range(2))
    stats = once_coded(handle, 0.72) if coding == "auto" else handle.stats()
    assert stats.plain["host"] > 0.8 * size and same_bits(model(x), expected)
    if coding == "never":
        assert stats.used == stats.plain and stats.moved_stored == stats.moved


@pytest.mark.parametrize("start_on_device", [False, True])
@torch.no_grad()
def test_a_host_budget_that_holds_the_coded_model_is_enough(device, start_on_device):
    model, x = layers(), weights(8192).view(4, 1024).to(device)
    resident, budget = copy.deepcopy(model).to(device), size_of(model) * 70 // 100
    model.to(device if start_on_device else "cpu")
    with offload(model, 4 * MIB, host_budget=budget, device=device) as handle:
        assert all(same_bits(model(x), resident(x)) for _ in range(3))
        stats = handle.stats()
        assert stats.peak["host"] <= budget < stats.plain["host"] == size_of(resident)
    assert all(map(same_bits, model.parameters(), resident.parameters()))


@pytest.mark.parametrize(
    # At 64% the host and the device together would hold it, though no pass could then end.
    ("coding", "percent"),
    [("auto", 64), ("always", 30), ("auto", 1), ("auto", 0), ("never", 70)],
)
def test_a_host_budget_that_does_not_is_refused_with_the_model_unharmed(device, coding, percent):
    model = layers()
    expected, held, size = copy.deepcopy(model), model[0].weight, size_of(model)
    budget = size * percent // 100
    with pytest.raises(memlane.NoRoomError, match="raise `host_budget`") as caught:
        offload(model, 2 * MIB, host_budget=budget, device=device, coding=coding)
    assert (caught.value.kind, caught.value.asked, caught.value.budget) == (
        "TooLarge",
        size,
        budget,
    )
    assert all(type(it) is torch.nn.Parameter and it.is_cpu for it in model.parameters())
    assert model[0].weight is held
    assert all(map(same_bits, model.parameters(), expected.parameters()))


@pytest.mark.parametrize("to", ["host", "disk"])
@pytest.mark.parametrize(
    ("coding", "scale", "least", "most"),
    [("auto", 1, 0.6, 0.72), ("auto", 0, 0, 0.01), ("never", 1, 1, 1), ("never", 0, 1, 1)],
)
def test_a_region_sleeps_coded_and_wakes_with_the_same_bits(
    device, tmp_path, to, coding, scale, least, most
):
    expected = weights(32 * MIB) if scale else torch.zeros(16 * MIB, dtype=torch.bfloat16)
    # Every bit pattern, NaNs among them.
    expected[: 1 << 16] = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    region, tensor = Region(device, spill_dir=tmp_path, coding=coding), expected.clone()
    region.adopt(tensor)
    region.sleep(to)
    stats = region.stats()
    assert getattr(stats, f"plain_{to}") == stats.size == 32 * MIB
    assert least <= getattr(stats, to) / stats.size <= most
    region.wake()
    assert same_bits(tensor, expected)


def test_a_regions_host_budget_counts_coded_bytes(device):
    expected, budget = weights(32 * MIB), 23 * MIB
    region, tensor = Region(device, host_budget=budget), expected.clone()
    region.adopt(tensor)
    region.sleep()
    assert region.stats().host <= budget
    region.wake()
    assert same_bits(tensor, expected)

    # Half of it no longer shrinks.
    expected.view(torch.uint8)[: 16 * MIB].random_(generator=torch.Generator().manual_seed(1))
    tensor.view(torch.uint8).copy_(expected.view(torch.uint8))
    with pytest.raises(memlane.NoRoomError, match="host_budget") as caught:
        region.sleep()
    assert caught.value.budget == budget < caught.value.asked < 32 * MIB
    assert not region.asleep and same_bits(tensor, expected)


@pytest.mark.parametrize("way", ["operation", "pass", "store"])
def test_a_damaged_coded_copy_raises(way, device):
    store = memlane.Store(device, device_budget="8MiB", host_budget="8MiB", coding="always")
    weights, stream = Weights(store), None if device.type == "cpu" else 0

    def use(buffer):
        if way == "operation":
            weights.lease([buffer], stream)
        elif way == "pass":
            weights.lease([buffer], stream, later := Uploads())
            later.wait()
        else:
            with read(buffer):
                pass

    # The host's first buffer shows where its only slab starts, and its lease keeps that there.
    with store.empty((512,), "uint8").write_host() as lease:
        start = torch.from_dlpack(lease).data_ptr()
        _, buffer = (store.put(torch.randn(it, device=device).bfloat16()) for it in (4, MIB))
        buffer.move_to("host")
        stats = store.stats()
        assert stats.pinned == 8 * MIB and start % 4096 == 0 and stats.used["host"] < 1.5 * MIB
        ctypes.memset(start, 0x55, 8 * MIB)
        with pytest.raises(memlane.DataError):
            use(buffer)
