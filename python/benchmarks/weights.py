"""Random weights, and what cases do with them on a device, in pinned memory and in files."""

import mmap
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]

DEVIATION = 0.02
# PyTorch's allocator aligns as much, and a library may choose its kernels by that.
ALIGNMENT = 512

# The driver must never be left with a registration whose memory is gone.
_registered: list[torch.Tensor] = []


def draw(shapes: Mapping[str, Sequence[int]], device: str) -> Tensors:
    """bf16 values from a normal distribution. A norm's weights lie around 1."""
    weights = {}
    for name, shape in shapes.items():
        mean = 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0
        empty = torch.empty(shape, dtype=torch.bfloat16, device=device)
        weights[name] = empty.normal_(mean, DEVIATION)
    return weights


def size_of(weights: Tensors) -> int:
    return sum(it.nbytes for it in weights.values())


def pinned(size: int, device: str) -> torch.Tensor:
    """Bytes on huge pages, registered with the driver until the process ends.

    No kind of host memory is faster, and `pin_memory` takes several times as long to get some.
    """
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        memory.madvise(mmap.MADV_HUGEPAGE)
    # Every core takes a share of the page faults.
    block = torch.frombuffer(memory, dtype=torch.uint8).fill_(1)
    if device == "cuda":
        _registered.append(block)
        if code := int(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), size, 0)):
            raise RuntimeError(f"cudaHostRegister of {size} bytes failed with code {code}")
    return block


def packed_size(weights: Tensors) -> int:
    return sum(_room_for(it) for it in weights.values())


def places_in(block: torch.Tensor, weights: Tensors) -> Tensors:
    """A view of `block`'s bytes for each of the weights. Nothing is copied."""
    places, start = {}, 0
    for name, it in weights.items():
        places[name] = block[start : start + it.nbytes].view(it.dtype).view(it.shape)
        start += _room_for(it)
    return places


def copy_into(block: torch.Tensor, weights: Tensors) -> Tensors:
    return {name: it.copy_(weights[name]) for name, it in places_in(block, weights).items()}


def _room_for(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def drop_from_cache(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_for(work: Callable[[], T], device: str) -> tuple[float, T]:
    """The time from an idle device until it is idle again, and what `work` returns."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    result = work()
    synchronize()
    return time.perf_counter() - start, result


def wait_until(holds: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 10
    while not holds():
        if time.monotonic() > deadline:
            raise RuntimeError(f"waited in vain until {what}")
        time.sleep(0.001)
