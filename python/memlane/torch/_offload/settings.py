"""Makes an offload's store from the budgets that were given, and from the defaults of the rest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from os import PathLike

import torch

from ..._errors import IoError, NoRoomError
from ..._native import Store, Weights, bytes_of, default_spill_dir, spare_memory
from ..._stats import Coding
from .budgets import Needs
from .elastic import elastic_budget, take_spare
from .source import GRAIN, Lender
from .training.room import Room

_LOOK_AHEAD = 256 << 20


class Settings:
    """A store is made in two steps, since a loader needs it before the model's size is known."""

    def __init__(
        self,
        device: torch.device,
        device_budget: float | str | None,
        host_budget: float | str | None,
        spill_dir: str | PathLike[str] | None,
        coding: Coding,
    ) -> None:
        self.device, self._spill_dir, self._coding = device, spill_dir, coding
        self.on_device = None if device_budget is None else bytes_of(device_budget, str(device))
        self._on_host = None if host_budget is None else bytes_of(host_budget)
        self.refusal: Callable[[], NoRoomError] | None = None
        """If the weights fit the host only by shrinking: the error to raise if they don't."""

    def store(self, needs: Needs | None = None) -> Store:
        """A store with no device memory yet. `needs` are those of a model that is in memory."""
        fixed = self.on_device if needs is None else self._fixed_share(needs)
        most = self.on_device
        make = partial(
            Store,
            self.device,
            look_ahead=_LOOK_AHEAD if most is None else min(most // 4, _LOOK_AHEAD),
            coding=self._coding,
        )
        if self._spill_dir is not None:
            return make(host_budget=self._host(needs, can_spill=True), spill_dir=self._spill_dir)
        if needs is not None and fixed is not None:
            self._check_host(needs, fixed)
        if self.refusal is None and (folder := default_spill_dir()) is not None:
            try:
                return make(host_budget=self._host(needs, can_spill=True), spill_dir=folder)
            except (IoError, NoRoomError):
                # Nobody asked for that disk. Whatever needs one says so when it finds none.
                pass
        return make(host_budget=self._host(needs, can_spill=False))

    def lender(self, store: Store, needs: Needs) -> Lender:
        """Gives the store its device memory."""
        if (fixed := self._fixed_share(needs)) is not None:
            store.set_device_budget(fixed)
            lender = Lender(Weights(store), self.device, fixed)
        else:
            elastic = elastic_budget(store, self.device)
            take_spare(elastic, self.device, needs)
            lender = Lender(Weights(store), self.device, elastic)
        most = None if self.on_device is None else self.on_device - needs.resident
        lender.training = Room(lender, most, needs)
        return lender

    def _fixed_share(self, needs: Needs) -> int | None:
        """What the resident tensors leave of a device budget that was given, if the rest use it."""
        budget, asked = self.on_device, needs.resident + needs.at_once
        if budget is None:
            return None
        if asked > budget:
            what = "".join(f"{it} and " for it in needs.names_at_once) + "the model's buffers"
            advice = "raise `device_budget`"
            message = f"{what} need {asked} bytes at once, but the budget is {budget}; {advice}"
            raise NoRoomError(message, "TooLarge", tier="device", asked=asked, budget=budget)
        return min((budget - needs.resident) // GRAIN * GRAIN, needs.stored)

    def _host(self, needs: Needs | None, *, can_spill: bool) -> int:
        """It is a limit: memory is pinned only for the weights that leave the device."""
        if self._on_host is not None:
            return self._on_host // GRAIN * GRAIN
        spare = spare_memory("cpu")
        if self.device.type != "cpu":
            # Weights that are in RAM make room there as they are taken.
            return spare if needs is None else spare + needs.in_ram
        # Here the device budget is RAM too, and has the first claim.
        if needs is None:
            return 0 if can_spill else spare // 2
        is_all_in_ram = self.on_device is not None and self._spill_dir is None
        return needs.own if is_all_in_ram or not can_spill else 0

    def _check_host(self, needs: Needs, fixed: int) -> None:
        """With both budgets given, a model in memory goes to a disk only if it is told to."""
        own, host = needs.own, self._on_host
        if host is None or host >= own or fixed == needs.stored:
            return
        coded = "" if self._coding == "never" else ", which doesn't hold them coded either"
        message = (
            f"the weights take {own} bytes, and the host budget is {host}{coded}; "
            "raise `host_budget`, or pass `spill_dir` or `checkpoint`"
        )
        self.refusal = partial(
            NoRoomError, message, "TooLarge", tier="host", asked=own, budget=host
        )
        if self._coding == "never":
            raise self.refusal()
