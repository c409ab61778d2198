"""The tensor that stands in for an offloaded weight.

It has the weight's shape, type and device, and no memory. Each operation on it leases the bytes,
runs on an ordinary tensor, and ends the lease. So a model may use its weights from anywhere, and
gets the kernels and the bits that it would if they were resident. A view is another stand-in, so no
lease outlives its operation.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.dlpack import from_dlpack

from ..._errors import InvalidError
from ..._native import Buffer, Weights
from .._arguments import mapped, tensors
from .._attention import hidden_from_attention
from .._devices import current_stream
from .._writes import is_known, written

# What a store rounds each buffer up to.
GRAIN = 512


def room_for(nbytes: int) -> int:
    return -(-nbytes // GRAIN) * GRAIN


@dataclass(eq=False)
class Lender:
    """What the weights of one offload share."""

    weights: Weights | None
    """`None` once the offload is undone."""
    device: torch.device
    budget: int
    has_warned: bool = False


@dataclass(eq=False)
class Source:
    """One weight's bytes in a store."""

    name: str
    buffer: Buffer | None
    """`None` once the offload is undone."""
    stored_as: torch.dtype
    used_as: torch.dtype
    lender: Lender

    def refuse(self, why: str) -> NoReturn:
        raise InvalidError(f"{self.name} is offloaded, so {why}; undo the offload first")


class View(NamedTuple):
    """How a tensor lies in its weight's bytes, once those have the type that the model uses."""

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0
    is_conj: bool = False
    is_neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> View:
        place = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return View(tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())

    def mark(self, tensor: torch.Tensor) -> None:
        if self.is_conj or self.is_neg:
            torch._C._set_conj(tensor, self.is_conj)
            torch._C._set_neg(tensor, self.is_neg)


# These need no bytes. Nor do properties, but for those in `_VIEW_PROPERTIES`.
METADATA = frozenset(
    """size dim ndimension numel nelement stride storage_offset element_size get_device
    is_floating_point is_complex is_signed is_contiguous is_conj is_neg is_inference is_same_size
    requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad _is_view
    _has_compatible_shallow_copy_type __len__ __hash__ __dir__ result_type""".split()  # noqa: SIM905
)
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_ADDRESSES = frozenset(
    {"data_ptr", "storage", "untyped_storage", "_typed_storage", "__cuda_array_interface__"}
)
# Their results would share memory with the weight, and aren't tensors.
_ARRAYS = frozenset({"numpy", "__array__"})
_WRAPPER = torch._C.DispatchKey.Python
_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_NO_GRADIENTS = "no gradient can reach it or pass through it"
_NO_WRITES = "it can't be written to"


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
            device=source.lender.device,
            requires_grad=requires_grad,
        )
        weight._memlane_source, weight._memlane_view = source, view
        view.mark(weight)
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
            if name in METADATA:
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


class AttentionWeight(Weight):
    """A weight of attention, whose fused kernels reach it through `__torch_dispatch__`."""

    __torch_function__ = hidden_from_attention(vars(Weight)["__torch_function__"].__func__)


def _replace(weight: Weight, data: torch.Tensor) -> None:
    # `Module.to` does this even if nothing changes.
    if not isinstance(weight, Weight):
        data._memlane_source.refuse("it can't be another tensor's data")
    if data is not weight:
        weight._memlane_source.refuse("it can't be moved, converted or replaced")


def _operate(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], below_autograd: bool = False
) -> Any:
    inputs, name = tensors((args, kwargs)), name.partition(".")[0]
    weights = [tensor for tensor in inputs if isinstance(tensor, Weight)]
    if not weights:
        raise InvalidError(f"{name} got an offloaded weight inside an argument that hides it")
    source = weights[0]._memlane_source
    if name in ("data", "detach"):
        return Weight(source, weights[0]._memlane_view, False)
    if name in _ADDRESSES or name == "set_" or (name == "__dlpack__" and not kwargs.get("copy")):
        source.refuse("it has no address")
    if func in _GRADIENTS:
        source.refuse(_NO_GRADIENTS)
    if name in _ARRAYS:
        array = func(weights[0].detach().clone(), *args[1:], **kwargs)
        array.flags.writeable = False
        return array
    changed = written(func, args, kwargs)
    for tensor in changed:
        if isinstance(tensor, Weight):
            tensor._memlane_source.refuse(_NO_WRITES)

    anchors = [tensor for tensor in inputs if tensor.requires_grad and torch.is_grad_enabled()]
    if not anchors:
        return _run(func, args, kwargs, weights, below_autograd)
    # Kernels are chosen by the mode too. But a tensor that is changed would keep its graph, and
    # that graph the weight.
    is_tracked = not changed
    with torch.set_grad_enabled(is_tracked):
        result = _run(func, args, kwargs, weights, below_autograd)

    def tie_to_graph(output: torch.Tensor) -> torch.Tensor:
        is_exact = not (output.is_floating_point() or output.is_complex())
        if is_exact or isinstance(output, Weight) or (is_tracked and not output.requires_grad):
            return output
        output = output.detach() if is_tracked else output
        return _NoGradient.apply([output], source, *anchors)  # type: ignore[no-any-return]

    # An assignment to elements returns nothing, and has passed the weight on all the same.
    mapped(changed if result is None else (), tie_to_graph)
    return mapped(result, tie_to_graph)


def _run(
    func: Any, args: Any, kwargs: dict[str, Any], weights: list[Weight], below_autograd: bool
) -> Any:
    if torch.is_inference_mode_enabled():
        # A parameter is no inference tensor, and some operations choose their kernel by that.
        with torch.inference_mode(False):
            flat, real = _lease(weights, below_autograd, is_known(func))
    else:
        flat, real = _lease(weights, below_autograd, is_known(func))
    args, kwargs = mapped((args, kwargs), lambda tensor: real.get(id(tensor), tensor))
    try:
        if below_autograd:
            result = func(*args, **kwargs)
        else:
            # The other arguments' classes get their turn, as they would beside a resident weight.
            with torch._C._EnableTorchFunction():
                result = func(*args, **kwargs)
    finally:
        # Autocast would keep each weight's cast, and through its graph the lease. The cache stays
        # on during the call, since it decides whether a cast requires a gradient.
        if torch._C._is_any_autocast_enabled() and any(it.requires_grad for it in real.values()):
            torch.clear_autocast_cache()

    for source, (leased, lent) in flat.items():
        if lent is not leased and not torch.equal(lent.view(torch.uint8), leased.view(torch.uint8)):
            source.refuse(_NO_WRITES)
    by_address = {real[id(it)].untyped_storage().data_ptr(): it for it in weights}
    same = {id(real[id(it)]): it for it in weights}

    def let_go(output: torch.Tensor) -> torch.Tensor:
        if type(output) is not torch.Tensor and torch._C._dispatch_keys(output).has(_WRAPPER):
            return output
        if output.layout != torch.strided:
            # A sparse tensor may have been made around the weight's memory.
            return output.clone()
        weight = by_address.get(output.untyped_storage().data_ptr())
        if weight is None:
            return output
        if id(output) in same:
            return same[id(output)]
        return Weight(weight._memlane_source, View.of(output), output.requires_grad)

    return mapped(result, let_go)


def _lease(
    weights: list[Weight], below_autograd: bool, is_trusted: bool
) -> tuple[dict[Source, tuple[torch.Tensor, torch.Tensor]], dict[int, torch.Tensor]]:
    """Each weight's elements as leased and as lent, and a tensor for each stand-in, by its id.

    A function that isn't trusted to declare its writes is lent a copy.
    """
    by_lender: dict[Lender, dict[Source, Buffer]] = {}
    for weight in weights:
        source = weight._memlane_source
        if source.buffer is None:
            raise InvalidError(f"the offload of {source.name} was undone; take it from the model")
        by_lender.setdefault(source.lender, {})[source] = source.buffer

    flat = {}
    for lender, buffers in by_lender.items():
        for source, data in _bytes_of(lender, buffers).items():
            leased = data.view(source.stored_as).to(source.used_as)
            flat[source] = leased, leased if is_trusted else leased.clone()

    real = {}
    for weight in weights:
        view = weight._memlane_view
        elements = flat[weight._memlane_source][1].view(view.dtype)
        # `matmul` chooses its kernel by whether a view of the weight requires a gradient, which
        # views take from their base.
        tensor = elements.as_strided(view.shape, view.strides, view.offset).detach()
        view.mark(tensor)
        real[id(weight)] = tensor.requires_grad_(weight.requires_grad and not below_autograd)
    return flat, real


def _bytes_of(lender: Lender, buffers: dict[Source, Buffer]) -> dict[Source, torch.Tensor]:
    """The tensors hold the leases."""
    assert lender.weights is not None
    stream, found = current_stream(lender.device), {}
    while len(buffers) > 1 and sum(room_for(it.nbytes) for it in buffers.values()) > lender.budget:
        source = min(buffers, key=lambda it: buffers[it].nbytes)
        if not lender.has_warned:
            lender.has_warned = True
            logging.getLogger("memlane").warning(
                "an operation takes %s and other weights, which don't fit the device budget "
                "together; it gets copies of the smallest, outside the budget",
                source.name,
            )
        found[source] = from_dlpack(
            lender.weights.lease([buffers.pop(source)], stream).pop()
        ).clone()
    # One call, so that threads can't each hold a part of what they need.
    capsules = lender.weights.lease(buffers.values(), stream)
    return found | dict(zip(buffers, map(from_dlpack, capsules), strict=True))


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
