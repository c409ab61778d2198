"""Knows the operations that take only some rows of a table, and runs them on just those.

The operation runs on a small table of those rows, in their order, with indices into that. So it is
the resident kernel that does the work. Nothing here waits for the device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..._arguments import mapped, tensors
from ..._writes import is_known, written
from ..calling import is_stand_in
from ..reading import capture_of, check_rows
from ..source import View

if TYPE_CHECKING:
    from ..weight import Weight

Call = tuple[Any, dict[str, Any]]
# Gives the table with only the rows that some indices choose, and the indices into that.
Narrow = Callable[[torch.Tensor, "Choice"], tuple[torch.Tensor, torch.Tensor]]

INDEX_DTYPES = (torch.int64, torch.int32)
_GROUPED = frozenset({"_grouped_mm", "grouped_mm", "grouped_mm_fallback"})
_PRODUCTS = frozenset({"linear", "matmul", "__matmul__", "mm"})
# With so many choices for each expert, nearly all are taken, and streaming them whole is faster.
_CHOICES_FOR_ALL = 4


class Choice(NamedTuple):
    """How a call's indices choose rows."""

    tokens: int
    """Unless it is zero, the indices are the ends of each row's group among so many tokens."""
    wraps: bool
    """Whether negative ones count from the end."""

    def of(self, indices: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows, with -1 for a group that only fills up, and the indices into those."""
        if 0 < self.tokens <= rows:
            # Each token's row. One that comes again ends where it did before, and so is empty.
            tokens = torch.arange(self.tokens, dtype=indices.dtype, device=indices.device)
            used = torch.searchsorted(indices[:-1], tokens, right=True)
            return used, indices[used]
        if self.tokens:
            used = used_experts(torch.diff(indices, prepend=indices.new_zeros(1)), self.tokens)
            # Such a group ends where the last does, and so is empty.
            return used, indices[used]
        flat = indices.reshape(-1)
        flat = torch.where(flat < 0, flat + rows, flat) if self.wraps else flat
        places = torch.arange(len(flat), dtype=flat.dtype, device=flat.device)
        return flat, places.view(indices.shape)


def takes_few(choices: int, experts: int) -> bool:
    return 0 < choices < _CHOICES_FOR_ALL * experts


def used_experts(is_used: torch.Tensor, choices: int) -> torch.Tensor:
    """Their numbers in order, and then -1 up to a length that doesn't depend on the values."""
    return torch.nonzero_static(is_used, size=min(choices, len(is_used)), fill_value=-1).view(-1)


def is_in_rows(view: View, rows: int, count: int) -> bool:
    """Whether each index of its first dimension lies in that row of a table of `count` elements."""
    if not view.shape or view.shape[0] != rows or view.strides[0] != count // rows:
        return False
    row = view._replace(shape=view.shape[1:], strides=view.strides[1:])
    return view.offset + row.span <= count // rows


def with_rows(view: View, count: int) -> View:
    return view._replace(shape=(count, *view.shape[1:]))


def narrowed_call(
    name: str, args: Any, kwargs: dict[str, Any], table: Any, narrow: Narrow
) -> Call | None:
    """The same call on fewer rows of `table`, which `is_in_rows`, or `None` if it takes all."""
    if name in _GROUPED:
        ends = kwargs.get("offs", args[2] if len(args) > 2 else None)
        is_plain = len(tensors((args, kwargs))) == 3 and args[0].dim() == 2 and table.dim() == 3
        if ends is None or not is_plain or args[1] is not table:
            return None
        if not takes_few(args[0].shape[0], table.shape[0]):
            return None
        indices, choice = ends, Choice(args[0].shape[0], False)
    elif (indices := indices_of(name, args, kwargs, table)) is not None:
        choice = Choice(0, name in ("__getitem__", "index"))
        if name == "embedding":
            # The other arguments concern only gradients, and name rows.
            args, kwargs = args[:2], {}
    else:
        return None
    new = dict(zip((id(table), id(indices)), narrow(indices, choice), strict=True))
    call: Call = mapped((args, kwargs), lambda it: new.get(id(it), it))
    return call


def indices_of(name: str, args: Any, kwargs: dict[str, Any], table: Any) -> torch.Tensor | None:
    """Those of a call that gives the rows which they name."""
    found = None
    if name == "embedding" and len(args) >= 2 and kwargs.get("max_norm") is None:
        # `torch` takes the table first, and `torch.nn.functional` the indices.
        found = args[1] if args[0] is table else args[0]
    elif name == "index_select" and len(args) == 3 and args[0] is table and args[1] == 0:
        found = args[2]
    elif name in ("__getitem__", "index") and args[0] is table:
        is_one = isinstance(args[1], list | tuple) and len(args[1]) == 1
        found = args[1][0] if is_one else args[1]
    if not isinstance(found, torch.Tensor) or found.dtype not in INDEX_DTYPES or found.is_nested:
        return None
    return found if found.dim() and found.numel() and found.layout == torch.strided else None


def run_on_rows(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], weight: Weight, below_autograd: bool
) -> Any:
    """Runs a call whose only weight is a table. It gives `NotImplemented` if that takes it all."""
    source, view = weight._memlane_source, weight._memlane_view
    if (table := source.table) is None:
        return NotImplemented
    rows, gather = table.rows, source.lender.pager.gather
    is_reading = (is_known(func) or name in _GROUPED) and not any(
        is_stand_in(it) for it in written(func, args, kwargs)
    )
    if not is_reading or view.dtype != source.dtype:
        return NotImplemented

    def part(flat: torch.Tensor, view: View) -> torch.Tensor:
        with torch.inference_mode(False):
            return view.within(flat).requires_grad_(weight.requires_grad and not below_autograd)

    def narrow(given: torch.Tensor, choice: Choice) -> tuple[torch.Tensor, torch.Tensor]:
        (indices, places), skips = choice.of(given, rows), choice.tokens > 0
        if not skips and weight.dim() == 2 and capture_of(source.lender) is None:
            # A user's tokens are checked before anything is worked out from them.
            check_rows(indices, rows, source.name)
        return part(gather(source, indices, skips), with_rows(view, indices.numel())), places

    call, length = None, source.count // rows
    if is_in_rows(view, rows, source.count):
        call = narrowed_call(name, args, kwargs, weight, narrow)
    elif name in _PRODUCTS and 0 < view.offset % length + view.span <= length:
        row, offset = divmod(view.offset, length)
        # Some mixtures call every expert, most of them with no token.
        is_idle = any(it.numel() == 0 for it in tensors((args, kwargs)))
        index = torch.full((1,), -1 if is_idle else row, device=source.lender.device)
        own = part(gather(source, index, True), view._replace(offset=offset))
        call = mapped((args, kwargs), lambda it: own if it is weight else it)
    return NotImplemented if call is None else func(*call[0], **call[1])
