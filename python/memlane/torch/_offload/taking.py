"""Puts a stand-in in the place of each weight, and remembers how to give the weight back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._errors import NoRoomError
from ..._native import Buffer
from .autograd_state import carry_gradient, carry_hooks
from .checkpoint import Account
from .loading.lazy import Lazy
from .progress import with_progress
from .quantized.lending import Lending
from .slots import Part, Slots
from .training.storing import is_worth_storing, stored
from .weight import AttentionWeight, Lender, Source, View, Weight

_ATTENTION = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)


def modules_within(model: torch.nn.Module, kinds: Any) -> set[int]:
    return {
        id(it) for outer in model.modules() if isinstance(outer, kinds) for it in outer.modules()
    }


@dataclass
class Change:
    """What it takes to give one tensor back."""

    slots: Slots
    origin: torch.device
    original: Callable[[], torch.Tensor | None]
    """The tensor that the model had, if anyone still holds it."""
    attributes: dict[str, Any] = field(default_factory=dict)

    def revert(self, device: torch.device | None, *, keep_values: bool) -> None:
        """With `keep_values`, an original that is still there goes back untouched."""
        now, original, device = self.slots.get(), self.original(), device or self.origin
        if original is None or not (keep_values or (original.is_meta and device.type == "meta")):
            data = now.detach().to(device, copy=isinstance(now, Weight))
            if original is not None and not (
                original.is_meta or data.is_meta or self.slots.is_untied
            ):
                # An optimizer may hold it.
                original.data = data
            else:
                original = _like(now, data)
                vars(original).update(self.attributes)
        self.slots.set(original)


class _PartChange(Change):
    """Its module may have moved it since, so an undo finds it anew, in `Lending.give_back`."""

    def revert(self, device: torch.device | None, *, keep_values: bool) -> None:
        if keep_values:
            super().revert(device, keep_values=True)


@dataclass
class _LendingChange(Change):
    """The last step, and so the first to be taken back."""

    lending: Lending = field(kw_only=True)

    def revert(self, device: torch.device | None, *, keep_values: bool) -> None:
        if not keep_values:
            self.lending.give_back(device)
        self.lending.end()


@dataclass
class Taker:
    """Takes a model's weights, and adds each step to `changes`."""

    lender: Lender
    changes: list[Change]
    refusal: Callable[[], NoRoomError] | None
    """If the weights fit the host only by shrinking: the error to raise if they don't."""
    streamed: Collection[Slots]
    """The weights that are expected not to stay on the device."""
    _claimed: set[Buffer] = field(default_factory=set)

    def take_all(self, model: torch.nn.Module, sources: Account) -> None:
        in_attention = modules_within(model, _ATTENTION)
        parts = [it for it in sources.slots if isinstance(it, Part)]
        lending = Lending(model, [module for it in parts for module, _ in it.places], self.lender)
        for slots in with_progress(sources.slots, "Offloading", _size_of):
            kind = (
                AttentionWeight if any(id(it) in in_attention for it, _ in slots.places) else Weight
            )
            if saved := sources.saved.get(slots):
                self._take(slots, kind, saved.value, saved.value.dtype)
            else:
                self._take(slots, kind, sources.worked_out.get(slots), slots.get().dtype)
        if parts:
            origin = self.changes[-1].origin
            self.changes.append(_LendingChange(parts[0], origin, lambda: None, lending=lending))
            lending.begin()

    def _take(
        self,
        slots: Slots,
        kind: type[Weight],
        value: torch.Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        """With no `value`, the tensor keeps its own."""
        old, name = slots.get(), slots.names[0]
        is_inner = isinstance(slots, Part) and not slots.is_ordinary
        change = (_PartChange if is_inner else Change)(
            slots, old.device, weakref.ref(old), attributes=dict(vars(old))
        )
        if old.is_meta:
            change.original = lambda: old
        elif isinstance(old, Lazy):
            change.original = lambda: None
            del change.attributes["stored"]
            change.attributes.pop("_is_param", None)
        value = old if value is None else value

        def stand_in(buffer: Buffer, strides: tuple[int, ...]) -> Weight:
            source = Source(name, buffer, dtype, self.lender)
            return kind(source, View(dtype, old.shape, strides), old.requires_grad)

        if isinstance(value, Lazy):
            buffer = self._buffer_of(value) if slots.is_offloaded else None
            strides = torch.empty_like(value, device="meta").stride()
            value = value.read() if buffer is None else stand_in(buffer, strides)

        if slots.is_offloaded and not isinstance(value, Weight):
            # The layout is kept, since it chooses the kernels.
            strides = torch.empty_like(value, device="meta").stride()
            dense = value if value.stride() == strides else value.clone()
            flat = dense.detach().as_strided((old.numel(),), (1,)).view(torch.uint8)
            value = stand_in(self._put(flat, name, slots), strides)

        if isinstance(value, Weight) and slots.is_offloaded:
            vars(value).update(change.attributes, _is_param=isinstance(old, torch.nn.Parameter))
        else:
            value = _like(old, value.to(self.lender.device, copy=isinstance(value, Weight)))
            if isinstance(old, Lazy):
                vars(value).update(change.attributes)
        if old.requires_grad and type(old) is torch.nn.Parameter:
            self._carry_autograd_state(old, value, name)
        self.changes.append(change)
        slots.set(value)

    def _carry_autograd_state(self, old: torch.Tensor, new: torch.Tensor, name: str) -> None:
        gradient = None if old.is_meta else old.grad
        if gradient is not None and is_worth_storing(gradient, self.lender):
            gradient = stored(gradient, f"the gradient of {name}", self.lender)
        elif gradient is not None:
            gradient = gradient.to(self.lender.device, copy=True)
        carry_gradient(old, new, gradient)
        carry_hooks(old, new)

    def _buffer_of(self, lazy: Lazy) -> Buffer | None:
        """A buffer that no other weight has, unless the elements must be read for that."""
        stored = lazy.stored
        if stored.casts:
            return None
        if stored.is_in_files:
            return lazy.in_files()
        is_dense = torch.empty_like(lazy, device="meta").stride() == lazy.stride()
        if not is_dense or stored.buffer.nbytes != lazy.nbytes or stored.buffer in self._claimed:
            return None
        self._claimed.add(stored.buffer)
        return stored.buffer

    def _put(self, tensor: torch.Tensor, name: str, slots: Slots) -> Buffer:
        assert self.lender.weights is not None
        try:
            if self.refusal is not None:
                # A weight that stayed on the device might find no room on the host in mid-pass.
                return self.lender.weights.put(tensor, name, "host")
            return self.lender.weights.put(
                tensor, name, "away" if slots in self.streamed else "device"
            )
        except NoRoomError as error:
            if self.refusal is None or error.kind == "OutOfMemory":
                raise
            raise self.refusal() from None


def _size_of(slots: Slots) -> int:
    return slots.get().numel() * slots.get().itemsize


def _like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, as a parameter if `old` is one."""
    if isinstance(old, torch.nn.Parameter) and not isinstance(data, torch.nn.Parameter):
        return torch.nn.Parameter(data, old.requires_grad)
    return data
