"""Gives stand-ins and lazy tensors a quantizer's tensor class, such as `Params4bit`."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from ..._arguments import mapped
from ..._writes import written
from ..loading.lazy import Lazy
from ..views import VIEWS
from ..weight import METADATA, Weight

make_subclass = torch.Tensor._make_subclass
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
# These operations never run on a copy. They read no elements, or they return views, and a write
# through a view must reach the weight.
_NO_ELEMENTS = {*METADATA, *VIEWS, "__get__", "__set__", "__delete__", "detach"}
_UNCHANGED = (torch._C._disabled_torch_function_impl, vars(torch.Tensor)["__torch_function__"])


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether `tensor` wraps other tensors, as torchao's tensors do."""
    return hasattr(tensor, "__tensor_flatten__") and tensor.layout == torch.strided


def class_of(tensor: torch.Tensor) -> type[torch.Tensor] | None:
    """Returns the tensor's class if it is another library's and holds its elements itself."""
    kind = type(tensor)
    if kind in _ORDINARY or isinstance(tensor, Weight | Lazy):
        return getattr(kind, "_memlane_class", None)
    return None if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) else kind


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Returns the tensor's Python attributes, except those that memlane set."""
    ours = ("_is_param", "stored") if isinstance(tensor, Lazy) else ("_is_param",)
    items = vars(tensor).items()
    return {key: it for key, it in items if key not in ours and not key.startswith("_memlane")}


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor with the same elements, but without another library's class."""
    if class_of(tensor) is None:
        return tensor
    if isinstance(tensor, Weight):
        return tensor.detach().requires_grad_(tensor.requires_grad)
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor).requires_grad_(tensor.requires_grad)


def in_class(kind: type[torch.Tensor], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Returns a tensor of class `kind` that shares `data`, which may be a stand-in or lazy."""
    kind, data = getattr(kind, "_memlane_class", kind), bare(data)
    if not isinstance(data, Weight | Lazy):
        return make_subclass(kind, data, requires_grad)
    tensor = data.detach().requires_grad_(requires_grad)
    tensor.__class__ = _joined(kind, type(tensor))
    return tensor


def like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, with the class and the attributes of `old`."""
    requires_grad = old.requires_grad and data.is_floating_point()
    if (kind := class_of(old)) is not None:
        new = in_class(kind, data, requires_grad)
    elif not isinstance(old, torch.nn.Parameter):
        new = bare(data).detach()
    elif isinstance(data, Weight | Lazy):
        new = bare(data).detach().requires_grad_(requires_grad)
        vars(new)["_is_param"] = True
    else:
        new = make_subclass(torch.nn.Parameter, bare(data), requires_grad)
    vars(new).update(attributes_of(old))
    return new


@functools.cache
def _joined(kind: type[torch.Tensor], ours: type[torch.Tensor]) -> type[torch.Tensor]:
    """Makes a subclass of both classes.

    It has the name of `kind`, because libraries such as peft recognise a quantizer's tensors by it.
    """
    fields = {"_memlane_class": kind, "__module__": kind.__module__}
    if issubclass(ours, Lazy):
        return type(kind.__name__, (kind, ours), fields | {"__repr__": ours.__repr__})
    return type(kind.__name__, (_Offloaded, ours, kind), fields)


class _Offloaded:
    """Overrides the methods of a quantizer's class that need memory, which a stand-in lacks."""

    to = torch.Tensor.to
    cpu = torch.Tensor.cpu
    cuda = torch.Tensor.cuda

    def as_tensor(self: Any) -> torch.Tensor:
        return bare(self)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> torch.Tensor:
        # The attributes may lead back to this tensor, through its module.
        new = memo[id(self)] = _copy_of(self)
        vars(new).update(copy.deepcopy(attributes_of(self), memo))
        return new

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _copy_of(self).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls: Any, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """If the quantizer's class has its own `__torch_function__`, runs that on a copy."""
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in _NO_ELEMENTS and _has_own_operations(cls._memlane_class):
            is_left = name in ("to", "data_ptr", "_has_compatible_shallow_copy_type")
            if not is_left and not any(type(it) is cls for it in written(func, args, kwargs)):
                args, kwargs = mapped(
                    (args, kwargs), lambda it: _copy_of(it) if type(it) is cls else it
                )
                return func(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[misc]


def _has_own_operations(kind: type[torch.Tensor]) -> bool:
    found = next(vars(it) for it in kind.__mro__ if "__torch_function__" in vars(it))
    return found["__torch_function__"] not in _UNCHANGED


def _copy_of(stand_in: torch.Tensor) -> torch.Tensor:
    return like(stand_in, stand_in.detach().clone())
