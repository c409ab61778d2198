"""Slices and joins of buffers in files, reads into ordinary memory, and puts past both budgets."""

import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import memlane
from memlane.torch import read, write

MIB = 1 << 20


@pytest.fixture
def store(device, tmp_path):
    return memlane.Store(device, device_budget="8MiB", host_budget="8MiB", spill_dir=tmp_path)


def opened(store, path, **tensors):
    (torch.save if path.suffix == ".bin" else save_file)(tensors, path)
    return store.open_checkpoint(path)


def contents(buffer):
    with read(buffer) as tensor:
        return tensor.clone().cpu()


def part_of(extent, rng):
    start = rng.randrange(extent)
    return start, rng.randint(start + 1, extent)


def test_slices_and_joins_are_those_of_safetensors_and_torch(store, tmp_path):
    rng, shape = random.Random(1), (6, 50, 700)
    paths = [tmp_path / f"{n}.safetensors" for n in range(3)]
    buffers = [opened(store, it, w=torch.randn(shape).bfloat16())["w"] for it in paths]
    for _ in range(20):
        dim, bounds, ours, theirs = rng.randrange(3), [part_of(it, rng) for it in shape], [], []
        for path, buffer in zip(paths, buffers, strict=True):
            bounds[dim] = part_of(shape[dim], rng)
            for at in rng.sample(range(3), 3):
                buffer = buffer.slice(at, *bounds[at])
            ours.append(buffer)
            with safe_open(path, "pt") as file:
                theirs.append(file.get_slice("w")[tuple(slice(*it) for it in bounds)])
        joined = store.concat(ours, dim - 3)
        assert (joined.tiers, joined.dtype) == (("file",), "bfloat16")
        assert torch.equal(contents(joined), torch.cat(theirs, dim))


def test_strided_tensors_lose_their_gaps_and_keep_their_order(store, tmp_path):
    base, rng = torch.randn(7, 8, 9, 10), random.Random(1)
    views = {
        "gaps": base[1:, ::2, 2:7, 1::3],
        "transposed": base.permute(2, 0, 3, 1),
        "both": base[::2, 1:, :, 3:].transpose(1, 3),
        "column": base[:, :, :, 4:5],
    }
    model = opened(
        store, tmp_path / "a.bin", **views, plain=base, wide=base[:1].expand(7, 8, 9, 10)
    )
    for name, view in views.items():
        for dim in range(4):
            start, stop = part_of(view.shape[dim], rng)
            ours, theirs = (
                model[name].slice(dim, start, stop),
                view.narrow(dim, start, stop - start),
            )
            joined = store.concat([ours, model[name]], dim)
            for buffer, wanted in [(ours, theirs), (joined, torch.cat([theirs, view], dim))]:
                assert buffer.nbytes == wanted.nbytes and torch.equal(contents(buffer), wanted)
                assert contents(buffer).is_contiguous() or name in ("transposed", "both")
    assert torch.equal(contents(model["wide"].slice(0, 3, 4)), base[:1])
    with pytest.raises(memlane.InvalidError, match="overlap"):
        model["wide"].slice(1, 0, 2)
    shape = model["transposed"].shape
    with pytest.raises(memlane.InvalidError, match="another order"):
        store.concat([model["transposed"], model["plain"].view(shape, "float32")])


def test_quantized_blocks_are_cut_only_between_blocks(store, tmp_path):
    gguf = pytest.importorskip("gguf")
    kind, values = gguf.GGMLQuantizationType.Q8_0, torch.randn(6, 128).numpy()
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tensor("w", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    whole = store.open_checkpoint(tmp_path / "a.gguf")["w"]
    part = whole.slice(0, 1, 4).slice(1, 34, 102)
    joined = store.concat([part, part], 1)
    assert (joined.block_type, joined.value_shape) == ("Q8_0", (3, 128))
    assert np.array_equal(contents(joined), gguf.quantize(np.tile(values[1:4, 32:96], 2), kind))
    with pytest.raises(
        memlane.InvalidError, match="inside a block, as those of Q8_0 have 34 bytes"
    ):
        whole.slice(1, 0, 32)
    with pytest.raises(memlane.InvalidError, match="can't join"):
        store.concat([whole, whole.view(whole.shape, "uint8")])


def test_a_view_is_the_same_buffer_and_a_slice_is_another(store, tmp_path):
    base = torch.arange(24, dtype=torch.int32)
    whole = opened(store, tmp_path / "a.safetensors", w=base)["w"]
    view = whole.view([4, 12], torch.int16)
    part = view.slice(1, 2, 6).view([4, 2], "int32")
    pairs = whole.view([4, 24], "float4_e2m1fn_x2").slice(1, 4, 7)
    with write(view) as tensor:
        tensor.zero_()
    assert not contents(whole).any() and torch.equal(contents(part), base.view(4, 6)[:, 1:3])
    assert (pairs.shape, pairs.dtype) == ((4, 3), "float4_e2m1fn_x2")
    assert contents(pairs.as_bytes())[::3].tolist() == [1, 7, 13, 19]
    with pytest.raises(memlane.InvalidError, match="written to"):
        whole.slice(0, 0, 1)


def test_bad_arguments_name_their_cause(store, tmp_path):
    w = opened(store, tmp_path / "a.safetensors", w=torch.zeros(4, 6))["w"]
    foreign = memlane.Store("cpu").open_checkpoint(tmp_path / "a.safetensors")["w"]
    frozen = np.zeros(4, np.float32)
    frozen.flags.writeable = False
    calls = {
        "has 20 bytes, but the buffer has 96": lambda: w.view([5], "float32"),
        "no dimension 2": lambda: w.slice(2, 0, 1),
        "no dimension -3": lambda: w.slice(-3, 0, 1),
        "`start` is -1": lambda: w.slice(0, -1, 1),
        "isn't a range of dimension 1": lambda: w.slice(1, 0, 7),
        "inside a byte": lambda: w.view([4, 48], "float4_e2m1fn").slice(1, 1, 3),
        "no buffers": lambda: store.concat([]),
        "can't join float32 and int32": lambda: store.concat([w, w.view([4, 6], "int32")]),
        "other dimensions": lambda: store.concat([w, w.slice(1, 0, 2)]),
        "another store": lambda: store.concat([w, foreign]),
        "aren't in a checkpoint": lambda: store.put(torch.zeros(3)).slice(0, 0, 1),
        "which has 96": lambda: w.read_into(torch.empty(24), 1),
        "`offset` is -4": lambda: w.read_into(torch.empty(1), -4),
        "isn't contiguous": lambda: w.read_into(torch.empty(4, 6).T),
        "read-only": lambda: w.read_into(frozen),
        "isn't a tensor": lambda: w.read_into(bytearray(4)),
    }
    for words, call in calls.items():
        with pytest.raises(memlane.InvalidError, match=words):
            call()


def test_any_range_is_read_into_ordinary_memory_from_any_tier(store, device):
    values = torch.randn(MIB + 9).bfloat16()
    buffer = store.put(values.to(device))
    for tier in ("device", "host", "file"):
        buffer.move_to(tier)
        tiers, out, array = buffer.tiers, torch.empty(MIB, dtype=torch.bfloat16), np.empty(3, "i2")
        buffer.read_into(out, 14)
        buffer.read_into(array)
        buffer.read_into(torch.empty(0), buffer.nbytes)
        assert torch.equal(out, values[7:-2]) and buffer.tiers == tiers
        assert array.tolist() == values[:3].view(torch.int16).tolist()
    if device.type == "cuda":
        with pytest.raises(memlane.InvalidError, match="must be on the CPU"):
            buffer.read_into(torch.empty(3, device=device))


@pytest.mark.parametrize("budget", [0, MIB])
def test_a_tensor_that_fits_neither_budget_goes_to_the_spill(device, tmp_path, budget):
    store = memlane.Store(device, device_budget=budget, host_budget=budget, spill_dir=tmp_path)
    weights = memlane._native.Weights(store)
    puts = [
        store.put,
        lambda it: weights.put(it, "w", "device"),
        lambda it: weights.put(it, "w", "host"),
        lambda it: weights.put(it, "w", "away"),
    ]
    # The first is long enough for a thread of its own.
    for put, size in zip(puts, (33 * MIB, 2 * MIB, 2 * MIB, 2 * MIB), strict=True):
        values = torch.arange(size // 4, dtype=torch.int32)
        for source in {torch.device("cpu"), device}:
            buffer, out = put(values.to(source)), torch.empty_like(values)
            buffer.read_into(out)
            assert buffer.tiers == ("file",) and torch.equal(out, values)
    with pytest.raises(memlane.NoRoomError):
        memlane.Store(device, device_budget=budget, host_budget=budget).put(values)


def assert_answers_ctrl_c(call):
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            call()
        finally:
            time.sleep(0)  # A signal that the call has left pending is raised here.
    assert time.monotonic() - start < 5


@pytest.mark.parametrize("size", [MIB, 33 * MIB])
def test_a_read_that_waits_answers_ctrl_c_and_writes_nothing_afterwards(size):
    store = memlane.Store("cpu", host_budget="64MiB", lease_timeout=10)
    buffer, out = store.put(np.ones(size, "u1")), np.zeros(size, "u1")
    with buffer.write_host():
        assert_answers_ctrl_c(lambda: buffer.read_into(out))
        assert_answers_ctrl_c(lambda: buffer.read_rows_into(out, [0]))
    buffer.read_into(np.empty_like(out))
    time.sleep(0.2)
    assert not out.any()


def test_a_put_that_waits_for_room_answers_ctrl_c():
    store = memlane.Store("cpu", host_budget=MIB, lease_timeout=10)
    values = np.ones(MIB, "u1")
    with store.put(values).write_host():
        assert_answers_ctrl_c(lambda: store.put(values))
