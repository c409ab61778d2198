"""PyTorch's devices and streams, as the native module takes them."""

import torch

from .._errors import InvalidError

DeviceLike = torch.device | str | int


def resolve(device: DeviceLike | None) -> torch.device:
    """The device, with its index. By default it is the current GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InvalidError(f"the device is {device}; it must be cpu or cuda")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def current_stream(device: torch.device) -> int | None:
    """The handle of this thread's stream, or `None` on the CPU."""
    if device.type == "cpu":
        return None
    if torch.cuda.is_current_stream_capturing():
        raise InvalidError("memlane's calls wait on the host, so they can't be captured in a graph")
    # The public call takes several times as long.
    return torch._C._cuda_getCurrentRawStream(-1 if device.index is None else device.index)
