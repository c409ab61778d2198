"""Serves a weight that is larger than the device budget by the rows that an operation takes.

The operation runs on a small table of those rows, with indices into that. So it is the resident
kernel that looks them up and sums them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..._arguments import mapped, tensors
from ..._writes import is_known, written
from ..calling import is_stand_in, run
from ..reading import check_rows, read_around, read_rows
from ..source import Source, View
from .lookups import INDEX_DTYPES

if TYPE_CHECKING:
    from ..weight import Weight

_Call = tuple[Any, dict[str, Any]]


def run_on_parts(
    func: Any,
    name: str,
    args: Any,
    kwargs: dict[str, Any],
    weights: list[Weight],
    below_autograd: bool,
) -> Any:
    """Runs a call that has such a weight, on all of that only if it must."""

    def run_on(args: Any, kwargs: dict[str, Any]) -> Any:
        stand_ins = [it for it in tensors((args, kwargs)) if is_stand_in(it)]
        return run(func, args, kwargs, stand_ins, below_autograd)

    if not is_known(func) or any(is_stand_in(it) for it in written(func, args, kwargs)):
        return run_on(args, kwargs)
    look_up = _LOOKUPS.get(name)
    if look_up is not None and (call := look_up(args, kwargs)) is not None:
        return run_on(*call)
    parts = {id(it): _part_of(it) for it in weights if _is_small_part(it)}
    result = run_on(*mapped((args, kwargs), lambda it: parts.get(id(it), it)))
    copies = {it._memlane_source for it in parts.values()}
    # A write to a view of a copy would be lost.
    if any(is_stand_in(it) and it._memlane_source in copies for it in tensors(result)):
        return run_on(args, kwargs)
    return result


def tracked_call(name: str, args: Any, kwargs: dict[str, Any]) -> _Call | None:
    """A lookup on fewer rows that autograd can record, if it would take all of them below that."""
    is_plain = kwargs.get("max_norm") is None and not kwargs.get("sparse")
    return _LOOKUPS[name](args, kwargs) if is_plain and name in _NARROWED_ABOVE else None


def _is_small_part(weight: Weight) -> bool:
    source, view = weight._memlane_source, weight._memlane_view
    size, budget = view.span * view.dtype.itemsize, source.lender.budget
    # Most of a weight that the budget could hold is better streamed.
    return source.is_oversized and size <= budget and not source.nbytes <= min(2 * size, budget)


def _part_of(weight: Weight) -> Weight:
    return _like(weight, *read_around(weight._memlane_source, weight._memlane_view))


def _like(weight: Weight, flat: torch.Tensor, view: View) -> Weight:
    source = weight._memlane_source
    part = Source.of_tensor(source.name, flat, source.lender)
    return weight._memlane_over(part, view, weight.requires_grad)


def _row_of(table: Any) -> View | None:
    """The first row of an oversized weight, if each of its rows has a range to itself."""
    if not (is_stand_in(table) and table._memlane_source.is_oversized and table.dim()):
        return None
    view = table._memlane_view
    row = view._replace(shape=view.shape[1:], strides=view.strides[1:])
    is_apart = 0 < row.span <= view.strides[0]
    return row if is_apart and view.dtype == table._memlane_source.dtype else None


def _narrowed(
    table: Any, index: Any, *, wraps: bool = False, also: int | None = None
) -> tuple[torch.Tensor, torch.Tensor, int | None] | None:
    """A table of the rows that `index` and `also` name, and both as indices into that."""
    row = _row_of(table)
    if row is None or not isinstance(index, torch.Tensor):
        return None
    if index.dtype not in INDEX_DTYPES or index.is_nested or index.layout != torch.strided:
        return None
    with torch._C._EnableTorchFunction():
        wanted = index.detach().to("cpu", torch.int64, copy=True).reshape(-1)
    count, source = table.shape[0], table._memlane_source
    check_rows(wanted, count, source.name, wraps=wraps)
    if also is not None:
        check_rows(wanted.new_tensor([also]), count, source.name, wraps=True)
        wanted = torch.cat([wanted, wanted.new_tensor([also])])
    rows, places = torch.unique(wanted % count, return_inverse=True)
    within = places[: index.numel()].view(index.shape).to(index.device, index.dtype)
    place = None if also is None else int(places[-1])
    if table.requires_grad and torch.is_grad_enabled():
        return table.index_select(0, rows.to(table.device)), within, place
    flat = read_rows(source, row.offset + rows * table.stride(0), row.span)
    view = row._replace(shape=(len(rows), *row.shape), strides=(row.span, *row.strides), offset=0)
    return _like(table, flat, view), within, place


def _embedding(args: Any, kwargs: dict[str, Any]) -> _Call | None:
    """`torch` takes the table first, and `torch.nn.functional` the indices."""
    # The ninth argument of `torch.embedding_bag` is a row too.
    if not 2 <= len(args) <= 8:
        return None
    step = 1 if args[1].dtype in INDEX_DTYPES else -1
    table, index = args[:2][::step]
    if (found := _narrowed(table, index, also=kwargs.get("padding_idx"))) is None:
        return None
    padding = {} if found[2] is None else {"padding_idx": found[2]}
    return (*found[:2][::step], *args[2:]), kwargs | padding


def _index_select(args: Any, kwargs: dict[str, Any]) -> _Call | None:
    given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    table, dim, index = (given.pop(it, None) for it in ("input", "dim", "index"))
    if table is None or dim not in (0, -table.dim()) or not (found := _narrowed(table, index)):
        return None
    return (found[0], 0, found[1]), given


def _item(args: Any, kwargs: dict[str, Any]) -> _Call | None:
    table, items = args
    first, *rest = items if isinstance(items, tuple) and items else (items,)
    if isinstance(first, list) and all(type(it) is int for it in first):
        first = torch.tensor(first, dtype=torch.int64, device="cpu")
    elif type(first).__module__ == "numpy":
        first = torch.as_tensor(first, device="cpu")
    # An index of no dimension gives a view.
    if not isinstance(first, torch.Tensor) or first.dim() == 0:
        return None
    if first.dtype == torch.bool and first.shape == table.shape[:1]:
        first = first.nonzero()[:, 0]
    found = _narrowed(table, first, wraps=True)
    return None if found is None else ((found[0], (found[1], *rest)), kwargs)


_LOOKUPS = {
    "embedding": _embedding,
    "embedding_bag": _embedding,
    "index_select": _index_select,
    "__getitem__": _item,
}
_NARROWED_ABOVE = ("embedding_bag", "__getitem__")
