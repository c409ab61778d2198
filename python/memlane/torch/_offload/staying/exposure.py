"""Turns the stand-in of a weight that stays into an ordinary tensor, and back.

The Python object stays the same, so ties and other references to it remain valid. A weight is
*exposed* while it is an ordinary tensor, and *concealed* while it is a stand-in.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..autograd_state import carry_gradient, carry_hooks
from ..calling import is_stand_in
from ..source import Lender, Source, View

if TYPE_CHECKING:
    from ..weight import Weight

# Sources that stay, by the addresses of their bytes.
ADDRESSES: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()
# The exposed weights, by the ids of their tensors.
_EXPOSED: dict[int, Exposed] = {}
# The ids of the tensors that operations on stand-ins are working with, on any thread.
_AS_THEY_ARE: list[int] = []


@dataclass(eq=False)
class Exposed:
    """The record of an exposed weight.

    It isn't an attribute of the tensor, where it would be pickled.
    """

    tensor: weakref.ref[torch.Tensor]
    source: Source
    address: int
    kind: type[Weight]
    attributes: dict[str, Any]
    holders: int
    """How many references to the tensor its modules are known to have."""
    version: int
    """The tensor's version when it was exposed."""


def has_exposed() -> bool:
    return bool(_EXPOSED)


def exposed_by(lender: Lender) -> list[Exposed]:
    return [it for it in list(_EXPOSED.values()) if it.source.lender is lender]


def source_of(tensor: torch.Tensor | None) -> Source | None:
    """The source of a stand-in or of an exposed weight, and otherwise `None`."""
    if tensor is not None and is_stand_in(tensor):
        return tensor._memlane_source
    exposed = _EXPOSED.get(id(tensor))
    return None if exposed is None else exposed.source


def source_under(tensor: torch.Tensor) -> Source | None:
    """The weight whose elements an ordinary tensor has, or whose stand-in it was given as data."""
    if tensor.layout != torch.strided:
        return None
    storage = tensor.untyped_storage()
    return vars(storage).get("_memlane_source") or ADDRESSES.get(storage.data_ptr())


def lies_in_store(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and source_under(tensor) is not None


def conceal(tensors: Iterable[torch.Tensor | None]) -> set[Lender]:
    """Has the offloads that expose any of these go back to stand-ins, until their next pass."""
    found = {it.source.lender for tensor in tensors if (it := _EXPOSED.get(id(tensor)))}
    for lender in found:
        lender.residence.conceal()
    return found


def own_memory(tensor: torch.Tensor, lender: Lender) -> None:
    """For an undo. An exposed weight that couldn't be concealed gets memory of its own."""
    if (exposed := _EXPOSED.get(id(tensor))) is not None and exposed.source.lender is lender:
        tensor.data = tensor.data.clone()
        del _EXPOSED[id(tensor)]


@contextmanager
def left_as_they_are(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within this, none of them turns from a stand-in into an ordinary tensor, or back."""
    ids = list(map(id, tensors))
    _AS_THEY_ARE.extend(ids)
    try:
        yield
    finally:
        for key in ids:
            _AS_THEY_ARE.remove(key)


@contextmanager
def while_swapping() -> Iterator[None]:
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
        yield


def expose(weight: Weight, holders: int) -> None:
    source, names = weight._memlane_source, vars(weight)
    assert source.flat is not None
    if weight.is_inference():
        return
    ordinary = torch.nn.Parameter if names.get("_is_param") else torch.Tensor
    kind, own = type(weight), getattr(weight, "_memlane_class", ordinary)
    plain, key = weight._memlane_view.within(source.flat).data, id(weight)
    ours = {it: names[it] for it in names if it.startswith("_memlane") or it == "_is_param"}
    # Continue the version count, since a repeated version would hide a write.
    version = weight._memlane_writes[0]
    torch._C._autograd._unsafe_set_version_counter((plain,), (version,))
    tensor: Any = weakref.ref(weight, lambda _: _EXPOSED.pop(key, None))
    exposed = Exposed(tensor, source, plain.data_ptr(), kind, ours, holders, version)
    steps = (partial(names.__delitem__, it) for it in ours)
    _swap(weight, plain, own, *steps, partial(_EXPOSED.__setitem__, key, exposed))


def conceal_one(exposed: Exposed, *, may_be_in_use: bool, spared: Collection[int] = ()) -> None:
    """Turns an exposed weight back into a stand-in.

    With `may_be_in_use`, a tensor that has references besides its modules' is skipped, since a
    running kernel's caller may hold it. So are the tensors whose ids are in `spared`.
    """
    tensor = exposed.tensor()
    if tensor is None or id(tensor) in spared:
        return
    source = source_under(tensor)
    if source is None or source.lender is not exposed.source.lender:
        return
    # This function has one reference, and `getrefcount` another.
    if not (may_be_in_use and sys.getrefcount(tensor) > exposed.holders + 2):
        conceal_as(exposed, source, View.of(tensor))


def conceal_as(exposed: Exposed, source: Source, view: View) -> None:
    """Its elements are in `source`, which is another if the tensor was given other data."""
    if (tensor := exposed.tensor()) is None:
        return
    names = exposed.attributes | {"_memlane_source": source, "_memlane_view": view}
    names.pop("_memlane_base", None)
    weight, version = exposed.kind._memlane_over(source, view, False), tensor._version
    steps = partial(vars(tensor).update, names), partial(_EXPOSED.__delitem__, id(tensor))
    if _swap(tensor, weight, exposed.kind, *steps):
        exposed.attributes["_memlane_writes"][0] += version - exposed.version
        exposed.source.writes += version - exposed.version
        if source is not exposed.source:
            source.lender.was_written = True
            source.lender.residence.note_change()


def is_held(tensor: torch.Tensor) -> bool:
    """Whether a graph, a view or a running call has it."""
    return tensor._use_count() > 1 or not tensor.is_leaf


def _swap(
    tensor: torch.Tensor, other: torch.Tensor, kind: type[torch.Tensor], *then: partial[Any]
) -> bool:
    """Gives `tensor` the contents of `other` and the class `kind`, unless it is held.

    No bytecode and no collection runs between the steps, so no other thread sees a tensor that is
    half the one and half the other. Those in `then` must be functions of C too, and give `None`.
    """
    if is_held(tensor):
        return False
    if not carry_gradient(tensor, other.requires_grad_(tensor.requires_grad), tensor.grad):
        return False
    steps = (
        partial(_AS_THEY_ARE.__contains__, id(tensor)),
        partial(torch._C._swap_tensor_impl, tensor, other),
        partial(setattr, other, "__class__", torch.Tensor),
        partial(setattr, tensor, "__class__", kind),
        *then,
    )
    collects = gc.isenabled()
    try:
        if collects:
            gc.disable()
        if any(map(partial.__call__, steps)):
            return False
    except RuntimeError:
        # Autocast's cache has a weak reference.
        return False
    finally:
        if collects:
            gc.enable()
    # Assigning the hooks again registers them with the swapped-in tensor.
    carry_hooks(tensor, tensor)
    return True
