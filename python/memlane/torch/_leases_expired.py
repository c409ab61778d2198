"""What a lease's tensor turns into at the end of its `with`."""

from typing import Any, NoReturn

import torch

from .._errors import InvalidError


def expire(tensor: torch.Tensor) -> None:
    """Takes the memory from this Python object, so that a lingering variable holds no lease.

    The underlying tensor moves unchanged to another Python object. Views and graphs that refer to
    it stay valid, and it is freed with the last of them.
    """
    with torch._C.DisableTorchFunction():
        heir = torch.Tensor._make_wrapper_subclass(
            Expired, tensor.shape, dtype=tensor.dtype, device=torch.device("meta")
        )
        # For C++ that takes the address without an operation.
        torch._C._set_throw_on_mutable_data_ptr(heir)
        try:
            torch._C._swap_tensor_impl(tensor, heir)
        except RuntimeError:
            # PyTorch has a weak reference to it, as autocast's cache does. It lives on like a view.
            return
    tensor.__class__, heir.__class__ = Expired, tensor.__class__
    tensor.__dict__, heir.__dict__ = heir.__dict__, tensor.__dict__


class Expired(torch.Tensor):
    """A tensor whose lease has ended. It has only its shape and type."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Expired(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _METADATA:
            _refuse()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        """Calls from C++ come here instead."""
        _refuse()


_METADATA = [
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "ndim")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size")),
]


def _refuse() -> NoReturn:
    raise InvalidError(
        "the tensor's lease ended with its `with`; to keep the values, clone() it in there, since "
        "calls like cpu(), to() and contiguous() may return the tensor itself"
    )
