"""PyTorch's current GPU, for the native module. Nothing here imports PyTorch."""

import sys
from contextlib import AbstractContextManager, nullcontext


def ordinal() -> int | None:
    """`None` unless PyTorch has started to use a GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda.current_device() if cuda is not None and cuda.is_initialized() else None


def set_for(tensor: object) -> AbstractContextManager[object]:
    """PyTorch exports a tensor only while its GPU is the current one."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return nullcontext()
    guard: AbstractContextManager[object] = torch.cuda.device_of(tensor)
    return guard
