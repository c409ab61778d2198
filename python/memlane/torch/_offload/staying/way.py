"""An entry point into a model, and the weights that its passes use."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import torch

from ...._native import Plan
from ..quantized.state import parts_of
from ..slots import Part, Slots, slots_of
from ..source import Lender, OfLender, Source
from .exposure import source_of


class Way(OfLender):
    """A model, or a child of it that a pass may begin with."""

    def __init__(
        self,
        lender: Lender,
        module: torch.nn.Module,
        model: Way | None = None,
        trains: bool = False,
    ) -> None:
        super().__init__(lender)
        self.module, self.model, self.trains = weakref.ref(module), model, trains
        self.training: Way | None = (
            None if trains else Way(lender, module, model and model.training, True)
        )
        """The same way, for passes that a backward pass follows. Its plan spans both."""
        self.plan: Plan | None = None
        self.holders: list[weakref.ref[torch.nn.Module]] | None = None
        """The modules of the whole model that have offloaded parameters."""
        self.passes = 0
        self.uses: weakref.WeakKeyDictionary[Source, int] | None = None
        """The weights that all watched passes have taken, in order, and how often."""

    @property
    def whole(self) -> torch.nn.Module | None:
        return (self.model or self).module()

    def parameters(self) -> Iterator[torch.Tensor]:
        """The parameters of modules that have offloaded ones. Adapters add thousands more."""
        if self.holders is None:
            modules = () if (model := self.whole) is None else model.modules()
            own = (it for it in modules if any(map(source_of, it._parameters.values())))
            self.holders = list(map(weakref.ref, own))
        for holder in self.holders:
            if (module := holder()) is not None:
                yield from (it for it in module._parameters.values() if it is not None)

    def planned(self) -> Plan:
        """Its plan, for the weights that stream."""
        if self.plan is None:
            assert self.lender.weights is not None
            modules = (it for it in (self.module(), self.whole) if it is not None)
            guess = (source for it in modules for source in weights_of(it, self.lender).values())
            order = list(self.uses) if self.uses is not None else list(dict.fromkeys(guess))
            order = [*order, *reversed(order)] if self.trains else order
            streamed = (it.buffer for it in order if it.flat is None and it.table is None)
            self.plan = self.lender.weights.plan(it for it in streamed if it is not None)
        return self.plan


def weights_of(model: torch.nn.Module, lender: Lender) -> dict[Slots, Source]:
    found = {}
    for slots in slots_of(model):
        module, path = slots.places[0]
        tensor = parts_of(module)[path] if isinstance(slots, Part) else slots.get()
        source = source_of(tensor)
        if source is not None and source.lender is lender and source.buffer is not None:
            found[slots] = source
    return found
