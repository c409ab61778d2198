"""Tells the store which of an offload's models is running, and where its passes begin and end.

Each way into a model has a plan of its own, and the plans take turns: the one that runs gets the
budgets. One way is a call of the model. Another is a method such as `vae.decode`, which shows only
in the children that it calls. Its pass lasts until one of those is called again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._native import Plan
from .elastic import begin_pass
from .source import Lender, Source
from .taking import modules_within


@dataclass(eq=False)
class _Way:
    """A model, or a child of it that a pass may begin with."""

    sources: list[weakref.ref[Source]]
    """Most models use their weights in the order in which they made them."""
    model: _Way | None = None
    plan: Plan | None = None


@dataclass
class _MethodPass:
    first: _Way
    called: set[_Way] = field(default_factory=set)


class Passes:
    """It keeps no module, and no weight."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self._ways: list[_Way] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._depth = 0
        self._called: _Way | None = None
        self._method: _MethodPass | None = None

    def follow(self, models: Iterable[torch.nn.Module], sources: dict[int, list[Source]]) -> None:
        """`sources` has each module's own, by its id."""

        def within(module: torch.nn.Module) -> list[weakref.ref[Source]]:
            found = (it for inner in module.modules() for it in sources.get(id(inner), ()))
            return [weakref.ref(it) for it in dict.fromkeys(found)]

        models = list(models)
        inner = {id(it) for model in models for it in model.modules() if it is not model}
        for model in (it for it in models if id(it) not in inner):
            way = _Way(within(model))
            # A hook would turn that layer's fused kernel off.
            unhooked = modules_within(model, torch.nn.TransformerEncoderLayer)
            for module in (it for it in (model, *model.children()) if id(it) not in unhooked):
                self._hook(module, way if module is model else _Way(within(module), way))
            self._ways.append(way)
            # The first plan has the turn, and may load ahead at once.
            self._plan_of(way)

    def end(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._ways:
            self._ways.pop().plan = None

    def _hook(self, module: torch.nn.Module, way: _Way) -> None:
        self._ways.append(way)
        self._hooks += [
            module.register_forward_pre_hook(_Hook(lambda: self._enter(way))),
            module.register_forward_hook(_Hook(self._leave), always_call=True),
        ]

    def _plan_of(self, way: _Way) -> Plan:
        if way.plan is None:
            assert self._lender.weights is not None
            guess = dict.fromkeys(way.sources + (way.model.sources if way.model else []))
            buffers = (source.buffer for it in guess if (source := it()))
            way.plan = self._lender.weights.plan(it for it in buffers if it is not None)
        return way.plan

    def _enter(self, way: _Way) -> None:
        # A model's call starts afresh, since a pass that was interrupted has never ended.
        self._depth = 1 if way.model is None else self._depth + 1
        if self._depth > 1 or self._lender.weights is None:
            return
        before = self._method
        if before and before.first.model is way.model and way not in before.called:
            before.called.add(way)
            return
        self._called, self._method = (None, _MethodPass(way, {way})) if way.model else (way, None)
        begin_pass(self._lender)
        if before and before.first is way:
            self._plan_of(way).end_pass()
        self._plan_of(way).begin_pass()
        if before and before.first is not way:
            # Only now, so that it doesn't load the start of a pass that isn't next.
            self._plan_of(before.first).end_pass()

    def _leave(self) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0:
            way, self._called = self._called, None
            if way is not None and way.plan is not None:
                way.plan.end_pass()


class _Hook:
    """A copy or a pickle of the model has ordinary weights, and so gets one that does nothing."""

    def __init__(self, call: Callable[[], None] = lambda: None) -> None:
        self._call = call

    def __call__(self, *_: object) -> None:
        self._call()

    def __reduce__(self) -> Any:
        return _Hook, ()
