"""Timed forward passes of a model that is larger than its device budget."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from harness import note
from weights import Tensors, draw, seconds_for, size_of

import memlane.torch

Side = Callable[[], float]


def narrow(heads: int, scale: float) -> tuple[int, float]:
    """The heads of a model with about that share of the weights, and the share that they give.

    A smaller model is narrower and as deep, so the same part of it fits a smaller budget.
    """
    fewer = max(1, round(heads * math.sqrt(scale)))
    return fewer, (fewer / heads) ** 2


class Passes:
    """Random weights on the device, and the result that every side must give with them."""

    def __init__(
        self, skeleton: Callable[[], Any], forward: Callable[[Any], torch.Tensor], device: str
    ) -> None:
        self.skeleton, self.forward, self.device = skeleton, forward, device
        shapes = {name: it.shape for name, it in skeleton().state_dict().items()}
        self.weights = draw(shapes, device)
        self.size = size_of(self.weights)
        self.expected = forward(self.model_of(self.weights).to(device))
        if not self.expected.isfinite().all():
            raise RuntimeError("the resident model's result isn't finite")

    def model_of(self, weights: Tensors) -> Any:
        model = self.skeleton()
        model.load_state_dict(weights, assign=True)
        return model

    def side(self, model: Any, prepare: Callable[[], None] = lambda: None) -> Side:
        """A figure is the model's size over the time of a pass. A first pass warms up now."""

        def timed() -> float:
            seconds, result = seconds_for(lambda: self.forward(model), self.device)
            if not torch.equal(result, self.expected):
                raise RuntimeError("the result differs from the resident model's")
            return self.size / 1e9 / seconds

        def prepared() -> float:
            prepare()
            return timed()

        timed()
        return prepared

    def ours(
        self, model: Any, budget: int, prepare: Callable[[], None] = lambda: None, **options: Any
    ) -> Side:
        handle = memlane.torch.offload(model, budget, device=self.device, **options)

        def lead_in() -> None:
            # A pass ends by loading ahead for the next, which a pause would let it do off the
            # clock. So the timed pass follows another at once.
            prepare()
            self.forward(model)
            prepare()

        # The first pass learns the order, and the second settles what stays.
        side = self.side(model, lead_in)
        self.forward(model)
        rest(handle)
        stats = handle.stats()
        note(f"ours keeps {stats.plain['host']} bytes on the host, in {stats.used['host']}")
        for fallback in stats.fallbacks:
            note(f"the store fell back: {fallback}")

        def within_budget() -> float:
            figure = side()
            rest(handle)
            if (peak := handle.stats().peak["device"]) > budget:
                raise RuntimeError(f"the weights took {peak} bytes of the device")
            return figure

        return within_budget


def rest(handle: memlane.torch.Offload) -> None:
    """Lets loads for the next pass and coding in the background end, off the peer's clock."""
    before, now = None, handle.stats()
    while before is None or (before.used, before.moved) != (now.used, now.moved):
        time.sleep(0.15)
        before, now = now, handle.stats()
