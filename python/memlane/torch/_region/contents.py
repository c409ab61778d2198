"""What lies in a region, as far as Python can see it. All of it is held weakly."""

import gc
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module

from ... import _native
from . import adopt as adoption

Span = tuple[int, int]
"""An address and a length in bytes."""


class Contents:
    def __init__(self, memory: _native.Region) -> None:
        self._memory = memory
        # Tensors are reached through their modules where they have one, since PyTorch can't swap
        # a tensor that has a weak reference.
        self._things: WeakValueDictionary[int, adoption.Adoptable] = WeakValueDictionary()
        self.storages: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        """The storages in the region, each with its address."""
        self.may_have_grown = False
        """Whether PyTorch has had the chance to allocate in the region since the last search."""

    def add(self, things: Iterable[adoption.Adoptable]) -> None:
        for thing in things:
            for part in thing.modules() if isinstance(thing, Module) else [thing]:
                self._things[id(part)] = part

    def modules(self) -> list[Module]:
        return [it for it in self._things.values() if isinstance(it, Module)]

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor lies in the region. If so, its storage is recorded."""
        try:
            storage = tensor.untyped_storage()
            if storage in self.storages:
                return True
            if adoption.obstacle(tensor) or not self._memory.owns(storage.data_ptr()):
                return False
        except (RuntimeError, ValueError):
            # It has no plain storage, or sleeps in another region.
            return False
        self.storages[storage] = storage.data_ptr()
        return True

    def tensors(self) -> list[Tensor]:
        """The known tensors that lie in the region now."""
        # A storage that was resized or shared has moved.
        for storage, address in list(self.storages.items()):
            if storage.data_ptr() != address:
                del self.storages[storage]
        found: dict[int, Tensor] = {}
        for thing in list(self._things.values()):
            for tensor in _tensors_of(thing):
                found[id(tensor)] = tensor
                if tensor.is_leaf and (grad := tensor.grad) is not None:
                    found[id(grad)] = grad
        return [it for it in found.values() if self.holds(it)]

    def search(self) -> None:
        """Finds what was made inside the region and never adopted.

        PyTorch tells nobody which tensor an allocation is for, so this looks at every object.
        """
        if not self.may_have_grown:
            return
        self.may_have_grown = False
        everything = gc.get_objects()
        # Not `isinstance`, which would wake lazy proxies up.
        is_wanted = map(issubclass, map(type, everything), repeat((Tensor, Module)))
        wanted = list(compress(everything, is_wanted))
        wanted += _gradients_of(wanted)
        inside = {id(it): it for it in wanted if isinstance(it, Tensor) and self.holds(it)}
        for module in wanted:
            if isinstance(module, Module) and _lies_in(module, inside):
                self._things[id(module)] = module
        reached = set(map(id, self.tensors()))
        self.add(tensor for key, tensor in inside.items() if key not in reached)

    def unsaved(self) -> list[Span]:
        """The modules' tensors that no `state_dict` has, and so no reload restores."""
        modules = self.modules()
        tensors = [it for module in modules for it in _unsaved(module) if self.holds(it)]
        if not tensors:
            return []
        # An attribute may be a view of a weight, which the reload brings back.
        saved: dict[torch.UntypedStorage, list[Tensor]] = {
            it.untyped_storage(): [] for it in tensors
        }
        for module in modules:
            for tensor in _saved(module):
                if self.holds(tensor) and tensor.untyped_storage() in saved:
                    saved[tensor.untyped_storage()].append(tensor)
        spans = {
            _span(tensor)
            for tensor in tensors
            if tensor.numel()
            and not any(_covers(it, tensor) for it in saved[tensor.untyped_storage()])
        }
        return sorted(spans)


def _gradients_of(things: list[Any]) -> list[Tensor]:
    """A gradient that autograd has made is no Python object until it is first read."""
    leaves = (it for it in things if isinstance(it, Tensor) and it.is_leaf)
    return [grad for it in leaves if (grad := it.grad) is not None]


def _lies_in(module: Module, inside: dict[int, Tensor]) -> bool:
    """Whether the module has a tensor of its own among these, or all its parameters."""
    if "_modules" not in vars(module):
        return False  # It is still being made.
    if any(id(it) in inside for it in (*_saved(module), *_buffers(module, saved=False))):
        return True
    parameters = [
        id(it)
        for part in Module.modules(module)
        for it in part._parameters.values()
        if it is not None
    ]
    if parameters:
        return all(it in inside for it in parameters)
    return any(id(it) in inside for it in _unsaved(module))


def _tensors_of(thing: adoption.Adoptable) -> Iterable[Tensor]:
    if isinstance(thing, Module):
        return (*_saved(thing), *_unsaved(thing))
    return [thing] if isinstance(thing, Tensor) else _among(thing.state.values(), depth=1)


def _buffers(module: Module, *, saved: bool) -> Iterator[Tensor]:
    for name, buffer in module._buffers.items():
        if buffer is not None and saved != (name in module._non_persistent_buffers_set):
            yield buffer


def _saved(module: Module) -> Iterator[Tensor]:
    yield from (it for it in module._parameters.values() if it is not None)
    yield from _buffers(module, saved=True)


_OF_EVERY_MODULE = frozenset(vars(Module()))


def _unsaved(module: Module) -> Iterator[Tensor]:
    yield from _buffers(module, saved=False)
    attributes = vars(module)
    yield from _among([attributes[it] for it in attributes.keys() - _OF_EVERY_MODULE], depth=2)


def _among(values: Iterable[Any], depth: int) -> Iterator[Tensor]:
    """The tensors, with those in lists, tuples and dictionaries down to this depth."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth and isinstance(value, list | tuple | dict):
            yield from _among(value.values() if isinstance(value, dict) else value, depth - 1)


def _span(tensor: Tensor) -> Span:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


def _covers(whole: Tensor, part: Tensor) -> bool:
    (start, length), (other, other_length) = _span(whole), _span(part)
    is_dense = length == whole.nbytes
    return whole is part or (is_dense and start <= other and other + other_length <= start + length)
