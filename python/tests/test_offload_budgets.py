"""Budgets that change, that are shares, or that aren't given at all."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import memlane.torch
from memlane import _native
from memlane.torch import offload

MIB = 1 << 20


def stack(device):
    """Weights of several sizes, an input, and what they give."""
    torch.manual_seed(1)
    widths = [256, 1024, 512, 768] * 6
    model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:])).to(device)
    x = torch.randn(2, 256, device=device)
    with torch.no_grad():
        return model, x, model(x)


def size_of(model):
    return sum(it.nbytes for it in model.parameters())


def loaded(handle):
    moved = handle.stats().moved
    return moved["host", "device"] + moved["file", "device"]


def nearly_all_ram():
    """More than the headroom leaves, and less than is free, whatever other programs do."""
    total = _native.bytes_of("100%")
    if (spare := _native.spare_memory("cpu")) < 256 * MIB:
        pytest.skip("needs RAM to spare")
    return spare + total // 8 * 3 // 4


def test_a_stores_budget_rises_from_none_and_falls_under_a_lease(device):
    store = memlane.Store(device, host_budget="16MiB")
    store.set_device_budget("12MiB")
    buffers = [store.put(torch.full((MIB // 4,), float(it), device=device)) for it in range(12)]
    for buffer in buffers:
        buffer.move_to("device")
    with memlane.torch.read(buffers[-1]) as held:
        store.set_device_budget("2MiB")
        assert store.stats().reserved == 4 * MIB and (held == 11).all()
    del held
    for value, buffer in enumerate(buffers):
        with memlane.torch.read(buffer) as tensor:
            assert (tensor == value).all()
    del tensor
    with pytest.raises(memlane.NoRoomError):
        store.set_device_budget("1000TiB")
    assert store.stats().budget["device"] <= 3 * MIB


def test_a_share_is_a_size_wherever_a_budget_is_taken(device):
    ram = _native.bytes_of("100%")
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else ram
    assert 0 < ram <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    budgets = memlane.Store(device, device_budget="0.01%", host_budget="25%").stats().budget
    assert abs(budgets["device"] - total // 10_000) < 512 and abs(budgets["host"] - ram // 4) < 512
    memlane.torch.Region(device, host_budget="25%")

    model, x, expected = stack(device)
    share = f"{size_of(model) * 50 / total:.4f}%"
    stats = offload(model, share, host_budget="25%", device=device).stats()
    assert abs(stats.budget["device"] - size_of(model) // 2) < MIB
    assert abs(stats.budget["host"] - ram // 4) < 512 and torch.equal(model(x), expected)
    with pytest.raises(memlane.InvalidError, match="0% to 100%"):
        memlane.Store(device, host_budget="120%")


@pytest.mark.parametrize("is_saved", [False, True])
@torch.no_grad()
def test_with_no_budget_a_model_that_fits_stays_whole_in_its_own_size(is_saved, device, tmp_path):
    model, x, expected = stack(device)
    save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    handle = offload(model, checkpoint=path if is_saved else None, device=device)
    assert all(torch.equal(model(x), expected) for _ in range(3))
    stats, size = handle.stats(), size_of(model)
    assert stats.used["device"] == stats.budget["device"] == size > stats.reserved - 2 * MIB
    assert (loaded(handle), stats.pinned, stats.used["file"]) == (size * is_saved, 0, 0)
    # On the CPU, the two would be the same memory.
    assert (stats.budget["host"] == 0) == (device.type == "cpu")


@torch.no_grad()
def test_a_default_budget_gives_way_in_mid_pass_and_grows_back():
    (model, x, expected), (fixed, _, _) = stack("cpu"), stack("cpu")
    handle, other = offload(model, device="cpu"), offload(fixed, "8MiB", device="cpu")
    hook = model[9].register_forward_hook(lambda *_: _native.make_room("cpu", nearly_all_ram()))
    assert torch.equal(model(x), expected)
    # The layer that was running has kept its weight, and the piece of memory under that.
    assert handle.stats().reserved <= 8 * MIB and other.stats().reserved == 8 * MIB
    hook.remove()
    assert all(torch.equal(model(x), expected) for _ in range(4))
    before = loaded(handle)
    assert torch.equal(model(x), expected) and loaded(handle) == before
    assert handle.stats().reserved < size_of(model) * 1.2


RUNTIME = """
#include <stddef.h>
size_t asked;
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaMalloc(void **out, size_t size) { asked = size; *out = &asked; return 7; }
"""
ALLOCATOR = """
#include <stddef.h>
int cudaMalloc(void **, size_t);
int allocate(size_t size) { void *out = 0; return cudaMalloc(&out, size) + (out != 0); }
"""


@torch.no_grad()
def test_another_librarys_allocations_make_room_first(tmp_path):
    """The libraries stand for CUDA's runtime, and PyTorch's allocator with each binding."""
    if shutil.which("cc") is None or torch.cuda.is_available():
        pytest.skip("needs a C compiler, and no GPU, whose own runtime would be guarded")

    def build(name, source, *flags):
        command = ["cc", "-shared", "-fPIC", "-o", tmp_path / name, "-xc", "-", "-xnone", *flags]
        subprocess.run(command, input=source.encode(), check=True)
        return tmp_path / name

    # PyTorch may have loaded the real runtime, whose functions would be bound first.
    runtime = build("libruntime.so", RUNTIME, "-Wl,--default-symver", "-Wl,-soname,libruntime.so")
    asked = ctypes.c_size_t.in_dll(ctypes.CDLL(runtime), "asked")
    model, x, expected = stack("cpu")
    handle = offload(model, device="cpu")
    for name, flags in [("liblazy.so", "-Wl,-z,lazy"), ("libsealed.so", "-Wl,-z,now,-z,relro")]:
        allocate = ctypes.CDLL(build(name, ALLOCATOR, runtime, flags)).allocate
        allocate.argtypes = [ctypes.c_size_t]
        assert allocate(nearly_all_ram()) == 8 and handle.stats().reserved >= size_of(model)
        assert [_native.guard_allocations(name, "cpu") for _ in "12"] == [["cudaMalloc"]] * 2
        for size in (MIB, 1 << 60):
            assert (allocate(size), asked.value) == (8, size)
            assert handle.stats().reserved >= size_of(model)
        assert allocate(nearly_all_ram()) == 8 and handle.stats().reserved <= 4 * MIB
        assert all(torch.equal(model(x), expected) for _ in range(10))
    assert _native.guard_allocations("libabsent.so", "cpu") == []


@pytest.mark.slow
def test_the_call_is_found_in_the_installed_pytorch():
    if torch.version.cuda is None:
        pytest.skip("needs PyTorch for CUDA")
    # With no GPU, it would never be bound.
    script = "import torch, memlane; print(memlane._native.guard_allocations('libc10_cuda', 'cpu'))"
    settings = os.environ | {"LD_BIND_NOW": "1"}
    ran = subprocess.run([sys.executable, "-c", script], env=settings, capture_output=True)
    assert b"cudaMalloc" in ran.stdout, ran.stderr


@torch.no_grad()
def test_written_weights_spill_to_a_default_place_and_leave_nothing(device, tmp_path, monkeypatch):
    (model, x, _), (resident, _, _) = stack(device), stack(device)
    save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    if _native.default_spill_dir() != temporary:
        pytest.skip("needs its temporary files on the roomiest local disk")
    handle = offload(model, "8MiB", host_budget=0, checkpoint=path, device=device)
    for parameter in (*model.parameters(), *resident.parameters()):
        parameter.mul_(1.5)
    assert torch.equal(model(x), resident(x))
    assert handle.stats().used["file"] > size_of(model) // 2 and not os.listdir(temporary)
