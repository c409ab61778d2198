"""How `torch.compile` sees a stand-in.

Compiled code gets a *ticket* in its place: a tiny tensor whose address names the weight. Before
each operation it calls one of ours, which gives a copy of the weight, or of the rows that are
wanted. The copy is the compiler's own memory, which it may keep and reuse as it likes.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ..._errors import InvalidError
from .._arguments import mapped, tensors
from .paging import lookups
from .paging.pager import rows_with_no_cache
from .reading import copied, leased
from .source import Source, View

_COMPILER = tuple(
    f"torch.{it}"
    for it in "_dynamo _functorch _guards _higher_order_ops _inductor _subclasses fx".split()  # noqa: SIM905
)
# Until something has been traced, no call needs to look for such stand-ins.
_BEGUN = threading.Event()
_TRACED = "_memlane_traced"
_SOURCES: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()


class Context(NamedTuple):
    """What compiled code depends on besides a shape. Weights that agree in it share their code."""

    stored_as: torch.dtype
    length: int
    rows: int
    """Zero unless it is a table."""
    dtype: torch.dtype
    offset: int
    kind: Any


def is_compiler_asking() -> bool:
    """Whether the caller's caller is a part of `torch.compile`."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") == "torch.utils._python_dispatch":
        frame = frame.f_back
    # Code that PyTorch has generated has no module.
    return bool(frame.f_globals.get("__name__", "torch.fx").startswith(_COMPILER))


class only_for_the_compiler:
    """Other libraries would take a tensor with this method for the sum of its tickets."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if not is_compiler_asking():
            raise AttributeError(self._method.__name__)
        return self._method.__get__(instance, owner)


def context_of(weight: Any) -> Context:
    if is_traced(weight):
        context: Context = vars(weight)[_TRACED][1]
        return context
    source, view = weight._memlane_source, weight._memlane_view
    rows = 0 if source.table is None else source.table.rows
    return Context(source.dtype, source.count, rows, view.dtype, view.offset, type(weight))


def ticket_of(weight: Any) -> torch.Tensor:
    if is_traced(weight):
        ticket: torch.Tensor = vars(weight)[_TRACED][0]
        return ticket
    source: Source = weight._memlane_source
    if source.ticket is None:
        with _disable_current_modes(), torch.inference_mode(False):
            source.ticket = torch.empty(1, dtype=torch.uint8, device=source.lender.device)
        _SOURCES[source.ticket.data_ptr()] = source
    return source.ticket


def _source_of(ticket: torch.Tensor) -> Source:
    source = _SOURCES.get(ticket.data_ptr())
    if source is None:
        raise InvalidError(
            "compiled code has copied an offloaded weight as it would an input; reach the weight "
            "through its module"
        )
    return source


def rebuilt(ticket: torch.Tensor, context: Context, shape: Any, strides: Any) -> Any:
    view = View(context.dtype, shape, strides, context.offset)
    if is_fake(ticket) or ticket.is_meta:
        _BEGUN.set()
        return _traced(ticket, context, view)
    return context.kind(_source_of(ticket), view, False)


def _traced(ticket: torch.Tensor, context: Context, view: View) -> torch.Tensor:
    """A stand-in while code is compiled. It has no source, but must have the real one's class."""
    traced: torch.Tensor = torch.Tensor._make_wrapper_subclass(
        context.kind, view.shape, view.strides, view.offset, dtype=view.dtype, device=ticket.device
    )
    vars(traced)[_TRACED] = ticket, context._replace(dtype=view.dtype, offset=view.offset)
    return traced


def is_traced(tensor: torch.Tensor) -> bool:
    return _TRACED in vars(tensor)


def has_traced(args: Any, kwargs: dict[str, Any] | None) -> bool:
    return _BEGUN.is_set() and any(map(is_traced, tensors((args, kwargs))))


def dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A view is another stand-in, so that a weight is fetched just before it is used."""
    # Under inference mode, calls like `linear` and `reshape` come here whole.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    name, inputs = func.__name__.partition(".")[0], tensors((args, kwargs))
    given = dict(zip((it.name for it in func._schema.arguments), args, strict=False)) | kwargs
    for argument in (it for it in func._schema.arguments if it.is_write):
        if any(map(is_traced, tensors(given.get(argument.name)))):
            raise InvalidError(f"compiled code can't write to an offloaded weight, as {name} does")
    if func.is_view and len(inputs) == 1:
        return _viewed(func, args, kwargs)
    weights = list(filter(is_traced, inputs))
    call = _narrowed(weights[0], name, args, kwargs) if len(weights) == 1 else None
    args, kwargs = call or _fetched((args, kwargs))
    return func(*args, **kwargs)


def _viewed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    ticket, context = vars(args[0])[_TRACED]
    with _disable_current_modes():
        flat = torch.empty(context.length, dtype=context.stored_as, device="meta")
        likes = func(View.of(args[0]).within(flat), *args[1:], **kwargs)
    return mapped(likes, lambda it: _traced(ticket, context, View.of(it)))


def _narrowed(
    table: torch.Tensor, name: str, args: Any, kwargs: dict[str, Any]
) -> lookups.Call | None:
    (ticket, (dtype, length, rows, *_)), view = vars(table)[_TRACED], View.of(table)
    if not rows or view.dtype != dtype or not lookups.is_in_rows(view, rows, length):
        return None

    # Ours does all the work on the indices. More operations around it would change what the
    # compiler fuses, and so where it rounds.
    def narrow(indices: torch.Tensor, choice: lookups.Choice) -> tuple[torch.Tensor, torch.Tensor]:
        flat, places = torch.ops.memlane.rows(ticket, indices, rows, length, dtype, *choice)
        return _within(lookups.with_rows(view, places.numel()), flat), places

    return lookups.narrowed_call(name, args, kwargs, table, narrow)


def _within(view: View, flat: torch.Tensor) -> torch.Tensor:
    flat = flat if flat.dtype == view.dtype else flat.view(view.dtype)
    return flat.as_strided(view.shape, view.strides, view.offset)


def _fetched(value: Any) -> Any:
    def fetched(tensor: torch.Tensor) -> torch.Tensor:
        if not is_traced(tensor):
            return tensor
        ticket, (dtype, length, *_) = vars(tensor)[_TRACED]
        flat = torch.ops.memlane.fetch(ticket, length, dtype)
        return _within(View.of(tensor), flat)

    return mapped(value, fetched)


def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A user's Triton kernel is no operator, and so never comes to `dispatch`."""
    if getattr(func, "__name__", "").startswith("triton_kernel_wrapper"):
        args, kwargs = _fetched((args, kwargs))
    return func(*args, **kwargs)


def _fetch(ticket: torch.Tensor, length: int, dtype: torch.dtype) -> torch.Tensor:
    source = _source_of(ticket)
    if source.table is None or source.flat is not None:
        return copied(source)
    # The pager makes room for a whole table.
    return leased([source])[source].clone()


def _rows(
    ticket: torch.Tensor, indices: torch.Tensor, rows: int, length: int, _: Any, *choice: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    source, how = _source_of(ticket), lookups.Choice(*choice)
    wanted, places = how.of(indices, rows)
    if source.table is None or source.flat is not None:
        return rows_with_no_cache(source, wanted, rows, how.tokens > 0), places
    return source.lender.pager.gather(source, wanted, how.tokens > 0), places


def _fetched_shape(ticket: torch.Tensor, length: int, dtype: torch.dtype) -> torch.Tensor:
    return ticket.new_empty(length, dtype=dtype)


def _rows_shape(
    ticket: torch.Tensor, indices: torch.Tensor, rows: int, length: int, dtype: Any, *choice: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = lookups.Choice(*choice).tokens
    places = indices.new_empty((torch.sym_min(tokens, rows),) if tokens else indices.shape)
    return ticket.new_empty(places.numel() * (length // rows), dtype=dtype), places


_LIBRARY = torch.library.Library("memlane", "FRAGMENT")
_LIBRARY.define("fetch(Tensor ticket, int length, ScalarType dtype) -> Tensor")
_LIBRARY.define(
    "rows(Tensor ticket, Tensor indices, int rows, int length, ScalarType dtype,"
    " SymInt tokens, bool wraps) -> (Tensor, Tensor)"
)
for _name, _real, _shape in (("fetch", _fetch, _fetched_shape), ("rows", _rows, _rows_shape)):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"memlane::{_name}", _shape, lib=_LIBRARY)
