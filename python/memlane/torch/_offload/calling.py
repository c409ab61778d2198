"""Runs one of PyTorch's calls on ordinary tensors, in place of the stand-ins that it was given."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from .._arguments import mapped
from .._writes import is_known, written
from .reading import capture_of, copied, leased, leased_one
from .source import Source, View
from .writing import count_write, for_writing, keep

if TYPE_CHECKING:
    from .weight import Weight

_NO_TURN = nullcontext()
_WRAPPER = torch._C.DispatchKey.Python


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor) is not torch.Tensor and torch._C._dispatch_keys(tensor).has(_WRAPPER)


def is_stand_in(tensor: torch.Tensor) -> TypeGuard[Weight]:
    return hasattr(type(tensor), "_memlane_share")


def run(
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    weights: list[Weight],
    below_autograd: bool,
) -> Any:
    """`weights` are the stand-ins among the arguments. Autograd has nothing to record."""
    targets = [tensor for tensor in written(func, args, kwargs) if is_stand_in(tensor)]
    if targets and (kwargs.get("async_op") or "c10d" in getattr(func, "namespace", "")):
        targets[0]._memlane_source.refuse("a call that ends later can't write to it")
    with _turn_to_write(targets) if targets else _NO_TURN:
        try:
            result, copies = _call(func, args, kwargs, weights, targets, below_autograd)
        except BaseException as error:
            # Its frames would hold the leases for as long as anyone holds it.
            traceback.clear_frames(error.__traceback__)
            raise
        for source, flat in copies.items():
            keep(source, flat)
    if targets or copies:
        changed = targets or [it for it in weights if it._memlane_source in copies]
        count_write(*changed, by_autograd=below_autograd and bool(targets))
    return result


def linear(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None = None) -> torch.Tensor:
    """What `run` does for the commonest call, with no gradient, autocast or other subclass."""
    source = weight._memlane_source
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NO_TURN:
        lent = weight._memlane_view.within(leased_one(source))
        lent.requires_grad_(weight.requires_grad)
        if bias is not None and is_stand_in(bias):
            bias = bias._memlane_view.within(leased_one(bias._memlane_source))
    try:
        return torch.nn.functional.linear(x, lent, bias)
    finally:
        # An error's traceback would hold the lease.
        del lent, bias


def reading_only(func: Any, args: Any) -> Any:
    """What `run` does below autograd for an operation that gives no view, if one weight streams."""
    weights = [it for it in args if type(it) is not torch.Tensor and is_stand_in(it)]
    sources = [it._memlane_source for it in weights]
    streamed = [it for it in sources if it.flat is None]
    if len(streamed) > 1 or any(it.table is not None or it.is_oversized for it in streamed):
        return None
    lent: dict[int, torch.Tensor] = {}
    try:
        for weight, source in zip(weights, sources, strict=True):
            lent[id(weight)] = weight._memlane_view.within(leased_one(source))
        return func(*[lent.get(id(it), it) for it in args])
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        lent.clear()


@contextmanager
def _turn_to_write(targets: list[Weight]) -> Iterator[None]:
    with ExitStack() as stack:
        for lender in sorted({it._memlane_source.lender for it in targets}, key=id):
            stack.enter_context(lender.writing)
        yield


def _call(
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    weights: list[Weight],
    targets: list[Weight],
    below_autograd: bool,
) -> tuple[Any, dict[Source, torch.Tensor]]:
    """The result, and the copies of weights that were written. The leases end with this call."""
    # In a graph, what streams is a copy already, and no comparison can wait for its result.
    is_trusted = is_known(func) or capture_of(weights[0]._memlane_source.lender) is not None
    if torch.is_inference_mode_enabled():
        # A parameter is no inference tensor, and some operations choose their kernel by that.
        with torch.inference_mode(False):
            flat, real, copies = _lend(weights, targets, below_autograd, is_trusted)
    else:
        flat, real, copies = _lend(weights, targets, below_autograd, is_trusted)
    versions = {source: lent._version for source, (_, lent) in flat.items()}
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

    for source, (before, lent) in flat.items():
        if lent is before and not targets and lent._version != versions[source]:
            # It has written with no sign beforehand, to bytes that an eviction would drop.
            flat[source] = before, lent.clone()
            copies.append(source)
        elif lent is not before and not torch.equal(
            lent.view(torch.uint8), before.view(torch.uint8)
        ):
            copies.append(source)
    for target in targets:
        if real[id(target)].shape != target.shape:
            target._memlane_source.refuse("it can't be resized by `out=`")
    by_address = {real[id(it)].untyped_storage().data_ptr(): it for it in weights}
    by_address.pop(0, None)
    same = {id(real[id(it)]): it for it in weights}

    def let_go(output: torch.Tensor) -> torch.Tensor:
        if is_wrapper(output):
            return output
        if output.layout != torch.strided:
            # A sparse tensor may have been made around the weight's memory.
            return output.clone()
        if id(output) in same:
            return same[id(output)]
        weight = by_address.get(output.untyped_storage().data_ptr())
        if weight is None:
            return output
        return weight._memlane_share(View.of(output), output.requires_grad)

    return mapped(result, let_go), {it: flat[it][1] for it in copies}


_Elements = dict[Source, tuple[torch.Tensor, torch.Tensor]]


def _lend(
    weights: list[Weight], targets: list[Weight], below_autograd: bool, is_trusted: bool
) -> tuple[_Elements, dict[int, torch.Tensor], list[Source]]:
    """As `_lease`, with the sources that are written in a copy."""
    if not targets:
        return *_lease(weights, below_autograd, is_trusted), []
    written = [it._memlane_source for it in targets]
    # Leases that came one after the other might each be in the next one's way.
    others = {it._memlane_source for it in weights}.difference(written)
    flat = {it: (own := copied(it), own if is_trusted else own.clone()) for it in others}
    elements, copies = for_writing(written, may_lease=is_trusted)
    flat |= {source: (own, own) for source, own in elements.items()}
    return flat, _within(flat, weights, below_autograd), copies


def _lease(
    weights: list[Weight], below_autograd: bool, is_trusted: bool
) -> tuple[_Elements, dict[int, torch.Tensor]]:
    """Each weight's elements as leased and as lent, and a tensor for each stand-in, by its id.

    A function that isn't trusted to declare its writes is lent a copy.
    """
    found = leased(it._memlane_source for it in weights)
    flat = {source: (it, it if is_trusted else it.clone()) for source, it in found.items()}
    return flat, _within(flat, weights, below_autograd)


def _within(
    flat: _Elements, weights: list[Weight], below_autograd: bool
) -> dict[int, torch.Tensor]:
    real = {}
    for weight in weights:
        tensor = weight._memlane_view.within(flat[weight._memlane_source][1])
        real[id(weight)] = tensor.requires_grad_(weight.requires_grad and not below_autograd)
    return real
