"""A store's leases, as tensors that end with their `with`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch.utils.dlpack import from_dlpack

from .._native import Buffer, Lease


def read(buffer: Buffer, *, host: bool = False) -> AbstractContextManager[torch.Tensor]:
    """The buffer's tensor, on the store's device or in pinned host memory. Don't write to it.

    At the end of the `with`, the tensor becomes empty. A view of it stays valid, and keeps the
    buffer leased.
    """
    return _tensor_of(buffer.read_host() if host else buffer.read(), host)


def write(buffer: Buffer, *, host: bool = False) -> AbstractContextManager[torch.Tensor]:
    """As `read`, for its holder alone to read and write."""
    return _tensor_of(buffer.write_host() if host else buffer.write(), host)


@contextmanager
def _tensor_of(lease: Lease, is_pinned: bool) -> Iterator[torch.Tensor]:
    with lease:
        tensor = from_dlpack(lease)
    try:
        yield tensor
    finally:
        # PyTorch keeps only its own pinned memory alive for a copy that doesn't block.
        if is_pinned and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        tensor.data = tensor.new_empty(0)
