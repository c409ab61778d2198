"""Reads a checkpoint's tensors in turn, ahead of whoever takes them. It doesn't need vLLM."""

import os
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils.dlpack import from_dlpack

from .._native import Buffer, Store


def read_weights(
    files: Sequence[str | os.PathLike[str]],
    device: torch.device,
    staging: int,
    is_wanted: Callable[[str], bool],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives tensors that the caller owns, in the order of the files and then of the names.

    They reach the device through `staging` bytes of its memory. One that is larger than half of
    that is read into the CPU's memory instead.
    """
    store = Store(str(device), device_budget=staging)
    weights = [
        (name, buffer)
        for file in files
        for name, buffer in sorted(store.open_checkpoint(file).state_dict().items())
        if is_wanted(name)
    ]

    def is_staged(buffer: Buffer) -> bool:
        return 0 < buffer.nbytes <= staging // 2

    plan = store.schedule(buffer for _, buffer in weights if is_staged(buffer))
    plan.begin_pass()
    for name, buffer in weights:
        yield name, _through_staging(buffer) if is_staged(buffer) else _to_cpu(buffer)
    # vLLM measures the free memory next, to size its KV cache.
    del plan
    store.set_device_budget(0)


def _through_staging(buffer: Buffer) -> torch.Tensor:
    # A model may keep a tensor until the load ends, so it gets a copy and not the lease.
    with buffer.read(check=False) as lease:
        return from_dlpack(lease).clone()


def _to_cpu(buffer: Buffer) -> torch.Tensor:
    dtype = getattr(torch, buffer.dtype)
    if not buffer.nbytes:
        return torch.empty(buffer.shape, dtype=dtype, device="cpu")
    data = torch.empty(buffer.nbytes, dtype=torch.uint8, device="cpu")
    buffer.read_into(data)
    return data.view(dtype).as_strided(buffer.shape, buffer.strides)
