"""Puts off the copies that a saver makes of weights, until each is written.

A library converts a whole model back to its files' layout before it writes the first tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from ..._arguments import mapped, tensors
from ..._writes import is_known
from ..calling import is_stand_in
from ..reading import read_tensor
from ..source import Source, View

if TYPE_CHECKING:
    from ..weight import Weight

# They only move elements, so the CPU gives the bits of any device.
_COPIES = frozenset(
    """clone contiguous reshape flatten ravel cat concat concatenate stack index_select flip roll
    repeat repeat_interleave pad __getitem__""".split()  # noqa: SIM905
)
# A copy is often split into many tensors, and a copy of a copy may be too.
_KEPT = 2
_RECENT: ContextVar[dict[object, torch.Tensor] | None] = ContextVar("recent", default=None)


@contextmanager
def while_saving() -> Iterator[None]:
    token = _RECENT.set({})
    try:
        yield
    finally:
        _RECENT.reset(token)


def is_on() -> bool:
    return _RECENT.get() is not None


def deferred(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], weights: list[Weight]
) -> tuple[Source, View] | None:
    """The call's result, if it is a copy that can be made later."""
    inputs, first = tensors((args, kwargs)), weights[0]._memlane_source
    if name not in _COPIES or "out" in kwargs or not is_known(func):
        return None
    if any(not is_stand_in(it) and type(it) is not torch.Tensor for it in inputs):
        return None
    likes = mapped((args, kwargs), _on_meta)
    try:
        like = func(*likes[0], **likes[1])
    except (NotImplementedError, RuntimeError):
        # Its shape depends on the values, or the call is wrong and will say so.
        return None
    if not like.numel() or like.untyped_storage().nbytes() != like.nbytes:
        return None
    if any(like.untyped_storage() is it.untyped_storage() for it in tensors(likes)):
        return None
    view = View.of(like)
    args, kwargs = mapped((args, kwargs), lambda it: it.detach() if is_stand_in(it) else it.cpu())

    def compute() -> torch.Tensor:
        given, options = mapped((args, kwargs), _read)
        result = func(*given, **options)
        if result.stride() != view.strides:
            result = result.new_empty_strided(view.shape, view.strides).copy_(result)
        return result.as_strided((result.numel(),), (1,)).view(torch.uint8)  # type: ignore[no-any-return]

    dtype, lender = like.dtype, first.lender
    return Source(first.name, None, dtype, lender, _kept(compute), like.nbytes), view


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    if is_stand_in(tensor):
        return tensor._memlane_view.within(tensor._memlane_source.on_meta())
    return tensor.to("meta")


def _read(tensor: torch.Tensor) -> torch.Tensor:
    if is_stand_in(tensor):
        return read_tensor(tensor._memlane_source, tensor._memlane_view)
    return tensor


def _kept(compute: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    def from_recent() -> torch.Tensor:
        if (recent := _RECENT.get()) is None:
            return compute()
        if (data := recent.pop(compute, None)) is None:
            data = compute()
        recent[compute] = data
        while len(recent) > _KEPT:
            del recent[next(iter(recent))]
        return data

    return from_recent
