"""Sends the tensors that are saved for a backward pass to a store, and brings them back."""

from __future__ import annotations

import contextlib
import threading
from os import PathLike

import torch

from ...._errors import InvalidError
from ...._native import bytes_of
from ...._stats import Coding, Stats
from ..._devices import DeviceLike, resolve
from ..source import Lender
from .saved import Saved, Saver
from .sharing import Budgets, own_lender, shared_lender

# Each device's latest store. Reusing it lets a step reuse the previous step's pinned memory and
# order.
_LATEST: dict[torch.device, tuple[Budgets, Lender]] = {}


def offload_activations(
    store: object = None,
    *,
    device_budget: float | str | None = None,
    host_budget: float | str | None = None,
    spill_dir: str | PathLike[str] | None = None,
    device: DeviceLike | None = None,
    coding: Coding = "auto",
    min_size: float | str = "256KiB",
) -> Activations:
    """Returns a context manager that offloads the tensors saved for the backward pass.

    The tensors return to the device as the backward pass needs them, inside the `with` or after it.
    The result can also be used as a decorator.

    Args:
        store: An offloaded model, its `Offload` or a `memlane.Store`, whose budgets the activations
            share. By default they get their own store, which later calls with the same settings
            reuse.
        device_budget: The device memory through which their own store moves them. The default is
            256 MiB.
        host_budget: That store's limit on pinned host memory. The default is the RAM that the host
            can spare.
        spill_dir: The directory for activations that fit neither budget. The default is a temporary
            directory on a local disk.
        device: The device whose tensors are offloaded. By default the current GPU, else the CPU.
        coding: Whether they are kept in a lossless code on the host and on disk.
        min_size: Tensors smaller than this stay on the device.
    """
    budgets, least = Budgets(device_budget, host_budget, spill_dir, coding), bytes_of(min_size)
    if store is not None:
        lender = shared_lender(store, budgets)
        if device is not None and resolve(device) != lender.device:
            raise InvalidError(f"the device is {device}, but the store is on {lender.device}")
        return Activations(lender, least)
    device = resolve(device)
    if device not in _LATEST or _LATEST[device][0] != budgets:
        _LATEST[device] = budgets, own_lender(device, budgets)
    return Activations(_LATEST[device][1], least)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.hooks: list[tuple[Saver, contextlib.AbstractContextManager[None]]] = []


class Activations(contextlib.ContextDecorator):
    """The context manager that `offload_activations` returns.

    It may be entered many times, on any thread.
    """

    def __init__(self, lender: Lender, least: int) -> None:
        self._lender: Lender | None = lender
        self._least, self._entered = least, _Entered()

    def __enter__(self) -> Activations:
        saver = Saver(self._live_lender(), self._least)
        hooks = torch.autograd.graph.saved_tensors_hooks(saver.pack, Saved.unpack)
        hooks.__enter__()
        self._entered.hooks.append((saver, hooks))
        return self

    def __exit__(self, error: object, *_: object) -> None:
        saver, hooks = self._entered.hooks.pop()
        hooks.__exit__(None, None, None)
        if error is None:
            saver.send_away(is_over=True)

    def stats(self) -> Stats:
        """Returns the statistics of the store, including whatever else shares it."""
        weights = self._live_lender().weights
        assert weights is not None
        return weights.store.stats()

    def close(self) -> None:
        """Releases the activations' own store, if they have one.

        Its memory is freed once no autograd graph has a tensor in it.
        """
        lender, self._lender = self._lender, None
        if lender is not None and _LATEST.get(lender.device, (None, None))[1] is lender:
            del _LATEST[lender.device]

    def _live_lender(self) -> Lender:
        if self._lender is None or self._lender.weights is None:
            raise InvalidError("this was closed, or the offload that it shares was undone")
        return self._lender
