"""Runs a model's inference under a budget that is smaller than its weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import torch

from .._errors import InvalidError, NoRoomError
from .._native import Buffer, Store, Weights, bytes_of
from .._stats import Stats
from . import _checkpoint
from ._devices import DeviceLike, resolve
from ._slots import Slots, is_plain, slots_of
from ._weight import Source, View, Weight

# What a store rounds each buffer up to.
_GRAIN = 512
_LOOK_AHEAD = 256 << 20


def offload(
    model: torch.nn.Module,
    device_budget: int | str,
    *,
    host_budget: int | str | None = None,
    spill_dir: str | PathLike[str] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    device: DeviceLike | None = None,
) -> Offload:
    """Makes `model` run inference on `device`, in place, with its weights under a budget.

    Args:
        device_budget: The device memory for parameters and buffers, in bytes or like `"2GiB"`.
            Activations and the KV cache come on top.
        host_budget: The pinned host memory. By default it holds the weights that have no other
            place, and so is none with `spill_dir` or `checkpoint`.
        spill_dir: Where weights go that fit neither budget.
        checkpoint: A safetensors file or a model's folder, whose tensors take the place of the
            model's own. The model may then be on the meta device.
        device: By default the GPU that the model is on, else the current one, else the CPU.

    If it fails, the model is as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidError(f"offload takes a torch.nn.Module, not a {type(model).__name__}")
    if any(isinstance(parameter, Weight) for parameter in model.parameters()):
        raise InvalidError("the model, or a part of it, is offloaded already")
    is_bare = all(parameter.is_meta for parameter in model.parameters())
    if checkpoint is not None and is_bare and hasattr(model, "tie_weights"):
        # accelerate's `init_empty_weights` unties them.
        model.tie_weights()  # type: ignore[operator]
    device = resolve(device if device is not None else _gpu_of(model))
    slots = slots_of(model)
    slots, keys = (slots, {}) if checkpoint is None else _checkpoint.match(model, slots, checkpoint)
    values = {it: _value_of(model, it) for it in slots if it not in keys and it.get().is_meta}

    budgets = bytes_of(device_budget), None if host_budget is None else bytes_of(host_budget)
    on_device, on_host = _share_out(slots, keys, *budgets, can_spill=spill_dir is not None)
    look_ahead = min(on_device // 4, _LOOK_AHEAD)
    store = Store(
        device,
        device_budget=on_device,
        host_budget=on_host,
        spill_dir=spill_dir,
        look_ahead=look_ahead,
    )
    buffers = {} if checkpoint is None else store.open_checkpoint(checkpoint)
    handle = Offload(store, device)
    try:
        with torch.inference_mode(False), torch.no_grad():
            # Weights that a checkpoint replaces are kept until nothing more can fail.
            replaced = [it.get() for it in keys]
            for it in slots:
                handle._take(it, buffers[keys[it]] if it in keys else None, values.get(it))
            del replaced
    except BaseException:
        handle._give_back(None, keep_values=True)
        raise
    handle._learn_from(model)
    if any(change.origin.type == "cuda" for change in handle._changes):
        torch.cuda.empty_cache()
    return handle


def _gpu_of(model: torch.nn.Module) -> torch.device | None:
    return next((it.device for it in model.parameters() if it.is_cuda), None)


def _value_of(model: torch.nn.Module, slots: Slots) -> torch.Tensor:
    value = None if slots.is_parameter else _checkpoint.work_out(model, slots)
    if value is None:
        remedy = "pass `checkpoint`" if slots.is_parameter else "give it a value first"
        raise InvalidError(f"{slots.names[0]} is on the meta device, and has no data; {remedy}")
    return value


def _is_offloaded(slots: Slots) -> bool:
    """Buffers stay on the device, since a forward pass may write to them."""
    return slots.is_parameter and is_plain(slots.get())


def _share_out(
    slots: list[Slots], keys: dict[Slots, str], device: int, host: int | None, *, can_spill: bool
) -> tuple[int, int]:
    """The store's device and host budgets. Neither is more than the model can use."""

    def size(it: Slots, least_width: int = 1) -> int:
        tensor = it.get()
        return -(-tensor.numel() * max(tensor.element_size(), least_width) // _GRAIN) * _GRAIN

    moving = [it for it in slots if _is_offloaded(it)]
    resident = sum(size(it) for it in slots if not _is_offloaded(it))
    largest = max(moving, key=size, default=None)
    if (asked := resident + (size(largest) if largest else 0)) > device:
        what = f"{largest.names[0]} and the model's buffers" if largest else "the model's buffers"
        message = (
            f"{what} need {asked} bytes at once, but the budget is {device}; raise `device_budget`"
        )
        raise NoRoomError(message, "TooLarge", tier="device", asked=asked, budget=device)

    own = sum(size(it) for it in moving if it not in keys)
    # A checkpoint's type may be wider than the model's.
    most = own + sum(size(it, least_width=8) for it in keys)
    device = min((device - resident) // _GRAIN * _GRAIN, most)
    if most == device:
        return device, 0
    if host is None:
        return device, 0 if can_spill else own
    if host < own and not can_spill:
        message = (
            f"the weights take {own} bytes, and the host budget is {host}; raise `host_budget`, "
            "or pass `spill_dir` or `checkpoint`"
        )
        raise NoRoomError(message, "TooLarge", tier="host", asked=own, budget=host)
    return device, min(host // _GRAIN * _GRAIN, most)


@dataclass
class _Change:
    """What it takes to give one tensor back."""

    slots: Slots
    origin: torch.device
    original: Callable[[], torch.Tensor | None]
    """The tensor that the model had, if anyone still holds it."""
    source: Source | None = None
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
        if self.source is not None:
            self.source.buffer = self.source.weights = None


class Offload:
    """A model's offload. The model goes on working if this is dropped.

    As a context manager, it undoes the offload at its end.
    """

    def __init__(self, store: Store, device: torch.device) -> None:
        self._store: Store | None = store
        self._weights: Weights | None = Weights(store)
        self._device = device
        self._changes: list[_Change] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._last_stats = store.stats()

    @property
    def device(self) -> torch.device:
        """Where the model runs, and takes its inputs."""
        return self._device

    def stats(self) -> Stats:
        """What the store of weights holds and has done. After `undo`, it gives the last figures."""
        return self._last_stats if self._store is None else self._store.stats()

    def undo(self, device: DeviceLike | None = None) -> None:
        """Gives the model ordinary tensors again, and frees the budgets.

        They go to `device`, or else to where each was, which may be the meta device. If that fails,
        such as for lack of memory, it can be called again.
        """
        self._give_back(None if device is None else torch.device(device), keep_values=False)

    def __enter__(self) -> Offload:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def _take(self, slots: Slots, buffer: Buffer | None, value: torch.Tensor | None) -> None:
        assert self._store is not None
        old = slots.get()
        original = (lambda: old) if old.is_meta else weakref.ref(old)
        change = _Change(slots, old.device, original, attributes=dict(vars(old)))
        stored_as = old.dtype if buffer is None else getattr(torch, buffer.dtype)

        def stand_in(buffer: Buffer, strides: tuple[int, ...]) -> Weight:
            source = Source(
                slots.names[0], buffer, stored_as, old.dtype, self._device, self._weights
            )
            return Weight(source, View(old.dtype, old.shape, strides), old.requires_grad)

        in_a_row = torch.empty(old.shape, device="meta").stride()
        new: torch.Tensor
        if _is_offloaded(slots):
            strides = in_a_row
            if buffer is None:
                # The layout is kept, since it chooses the kernels.
                strides = torch.empty_like(old, device="meta").stride()
                dense = old if old.stride() == strides else old.clone()
                flat = dense.detach().as_strided((old.numel(),), (1,)).view(torch.uint8)
                buffer = self._store.put(flat, name=slots.names[0])
            new = stand_in(buffer, strides)
            change.source = new._memlane_source
            vars(new).update(change.attributes, _is_param=True)
        else:
            if buffer is not None:
                is_empty = old.numel() == 0
                value = (
                    old.new_empty(old.shape, device="cpu")
                    if is_empty
                    else stand_in(buffer, in_a_row).clone()
                )
            new = _like(old, (old if value is None else value).to(self._device))
        self._changes.append(change)
        slots.set(new)

    def _learn_from(self, model: torch.nn.Module) -> None:
        """A pass is a call of the model, or of a part that is called alone, such as an encoder."""
        weights, root = self._weights, id(model)
        assert weights is not None
        for module in (model, *model.children()):
            self._hooks += [
                module.register_forward_pre_hook(lambda it, _: weights.begin_pass(id(it) == root)),
                module.register_forward_hook(lambda *_: weights.end_pass(), always_call=True),
            ]

    def _give_back(self, device: torch.device | None, *, keep_values: bool) -> None:
        self._last_stats = self.stats()
        with torch.inference_mode(False), torch.no_grad():
            while self._changes:
                self._changes[-1].revert(device, keep_values=keep_values)
                self._changes.pop()
        while self._hooks:
            self._hooks.pop().remove()
        self._store = self._weights = None


def _like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, as a parameter if `old` is one."""
    if isinstance(old, torch.nn.Parameter) and not isinstance(data, torch.nn.Parameter):
        return torch.nn.Parameter(data, old.requires_grad)
    return data
