"""Gives a model ordinary tensors again, however it has changed since its offload."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .._arguments import mapped
from .autograd_state import carry_gradient, carry_hooks
from .reading import read_elements
from .replacing import swapped
from .source import Lender, Source
from .staying.exposure import own_memory, source_of
from .taking import Change
from .weight import Weight

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


class _Origin(NamedTuple):
    device: torch.device
    original: Callable[[], torch.Tensor | None]
    """The tensor that the model had, if anyone still holds it."""
    is_untied: bool


class Origins:
    """Where a model's tensors were. It keeps no module, so removing one frees its weights."""

    def __init__(self, model: torch.nn.Module, changes: Iterable[Change], lender: Lender) -> None:
        self._lender = lender
        # By their ids, since a module may define equality.
        self._modules = weakref.WeakValueDictionary({id(it): it for it in model.modules()})
        self._places: dict[tuple[int, str], _Origin] = {}
        for change in changes:
            origin = _Origin(change.origin, change.original, change.slots.is_untied)
            self._places |= {(id(module), name): origin for module, name in change.slots.places}

    def replaced(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The parameters that the model had and that are still held, each with its successor."""
        found: list[tuple[torch.Tensor, torch.Tensor]] = []
        for (key, name), origin in self._places.items():
            old, module = origin.original(), self._modules.get(key)
            now = None if module is None else module._parameters.get(name)
            if old is not None and now is not None and now is not old:
                found.append((old, now))
        return found

    def device_for(self, device: torch.device | None) -> torch.device | None:
        """What was written would be lost on the meta device, unlike what a checkpoint has."""
        if device is None and self._lender.was_written:
            is_meta = any(it.device.type == "meta" for it in self._places.values())
            return torch.device("cpu") if is_meta else None
        return device

    def give_back(self, device: torch.device | None) -> None:
        """With no `device`, what was added goes where the first tensor was."""
        home = next((it.device for it in self._places.values()), self._lender.device)
        restorer, known = _Restorer(self._lender), dict(self._modules)
        modules = {id(it): it for module in known.values() for it in module.modules()}
        for key, module in modules.items():
            tables: list[dict[str, Any]] = [module._parameters, module._buffers]
            for table, name in [(it, name) for it in tables for name in it]:
                if table[name] is not None:
                    origin = self._places.get((key, name)) if key in known else None
                    to = device or (home if origin is None else origin.device)
                    table[name] = restorer.restored(table[name], origin, to)
        for module in modules.values():
            for name in vars(module).keys() - _MODULE_FIELDS:
                vars(module)[name] = mapped(vars(module)[name], restorer.following)


class _Restorer:
    """Tensors that are the same, or that share their elements, stay so."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self._done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._originals: set[int] = set()
        self._elements: weakref.WeakKeyDictionary[Source, torch.Tensor] = (
            weakref.WeakKeyDictionary()
        )
        self._device = lender.device

    def restored(self, now: torch.Tensor, origin: _Origin | None, to: torch.device) -> torch.Tensor:
        self._device = to
        if id(now) not in self._done:
            is_trained = now.is_leaf and now.requires_grad and source_of(now) is not None
            # `now` itself may be swapped with another.
            state = torch.empty(now.shape, dtype=now.dtype, device="meta", requires_grad=is_trained)
            gradient = now.grad if is_trained else None
            if is_trained:
                carry_gradient(now, state, None)
                carry_hooks(now, state)
            self._done[id(now)] = now, (restored := self._restore(now, origin, to))
            if is_trained and not restored.is_meta and not isinstance(restored, Weight):
                if gradient is not None:
                    gradient = gradient.to(restored.device, copy=isinstance(gradient, Weight))
                now.grad = None
                carry_gradient(state, restored, gradient)
                carry_hooks(state, restored)
        return self._done[id(now)][1]

    def following(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a plain attribute, which may be a weight or view one."""
        return self.restored(tensor, None, self._device) if self._is_ours(tensor) else tensor

    def _is_ours(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Weight) and tensor._memlane_source.lender is self._lender

    def _restore(self, now: torch.Tensor, origin: _Origin | None, to: torch.device) -> torch.Tensor:
        own_memory(now, self._lender)
        if isinstance(now, Weight):
            if not self._is_ours(now):
                return now
            data = self._copy_of(now, to)
        elif origin is None and (to.type == "meta" or now.device != self._lender.device):
            return now
        else:
            data = now.detach().to(to)
        original = None if origin is None or origin.is_untied else origin.original()
        if original is not None and id(original) not in self._originals:
            # Places that were tied may have been parted since.
            self._originals.add(id(original))
            if original.is_meta and data.is_meta and original.shape == data.shape:
                return original
            if not (original.is_meta or data.is_meta) and "_memlane_assigned" not in vars(now):
                # An optimizer may hold it.
                original.requires_grad_(False).data = data
                return original.requires_grad_(now.requires_grad)
        if not isinstance(now, Weight) and data.device == now.device:
            return now
        if isinstance(now, torch.nn.Parameter) and not isinstance(data, torch.nn.Parameter):
            data = torch.nn.Parameter(data, now.requires_grad)
        own = {key: it for key, it in vars(now).items() if not key.startswith("_memlane")}
        own.pop("_is_param", None)
        vars(data).update(own | vars(data))
        # Whoever holds the stand-in then holds the model's tensor still.
        return now if swapped(now, data) else data

    def _copy_of(self, weight: Weight, to: torch.device) -> torch.Tensor:
        source = weight._memlane_source
        if to.type == "meta":
            return weight._memlane_view.within(source.on_meta())
        if source not in self._elements:
            self._elements[source] = read_elements(source, 0, source.count).to(to)
        return weight._memlane_view.within(self._elements[source])
