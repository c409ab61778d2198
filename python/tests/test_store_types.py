"""Element types that are narrower than a byte, and the ways to write a size."""

import json
import struct
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import memlane
from memlane.torch import read, write

FP4 = torch.float4_e2m1fn_x2


def test_fp4_has_the_shape_and_type_that_safetensors_gives(device, tmp_path):
    packed, path = torch.arange(24, dtype=torch.uint8).view(2, 3, 4), tmp_path / "a.safetensors"
    save_file({"a": packed.view(FP4)}, path)
    want = load_file(path)["a"]
    store = memlane.Store(device, device_budget="1MiB", host_budget="1MiB")
    written = store.empty(want.shape, FP4)
    with write(written) as tensor:
        tensor.view(torch.uint8).copy_(packed)

    put = [store.put(want), store.put(packed.to(device).view(FP4))]
    for buffer in (store.open_checkpoint(path)["a"], written, *put):
        assert (buffer.shape, buffer.dtype, buffer.nbytes) == (want.shape, "float4_e2m1fn_x2", 24)
        for host in (False, True):
            with read(buffer, host=host) as tensor:
                assert (tensor.shape, tensor.dtype) == (want.shape, want.dtype)
                assert tensor.view(torch.uint8).cpu().equal(packed)


@pytest.mark.parametrize(
    ("code", "name", "shape"),
    [
        ("F6_E2M3", "float6_e2m3fn", (2, 4)),
        ("F6_E3M2", "float6_e3m2fn", (8,)),
        ("F4", "float4_e2m1fn", (4, 3)),
    ],
)
def test_a_type_that_no_tensor_holds_keeps_its_shape_and_gives_bytes(code, name, shape, tmp_path):
    header = json.dumps({"a": {"dtype": code, "shape": shape, "data_offsets": [0, 6]}}).encode()
    path = tmp_path / "a.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"packed")
    buffer = memlane.Store("cpu", device_budget="1MiB").open_checkpoint(path)["a"]
    assert (buffer.shape, buffer.dtype, buffer.nbytes) == (shape, name, 6)
    with pytest.raises(memlane.InvalidError, match=f"{name}.*as_bytes"), read(buffer):
        pass
    with buffer.as_bytes().read() as lease:
        assert np.from_dlpack(lease).tobytes() == b"packed"


@pytest.mark.parametrize(
    ("size", "want"),
    [
        (2e6, 2_000_000),
        (1.5 * 2**20, 3 << 19),
        (0.9 * 2**20, 943_718),
        (0.0, 0),
        (2**60 + 1, 2**60 + 1),
        (np.int64(4096), 4096),
        (np.float32(2e6), 2_000_000),
        (torch.tensor(4096), 4096),
        (Fraction(10_000, 3), 3333),
        (Decimal("2e6"), 2_000_000),
        ("1.5 MB", 1_500_000),
    ],
)
def test_any_number_of_bytes_is_a_size(size, want):
    assert memlane._native.bytes_of(size) == want
    if want < 1 << 30:
        exact = memlane.Store("cpu", device_budget=want).stats().budget
        assert memlane.Store("cpu", device_budget=size).stats().budget == exact


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (float("nan"), "isn't a number"),
        ([1], "isn't a number"),
        (float("inf"), "too large"),
        (2**64, "too large"),
        (-1, "negative"),
        (True, "truth value"),
        (np.True_, "truth value"),
        (0.5, "needs a unit"),
        (7.5, "needs a unit"),
    ],
)
def test_a_number_that_is_no_size_is_refused(size, words):
    with pytest.raises(memlane.InvalidError, match=words):
        memlane.Store("cpu", host_budget=size)
