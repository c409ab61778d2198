"""The tensor of a read lease, which refuses writes.

It lies over the leased memory and has no `__torch_dispatch__`, so C++ sees an ordinary tensor and
chooses the same kernels. The writes that get past it are left to the lease's fingerprints.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import InvalidError
from ._arguments import mapped, tensors
from ._attention import hidden_from_attention
from ._writes import is_known, written

# These change a tensor's shape in place, and don't write to its memory.
_RESHAPES = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapdims_", "swapaxes_", "as_strided_"}
)
# These return something that isn't a tensor but gives access to the memory.
_ADDRESSES = frozenset(
    {"data_ptr", "storage", "untyped_storage", "__cuda_array_interface__", "__dlpack__"}
)
_ARRAYS = frozenset({"numpy", "__array__"})


@dataclass
class Loan:
    """What a lease's tensor and its views share."""

    is_exposed: bool = False
    """Whether the memory was passed to code whose writes we can't see."""


def make_read_only(tensor: torch.Tensor, loan: Loan) -> None:
    """Changes the object itself, so that autograd sees no further view."""
    tensor.__class__ = ReadOnly
    vars(tensor)["_memlane_loan"] = loan


class ReadOnly(torch.Tensor):
    """Memory under a read lease. Its views are `ReadOnly` too, and its copies are plain."""

    _memlane_loan: Loan

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._twin())

    def __format__(self, spec: str) -> str:
        return format(self._twin(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._twin(), memo)

    def __copy__(self) -> torch.Tensor:
        twin = self._twin()
        make_read_only(twin, self._memlane_loan)
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._twin().__reduce_ex__(protocol)

    def _twin(self) -> torch.Tensor:
        """A plain tensor or parameter over the same memory."""
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(self, torch.nn.Parameter):
                return torch.nn.Parameter(self.detach(), self.requires_grad)
            return self.detach().requires_grad_(self.requires_grad)

    @hidden_from_attention  # type: ignore[arg-type]
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_setter = name == "__set__"
        if is_setter or name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        elif name not in _RESHAPES:
            _refuse_writes(name, written(func, args, kwargs))

        ours = [it for it in tensors((args, kwargs)) if isinstance(it, ReadOnly)]
        if name in _ADDRESSES or not is_known(func):
            for tensor in ours:
                tensor._memlane_loan.is_exposed = True
        if ours and any(it not in (ReadOnly, torch.Tensor) for it in types):
            # Another subclass must have its turn.
            args, kwargs = mapped((args, kwargs), _plain)
            result = func(*args, **kwargs)
        else:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)

        with torch._C.DisableTorchFunctionSubclass():
            if is_setter and name == "data" and isinstance(args[0], ReadOnly):
                _follow(*args)
            elif name in _ARRAYS and _is_within(result, args[0]):
                result.flags.writeable = False
            for output in tensors(result):
                _guard_if_view(output, ours)
        return result


def _refuse_writes(name: str, targets: list[torch.Tensor]) -> None:
    if any(isinstance(it, ReadOnly) for it in targets):
        raise InvalidError(
            f"{name} would write to a tensor under a read lease; use memlane.torch.write, or "
            "clone() the tensor"
        )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor) if isinstance(tensor, ReadOnly) else tensor


def _guard_if_view(output: torch.Tensor, inputs: list[ReadOnly]) -> None:
    if type(output) is torch.Tensor and torch._C._has_storage(output):
        for tensor in inputs:
            if torch._C._is_alias_of(output, tensor):  # type: ignore[attr-defined]
                return make_read_only(output, tensor._memlane_loan)


def _is_within(array: Any, tensor: torch.Tensor) -> bool:
    return bool(array.__array_interface__["data"][0] == tensor.data_ptr())


def _follow(tensor: ReadOnly, data: torch.Tensor) -> None:
    """`tensor.data = data`, as in `Module.to`, has given it other memory."""
    if isinstance(data, ReadOnly):
        tensor._memlane_loan = data._memlane_loan
    else:
        del tensor._memlane_loan
        is_parameter = vars(tensor).pop("_is_param", False)
        tensor.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor  # type: ignore[assignment]
