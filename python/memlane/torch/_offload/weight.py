"""The tensor that stands in for an offloaded weight.

It has the weight's shape, type and device, and no memory. Each operation on it leases the bytes,
runs on an ordinary tensor, and ends the lease. So a model may use its weights from anywhere, and
gets the kernels and the bits that it would if they were resident. A view is another stand-in, so no
lease outlives its operation. A weight that stays on the device is no stand-in: see `staying/`.
Gradients and an optimizer's state have stand-ins of the same class.
"""

from __future__ import annotations

import operator
import weakref
from typing import Any

import torch
from torch.optim.optimizer import _foreach_supported_types as _OPTIMIZERS_FOREACH_TYPES
from torch.utils._foreach_utils import _foreach_supported_types as _FOREACH_TYPES

from ..._errors import InvalidError
from .._arguments import mapped, tensors
from .._attention import hidden_from_attention
from .._writes import is_known
from . import addresses, lists, tracing, tracking, views
from .calling import is_stand_in, is_wrapper, linear, reading_only, run
from .frozen import frozen_linear
from .paging import lookups, rows
from .reading import copied, read_elements
from .saving import deferring
from .saving.identity import Identity, is_seeking_ties
from .source import GRAIN, NO_MEMORY, Lender, Source, View, flattened, room_for
from .staying.exposure import left_as_they_are, source_of
from .writing import count_write, source_for

__all__ = [
    "GRAIN",
    "METADATA",
    "AttentionWeight",
    "Lender",
    "Source",
    "View",
    "Weight",
    "room_for",
]

# These need no bytes. Nor do properties, but for those in `_VIEW_PROPERTIES`.
METADATA = frozenset(
    """size dim ndimension numel nelement stride storage_offset element_size get_device
    is_floating_point is_complex is_signed is_contiguous is_conj is_neg is_inference is_same_size
    requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad _is_view
    _has_compatible_shallow_copy_type __len__ __hash__ __dir__ result_type""".split()  # noqa: SIM905
)
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_ADDRESSES = frozenset(
    """data_ptr const_data_ptr storage untyped_storage _typed_storage share_memory_
    __cuda_array_interface__""".split()  # noqa: SIM905
)
# Their results would share memory with the weight, and aren't tensors.
_ARRAYS = frozenset({"numpy", "__array__"})
_LINEAR = torch.nn.functional.linear
_TRANSPOSE, _DETACH = torch.ops.aten.t.default, torch.ops.aten.detach.default
# The commonest calls of training, which only read their weights and give no view of them.
_PLAIN_CALLS = frozenset({_LINEAR, torch.Tensor.mul, torch.Tensor.add})
_PLAIN_OPERATIONS = frozenset(
    operator.attrgetter(it)(torch.ops.aten)
    for it in """mm.default addmm.default mul.Tensor add.Tensor native_layer_norm.default
    native_layer_norm_backward.default convolution.default convolution_backward.default""".split()  # noqa: SIM905
)


class Weight(torch.Tensor):
    """An offloaded weight, or a view of one. Any operation can read it or write to it."""

    _memlane_source: Source
    _memlane_view: View
    _memlane_writes: list[int]
    """Its version counter, which its views share."""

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
        weight._memlane_writes = [0]
        view.mark(weight)
        # Nothing tells us of `ordinary.data = weight`, after which kernels would read address 0.
        with torch._C.DisableTorchFunctionSubclass():
            storage = torch.Tensor.untyped_storage(weight)
        if source.hides_address:
            torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, NO_MEMORY)
        # If that was an exposed weight, the next pass finds its elements by this.
        vars(storage)["_memlane_source"] = source
        return weight

    def _memlane_share(self, view: View, requires_grad: bool) -> Weight:
        """Another view of its elements."""
        result = Weight(self._memlane_source, view, requires_grad)
        result._memlane_writes = self._memlane_writes
        vars(result)["_memlane_base"] = vars(self).get("_memlane_base", self)
        return result

    @staticmethod
    def _memlane_over(source: Source, view: View, requires_grad: bool) -> Weight:
        """The constructor, for the modules that this one imports."""
        # A parameter is no inference tensor.
        with torch.inference_mode(False):
            return Weight(source, view, requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        name = "traced" if tracing.is_traced(self) else self._memlane_source.name
        return f"Offloaded({name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def data_ptr(self) -> int:
        if is_seeking_ties():
            view = self._memlane_view
            return Identity(self._memlane_source).data_ptr() + view.offset * view.dtype.itemsize
        return addresses.lent(self._memlane_source, self._memlane_view)

    def untyped_storage(self) -> Any:
        if tracing.is_traced(self) or tracing.is_compiler_asking():
            # It only tells which tensors share one.
            with torch._C.DisableTorchFunctionSubclass():
                return torch.Tensor.untyped_storage(self)
        return Identity(self._memlane_source) if is_seeking_ties() else super().untyped_storage()

    @tracing.only_for_the_compiler
    def __tensor_flatten__(self) -> tuple[list[str], tracing.Context]:
        return ["_memlane_ticket"], tracing.context_of(self)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: tracing.Context, shape: Any, strides: Any) -> Any:
        return tracing.rebuilt(inner["_memlane_ticket"], context, shape, strides)

    def _stable_hash_for_caching(self) -> str:
        return repr((tracing.context_of(self), self.shape, self.stride(), self.requires_grad))

    @property
    def _memlane_ticket(self) -> torch.Tensor:
        return tracing.ticket_of(self)

    def __copy__(self) -> torch.Tensor:
        copy = self.detach().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return _as_parameter_if(self, self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        copy = self._memlane_view.within(_bytes_to_pickle(self._memlane_source))
        return _as_parameter_if(self, copy).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in METADATA:
                return func(*args, **kwargs)
            if tracing.has_traced(args, kwargs):
                return tracing.call(func, args, kwargs)
            if func is _LINEAR and not kwargs and _is_simple(*args):
                if not torch.is_grad_enabled() and not torch._C._is_any_autocast_enabled():
                    return linear(*args)
                if torch.is_grad_enabled() and (result := frozen_linear(*args)) is not None:
                    return result
            if func in _PLAIN_CALLS and not kwargs and _needs_only_autograd(args):
                return func(*args)
            if name in ("__get__", "__set__", "__delete__"):
                is_read, name = name == "__get__", getattr(func.__self__, "__name__", "")
                if name == "data" and not is_read:
                    with left_as_they_are(args):
                        return (_set_data if isinstance(args[0], Weight) else func)(*args)
                if name == "_version" and is_read:
                    return args[0]._memlane_writes[0]
                if name != "data" and name not in _VIEW_PROPERTIES and name not in _ADDRESSES:
                    return func(*args, **kwargs)
            return _operate(func, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Calls from C++ come here instead."""
        if tracing.has_traced(args, kwargs):
            with torch._C.DisableTorchFunctionSubclass():
                return tracing.dispatch(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            # A step of training makes little but these calls, for each weight in each pass.
            if func is _TRANSPOSE and type(args[0]) is Weight and args[0].dim() == 2:
                return args[0]._memlane_share(args[0]._memlane_view.turned, False)
            if func is _DETACH and type(args[0]) is Weight:
                return args[0]._memlane_share(args[0]._memlane_view, False)
            is_plain = func in _PLAIN_OPERATIONS and not kwargs
            if is_plain and (result := reading_only(func, args)) is not None:
                return result
            with torch.no_grad():
                return _operate(func, func.__name__, args, kwargs or {}, below_autograd=True)


class AttentionWeight(Weight):
    """A weight of attention, whose fused kernels reach it through `__torch_dispatch__`."""

    __torch_function__ = hidden_from_attention(vars(Weight)["__torch_function__"].__func__)


_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, Weight)
# Optimizers and `clip_grad_norm_` choose their kernels by these lists.
for _listed in (_FOREACH_TYPES, _OPTIMIZERS_FOREACH_TYPES):
    _listed.extend((Weight, AttentionWeight))  # type: ignore[arg-type]


def _stays(tensor: Any) -> bool:
    return type(tensor) is Weight and tensor._memlane_source.flat is not None


def _is_simple(x: Any, weight: Any = None, bias: Any = None) -> bool:
    """Whether `linear` can take the call."""
    return (
        type(x) is torch.Tensor
        and type(weight) is Weight
        and (bias is None or type(bias) is torch.nn.Parameter or _stays(bias))
        and weight._memlane_source.table is None
        and not weight._memlane_source.is_oversized
    )


def _needs_only_autograd(args: Any) -> bool:
    is_plain = all(type(it) in _PLAIN_TYPES or not isinstance(it, torch.Tensor) for it in args)
    return is_plain and torch.is_grad_enabled() and not torch._C._is_any_autocast_enabled()


def _bytes_to_pickle(source: Source) -> torch.Tensor:
    """A copy on the CPU. Tied weights share it while a pickler holds it, and so stay tied."""

    def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

    earlier = source.pickled and source.pickled()
    # A weight that is on the device may have been written unnoticed, so its bytes are compared.
    if earlier is not None and source.flat is None:
        return bytes_of(earlier)
    storage = read_elements(source, 0, source.count).untyped_storage()
    if earlier is not None and torch.equal(bytes_of(earlier), bytes_of(storage)):
        return bytes_of(earlier)
    source.pickled = weakref.ref(storage)
    return bytes_of(storage)


def _as_parameter_if(weight: Weight, copy: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(weight, torch.nn.Parameter)
    return torch.nn.Parameter(copy, weight.requires_grad) if is_parameter else copy


def _point(weight: Weight, source: Source, view: View) -> None:
    """Gives it other elements or another layout. Its views keep theirs."""
    with torch.inference_mode(weight.is_inference()):
        torch.Tensor.data.__set__(weight, Weight(source, view, False))  # type: ignore[attr-defined]
    vars(weight).update(_memlane_source=source, _memlane_view=view)
    vars(weight).pop("_memlane_base", None)
    source.lender.was_written |= source.is_weight


def _set_data(weight: Weight, data: torch.Tensor) -> None:
    source = weight._memlane_source
    if not isinstance(data, torch.Tensor):
        raise TypeError(f"a tensor's data must be a tensor, not a {type(data).__name__}")
    if data.device != weight.device:
        raise InvalidError(
            f"{source.name} is offloaded to run on {weight.device}, so it can't move to "
            f"{data.device}; `memlane.torch.handle(model).undo(device)` moves a model"
        )
    if isinstance(data, Weight) and data._memlane_source.lender is source.lender:
        # `Module.to` does this even if nothing changes.
        if (data._memlane_source, data._memlane_view) != (source, weight._memlane_view):
            _point(weight, data._memlane_source, data._memlane_view)
        return
    if isinstance(data, Weight):
        data = data._memlane_view.within(copied(data._memlane_source))
    if data.layout != torch.strided or data.is_quantized or is_wrapper(data):
        source.refuse("only a dense, ordinary tensor can be its data")
    if weight.requires_grad and not (data.is_floating_point() or data.is_complex()):
        raise RuntimeError(f"{source.name} requires a gradient, so its data can't be {data.dtype}")
    flat, view = flattened(data)
    _point(weight, source_for(flat, source), view)


def _reshape_in_place(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Weight:
    weight: Weight = args[0]
    source, view = weight._memlane_source, weight._memlane_view
    if name == "set_":
        if len(args) > 2 or kwargs or not all(isinstance(it, torch.Tensor) for it in args):
            source.refuse("it has no address")
        _set_data(weight, args[1] if args[1:] else views.without_elements(weight))
    else:
        like = views.on_meta(source, view, weight.requires_grad)
        size = like.untyped_storage().nbytes()
        func(like, *mapped(args[1:], lambda it: torch.empty(it.shape, device="meta")), **kwargs)
        if (View.of(like).offset + View.of(like).span) * like.itemsize <= size:
            _point(weight, source, View.of(like))
        else:
            _set_data(weight, func(view.within(copied(source)), *args[1:], **kwargs))
    count_write(weight)
    return weight


def _without_bytes(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], below_autograd: bool
) -> Any:
    """The result of a call on a weight, or `None` if that takes its elements."""
    weight: Weight = args[0]
    source, view = weight._memlane_source, weight._memlane_view
    if name == "data":
        return Weight(source, view, False)
    if name == "_to_copy":
        return tracking.cast_when_used(weight, kwargs)
    # Autograd may save a view that is made now, and only its own share their base's version.
    may_be_saved = torch.is_grad_enabled() and not below_autograd
    if name == "detach":
        return func(weight) if may_be_saved else weight._memlane_share(view, False)
    if name in views.CONVERSIONS:
        return weight if views.changes_nothing(func, args, kwargs) else None
    if name in ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"):
        return func(views.without_elements(weight), *args[1:], **kwargs)
    if name == "set_" or name in views.RESHAPES_IN_PLACE:
        return _reshape_in_place(func, name, args, kwargs)
    requires_grad = weight.requires_grad and not below_autograd
    if name not in views.VIEWS or (requires_grad and may_be_saved):
        return None
    if (
        name == "transpose"
        and not (kwargs or may_be_saved)
        and all(type(it) is int for it in args[1:])
    ):
        # A mixture does this to each table at every token.
        modes = requires_grad, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return weight._memlane_share(*views.transposed(view, args[1:], modes))
    like = views.on_meta(source, view, requires_grad)
    if (likes := views.viewed(func, name, like, args, kwargs)) is not None and may_be_saved:
        return func(*args, **kwargs)
    return mapped(
        likes,
        lambda it: weight if it is like else weight._memlane_share(View.of(it), it.requires_grad),
    )


def _operate(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], below_autograd: bool = False
) -> Any:
    inputs, name = tensors((args, kwargs)), name.partition(".")[0]
    with left_as_they_are(inputs):
        if weights := [tensor for tensor in inputs if isinstance(tensor, Weight)]:
            return _on_weights(func, name, args, kwargs, inputs, weights, below_autograd)
        if not any(map(source_of, inputs)):
            raise InvalidError(f"{name} got an offloaded weight inside an argument that hides it")
        # Another thread has exposed it since PyTorch looked.
        return func(*args, **kwargs)


def _on_weights(
    func: Any,
    name: str,
    args: Any,
    kwargs: dict[str, Any],
    inputs: list[torch.Tensor],
    weights: list[Weight],
    below_autograd: bool,
) -> Any:
    source = weights[0]._memlane_source
    is_method = bool(args) and args[0] is weights[0] and is_known(func)
    if (
        is_method
        and (result := _without_bytes(func, name, args, kwargs, below_autograd)) is not None
    ):
        return result
    if name == "detach":
        return weights[0]._memlane_share(weights[0]._memlane_view, False)
    if name in _ADDRESSES or name == "set_" or (name == "__dlpack__" and not kwargs.get("copy")):
        source.refuse("it has no address")
    if func in (torch.autograd.grad, torch.Tensor.backward) and any(
        map(is_stand_in, tensors(args))
    ):
        return tracking.differentiate(func, args, kwargs)
    if name in _ARRAYS:
        array = func(weights[0].detach().clone(), *args[1:], **kwargs)
        array.flags.writeable = False
        return array
    if name in ("to", "type_as") and len(args) > 1 and args[1] is weights[-1]:
        with torch._C._EnableTorchFunction():
            return func(args[0], views.without_elements(args[1]), *args[2:], **kwargs)
    if lists.is_separable(name, args):
        with torch._C._EnableTorchFunction():
            return lists.one_by_one(func, name, args, kwargs)
    if deferring.is_on() and (later := deferring.deferred(func, name, args, kwargs, weights)):
        return Weight(*later, False)
    if not below_autograd and tracking.is_tracked(func, inputs):
        if source.is_oversized and (call := rows.tracked_call(name, args, kwargs)):
            args, kwargs = call
        return tracking.call(func, name, args, kwargs, tensors((args, kwargs)))
    if len(weights) == 1 and source.table is not None and source.flat is None:
        result = lookups.run_on_rows(func, name, args, kwargs, weights[0], below_autograd)
        if result is not NotImplemented:
            return result
    if any(it._memlane_source.is_oversized for it in weights):
        return rows.run_on_parts(func, name, args, kwargs, weights, below_autograd)
    return run(func, args, kwargs, weights, below_autograd)
