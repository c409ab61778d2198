"""Gives groups and channels contiguous memory, staging the tensors that aren't laid out so."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import InvalidError
from .._native import DeviceStream
from ._devices import current_stream

NOTHING = (0, 0)
CPU = torch.device("cpu")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_streams: dict[tuple[int, int], DeviceStream] = {}


def stream_on(device: torch.device) -> DeviceStream | None:
    """This thread's current stream, or `None` on the CPU."""
    if device == CPU:
        return None
    handle = current_stream(device)
    if handle is None:
        return None
    key = (device.index, handle)
    if key not in _streams:
        _streams[key] = DeviceStream(str(device), handle)
    return _streams[key]


def check(read: Sequence[Tensor], written: Sequence[Tensor]) -> torch.device:
    """Refuses tensors that can't be sent or written, and returns the device that all must share."""
    device = None
    for tensor in (*read, *written):
        if not isinstance(tensor, Tensor):
            raise InvalidError(f"expected a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise InvalidError("this call takes dense tensors, not sparse, nested or quantized")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise InvalidError(f"a tensor is on {tensor.device}; it must be on cpu or cuda")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise InvalidError(f"one call has tensors on {device} and {tensor.device}")
    if device is None:
        raise InvalidError("the call has no tensors")
    for tensor in written:
        if not tensor.is_contiguous() and any(
            stride == 0 and size > 1
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise InvalidError("an expanded tensor can't be written, as its elements share memory")
    return device


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds exactly its values, in order."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def memory(tensor: Tensor) -> tuple[int, int]:
    """Returns the address and length, valid only while `tensor` lives. Never pass a temporary."""
    return tensor.data_ptr(), tensor.nbytes


def held(tensor: Tensor) -> Tensor:
    """Returns an alias that keeps the memory if `data` is replaced or a lease's `with` ends."""
    return tensor.detach() if isinstance(tensor, Tensor) and not tensor.is_sparse else tensor


def fresh(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def copy_of(tensor: Tensor) -> Tensor:
    copy = fresh(tensor, *tensor.shape)
    write(copy, tensor)
    return copy


def readable(tensor: Tensor, beside: Tensor | None = None) -> Tensor:
    """The tensor, or a copy if it isn't plain or overlaps the plain tensor `beside`."""
    is_usable = is_plain(tensor) and (beside is None or not overlap(tensor, beside))
    return tensor if is_usable else copy_of(tensor)


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether two plain tensors share any memory."""
    start, other_start = one.data_ptr(), other.data_ptr()
    return max(start, other_start) < min(start + one.nbytes, other_start + other.nbytes)


def writable(tensor: Tensor) -> Tensor:
    """Returns the tensor if it is plain, or else a temporary for `write` to copy back from."""
    return tensor if is_plain(tensor) else fresh(tensor, *tensor.shape)


def write(tensor: Tensor, values: Tensor) -> None:
    """Copies `values` into any kind of tensor, bypassing autograd as the native module does."""
    if tensor is not values:
        with torch.inference_mode():
            tensor.data.copy_(values.reshape(tensor.shape))


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Returns a new flat tensor that concatenates the values of `tensors`."""
    whole = fresh(tensors[0], sum(tensor.numel() for tensor in tensors))
    for part, tensor in zip(_parts(whole, tensors), tensors, strict=True):
        write(part.view(tensor.shape), tensor)
    return whole


def spread(whole: Tensor, tensors: Sequence[Tensor]) -> None:
    """The reverse of `joined`."""
    for part, tensor in zip(_parts(whole, tensors), tensors, strict=True):
        write(tensor, part)


def _parts(whole: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return whole.split_with_sizes([tensor.numel() for tensor in tensors])
