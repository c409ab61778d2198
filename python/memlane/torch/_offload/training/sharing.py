"""Finds or makes the store that an optimizer's state or the activations go to."""

from __future__ import annotations

import weakref
from os import PathLike
from typing import NamedTuple

import torch

from ...._errors import InvalidError
from ...._native import Store, Weights
from ...._stats import Coding
from ..handle import Offload, handle
from ..paging.pager import Pager
from ..settings import Settings
from ..source import Lender
from ..staying.residence import Residence
from .room import Room

_OF_STORES: weakref.WeakKeyDictionary[Store, Lender] = weakref.WeakKeyDictionary()


class Budgets(NamedTuple):
    """The settings of a store that isn't shared."""

    device_budget: float | str | None = None
    host_budget: float | str | None = None
    spill_dir: str | PathLike[str] | None = None
    coding: Coding = "auto"


def shared_lender(store: object, budgets: Budgets) -> Lender:
    """That of a `Store`, an `Offload`, or whatever `handle` takes."""
    if given := [name for name, it in budgets._asdict().items() if it != getattr(Budgets(), name)]:
        raise InvalidError(f"`{given[0]}` is for a new store; a shared one has its own settings")
    if isinstance(store, Store):
        if store not in _OF_STORES:
            _OF_STORES[store] = _lender_of(store, torch.device(store.device), 0)
        lender = _OF_STORES[store]
        lender.limit = store.stats().budget["device"]
        return lender
    lender = (store if isinstance(store, Offload) else handle(store))._lender
    if lender.weights is None:
        raise InvalidError("that offload was undone, and its store with it")
    return lender


def own_lender(device: torch.device, budgets: Budgets) -> Lender:
    """With no `device_budget`, it takes only the window that is asked of it."""
    settings = Settings(device, *budgets)
    store, budget = settings.store(), settings.on_device
    if budget is not None:
        store.set_device_budget(budget)
    return _lender_of(store, device, budget)


def _lender_of(store: Store, device: torch.device, most: int | None) -> Lender:
    lender = Lender(Weights(store), device, store.stats().budget["device"])
    lender.pager, lender.residence = Pager(lender), Residence(lender)
    lender.training = Room(lender, most)
    return lender
