"""The tensor that stands in for an offloaded weight.

It has the weight's shape, type and device, and no memory. Each operation on it leases the bytes,
runs on an ordinary tensor, and ends the lease. So a model may use its weights from anywhere, and
gets the kernels and the bits that it would if they were resident. A view is another stand-in, so no
lease outlives its operation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.dlpack import from_dlpack

from .._errors import InvalidError
from .._native import Buffer, Weights
from ._devices import current_stream


@dataclass(eq=False)
class Source:
    """One weight's bytes in a store."""

    name: str
    buffer: Buffer | None
    """`None` once the offload is undone."""
    stored_as: torch.dtype
    used_as: torch.dtype
    device: torch.device
    weights: Weights | None

    def refuse(self, why: str) -> NoReturn:
        raise InvalidError(f"{self.name} is offloaded, so {why}; undo the offload first")


class View(NamedTuple):
    """How a tensor lies in its weight's bytes, once those have the type that the model uses."""

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> View:
        return View(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


# These need no bytes. Nor do properties, but for those in `_VIEW_PROPERTIES`.
_METADATA = frozenset(
    """size dim ndimension numel nelement stride storage_offset element_size get_device
    is_floating_point is_complex is_signed is_contiguous is_conj is_neg is_inference is_same_size
    requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad _is_view
    _has_compatible_shallow_copy_type __len__ __hash__ __dir__ result_type""".split()  # noqa: SIM905
)
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_ADDRESSES = frozenset(
    {"data_ptr", "storage", "untyped_storage", "_typed_storage", "__cuda_array_interface__"}
)
# Their results share memory with a tensor, and aren't tensors.
_EXPORTS = frozenset({"numpy", "__array__", "__dlpack__"})
_IN_PLACE = frozenset(
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
) | {"__setitem__"}
_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_NO_GRADIENTS = "no gradient can reach it or pass through it"


class Weight(torch.Tensor):
    """An offloaded weight, or a view of one. It can be read by any operation, and not written."""

    _memlane_source: Source
    _memlane_view: View

    @staticmethod
    def __new__(cls, source: Source, view: View, requires_grad: bool) -> Weight:
        weight: Weight = torch.Tensor._make_wrapper_subclass(
            cls,
            view.shape,
            view.strides,
            view.offset,
            dtype=view.dtype,
            device=source.device,
            requires_grad=requires_grad,
        )
        weight._memlane_source, weight._memlane_view = source, view
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        source, view = self._memlane_source, self._memlane_view
        return f"Offloaded({source.name}, shape={tuple(view.shape)}, dtype={view.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().to("cpu", copy=True).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA:
                return func(*args, **kwargs)
            if name in ("__get__", "__set__", "__delete__"):
                is_read, name = name == "__get__", getattr(func.__self__, "__name__", "")
                if name == "data" and not is_read:
                    return _replace(*args)
                if name != "data" and name not in _VIEW_PROPERTIES and name not in _ADDRESSES:
                    return func(*args, **kwargs)
            return _operate(func, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Calls from C++ come here instead."""
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            return _operate(func, func.__name__, args, kwargs or {}, below_autograd=True)


def _replace(weight: Weight, data: torch.Tensor) -> None:
    # `Module.to` does this even if nothing changes.
    if not isinstance(weight, Weight):
        data._memlane_source.refuse("it can't be another tensor's data")
    if data is not weight:
        weight._memlane_source.refuse("it can't be moved, converted or replaced")


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value`, with every tensor in it changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        items = {key: _mapped(item, change) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in value) else items
    if isinstance(value, list | tuple):
        changed = [_mapped(item, change) for item in value]
        if any(new is not old for new, old in zip(changed, value, strict=True)):
            return getattr(value, "_make", type(value))(changed)
    return value


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _mapped(value, lambda tensor: (found.append(tensor), tensor)[1])  # type: ignore[func-returns-value]
    return found


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments that a call writes to, as far as its name and options tell."""
    name = name.partition(".")[0]
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        return args[0] if args else kwargs.get("tensor")
    if kwargs.get("inplace"):
        return args[:1]
    return args if kwargs.get("max_norm") is not None else kwargs.get("out")


def _operate(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], below_autograd: bool = False
) -> Any:
    inputs = _tensors((args, kwargs))
    weights = [tensor for tensor in inputs if isinstance(tensor, Weight)]
    if not weights:
        raise InvalidError(f"{name} got an offloaded weight inside an argument that hides it")
    source = weights[0]._memlane_source
    if name in ("data", "detach", "detach.default"):
        return Weight(source, weights[0]._memlane_view, False)
    if name in _ADDRESSES:
        source.refuse("it has no address")
    if func in _GRADIENTS:
        source.refuse(_NO_GRADIENTS)
    if name in _EXPORTS:
        return func(weights[0].detach().clone(), *args[1:], **kwargs)
    for tensor in _tensors(_written(name, args, kwargs)):
        if isinstance(tensor, Weight):
            tensor._memlane_source.refuse("it can't be written to")

    anchors = [tensor for tensor in inputs if tensor.requires_grad and torch.is_grad_enabled()]
    with torch.no_grad():
        result = _run(func, args, kwargs, weights, below_autograd)
    if not anchors:
        return result

    def tie_to_graph(output: torch.Tensor) -> torch.Tensor:
        is_exact = not (output.is_floating_point() or output.is_complex())
        if is_exact or isinstance(output, Weight):
            return output
        return _NoGradient.apply([output], source, *anchors)  # type: ignore[no-any-return]

    return _mapped(result, tie_to_graph)


def _run(
    func: Any, args: Any, kwargs: dict[str, Any], weights: list[Weight], below_autograd: bool
) -> Any:
    if torch.is_inference_mode_enabled():
        # A parameter is no inference tensor, and some operations choose their kernel by that.
        with torch.inference_mode(False):
            real = _lease(weights, below_autograd)
    else:
        real = _lease(weights, below_autograd)
    args, kwargs = _mapped((args, kwargs), lambda tensor: real.get(id(tensor), tensor))
    result = func(*args, **kwargs)

    by_address = {}
    for weight in weights:
        tensor = real[id(weight)]
        if tensor._version > 0:
            weight._memlane_source.refuse("it can't be written to")
        by_address[tensor.untyped_storage().data_ptr()] = weight

    def let_go(output: torch.Tensor) -> torch.Tensor:
        if type(output) is not torch.Tensor or output.layout != torch.strided:
            return output
        weight = by_address.get(output.untyped_storage().data_ptr())
        if weight is None:
            return output
        if output is real[id(weight)]:
            return weight
        if output.is_conj() or output.is_neg():
            return output.clone()
        return Weight(weight._memlane_source, View.of(output), output.requires_grad)

    return _mapped(result, let_go)


def _lease(weights: list[Weight], below_autograd: bool) -> dict[int, torch.Tensor]:
    """An ordinary tensor for each stand-in, by its id. They hold the leases."""
    # One call for each store, so that threads can't each hold a part of what they need.
    by_store: dict[Weights, dict[Source, Buffer]] = {}
    for weight in weights:
        source = weight._memlane_source
        if source.weights is None or source.buffer is None:
            raise InvalidError(f"the offload of {source.name} was undone; take it from the model")
        by_store.setdefault(source.weights, {})[source] = source.buffer

    flat = {}
    for store, buffers in by_store.items():
        capsules = store.lease(buffers.values(), current_stream(next(iter(buffers)).device))
        for source, capsule in zip(buffers, capsules, strict=True):
            flat[source] = from_dlpack(capsule).view(source.stored_as).to(source.used_as)

    real = {}
    for weight in weights:
        dtype, shape, strides, offset = weight._memlane_view
        tensor = flat[weight._memlane_source].view(dtype).as_strided(shape, strides, offset)
        # `matmul` chooses its kernel by this too.
        real[id(weight)] = tensor.requires_grad_(weight.requires_grad and not below_autograd)
    return real


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, keeping no weight, and fails the backward one."""

    @staticmethod
    def forward(ctx: Any, output: list[torch.Tensor], source: Source, *_: torch.Tensor) -> Any:
        # In a list it is no input, so autograd doesn't make a view of it.
        ctx.source = source
        return output[0]

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Any:
        ctx.source.refuse(_NO_GRADIENTS)
