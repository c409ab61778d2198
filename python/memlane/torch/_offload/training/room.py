"""The part of a device budget that training needs beside the weights."""

from __future__ import annotations

import dataclasses
from typing import Literal

from ..budgets import Needs
from ..elastic import take_spare
from ..source import GRAIN, Lender, OfLender

Purpose = Literal["gradients", "activations", "state"]


class Room(OfLender):
    """Raises the device budget, which starts no larger than the weights, as training needs more."""

    def __init__(self, lender: Lender, most: int | None, needs: Needs | None = None) -> None:
        """`most` is the budget that was given. `needs` are those of the store's model."""
        super().__init__(lender)
        self._most, self._needs = most, needs
        self._windows: dict[Purpose, int] = {"gradients": 0, "activations": 0, "state": 0}
        self._totals = dict(self._windows)

    @property
    def spare(self) -> int:
        """What the weights that stay must leave free in a pass of training."""
        free = self.lender.budget - (0 if self._needs is None else self._needs.stored)
        return min(self._window, max(self.lender.budget // 2, free)) // GRAIN * GRAIN

    @property
    def _window(self) -> int:
        """The largest window in use at once. An optimizer's step doesn't overlap the passes."""
        windows = self._windows
        return max(windows["state"], windows["gradients"] + windows["activations"])

    def ask(self, purpose: Purpose, window: int, total: int = 0) -> None:
        """Reserves a window of `window` bytes, through which `total` bytes will pass."""
        lender = self.lender
        if window <= self._windows[purpose] and total <= self._totals[purpose]:
            return
        with lender.writing:
            self._windows[purpose] = max(self._windows[purpose], window)
            self._totals[purpose] = max(self._totals[purpose], total)
            self._raise_budget()
            lender.measure_room()

    def _raise_budget(self) -> None:
        lender, needs, wanted = self.lender, self._needs, self._window
        if needs is not None:
            wanted += needs.stored + sum(self._totals.values())
        if not isinstance(lender.limit, int):
            assert needs is not None
            take_spare(lender.limit, lender.device, dataclasses.replace(needs, stored=wanted))
            return
        wanted = (wanted if self._most is None else min(wanted, self._most)) // GRAIN * GRAIN
        if wanted > lender.limit and lender.weights is not None:
            lender.weights.store.set_device_budget(wanted)
            lender.limit = wanted
