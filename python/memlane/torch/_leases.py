"""Leases as context managers that yield PyTorch tensors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch.utils.dlpack import from_dlpack

from .._native import Buffer, Lease
from ._leases_expired import expire
from ._leases_read_only import Loan, make_read_only


def read(
    buffer: Buffer, *, host: bool = False, check: bool = True
) -> AbstractContextManager[torch.Tensor]:
    """Leases `buffer` for reading, and yields it as a tensor.

    The tensor is on the store's device, or in pinned host memory if `host` is true.

    A write to the tensor, or to a view of it, raises. A write that PyTorch can't see, such as a
    kernel's through the tensor's address, is detected by fingerprinting the bytes when the lease
    ends. `check=False` skips that check.

    After the `with`, any use of the tensor raises. A view of it stays valid, and keeps the buffer
    leased.
    """
    return _tensor_of(buffer.read_host(check=check) if host else buffer.read(check=check), Loan())


def write(buffer: Buffer, *, host: bool = False) -> AbstractContextManager[torch.Tensor]:
    """Like `read`, but the lease is exclusive and the tensor may be written to."""
    return _tensor_of(buffer.write_host() if host else buffer.write(), None)


@contextmanager
def _tensor_of(lease: Lease, loan: Loan | None) -> Iterator[torch.Tensor]:
    with lease:
        tensor = from_dlpack(lease)
        is_on_gpu = tensor.is_cuda
        if loan is not None:
            make_read_only(tensor, loan)
        try:
            yield tensor
        finally:
            expire(tensor)
            # Wait for the GPU's check only if code that might have written has had the address.
            if is_on_gpu and not (loan is not None and loan.is_exposed):
                lease._release_later()
