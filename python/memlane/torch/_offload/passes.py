"""Tells the store which of an offload's models is running, and where its passes begin and end.

A *way* is an entry point into a model, and each has its own prefetch plan. Only the plan of the
running way is active, and it gets the budgets. One way is a call of the model. Another is a method
such as `vae.decode`, which we see only through the children that it calls; its pass lasts until one
of those children is called again. A training pass lasts until the next pass begins, and so includes
the backward pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._native import Uploads
from .elastic import begin_pass
from .reading import capture_of
from .source import Lender, is_in_backward_pass
from .staying.way import Way
from .taking import modules_within
from .training.gradients import watch_gradients

# The ways of whole models, by their ids, since traced code can pass on only constants.
_WAYS: weakref.WeakValueDictionary[int, Way] = weakref.WeakValueDictionary()
# The id of our hooks in every module. With one each, modules couldn't share their compiled code.
_HOOK = -1
# So many forward passes may share one backward pass, and with it a plan.
_MOST_FORWARD = 4


@dataclass
class _MethodPass:
    first: Way
    called: set[Way] = field(default_factory=set)


class Passes:
    """It keeps no module, and no weight."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self._ways: list[Way] = []
        self._depth = 0
        self._called: Way | None = None
        self._method: _MethodPass | None = None
        self._open: Way | None = None
        """The way of a call that has returned, and whose backward pass may follow."""
        self._forward_passes = self._backward_uses = 0
        """Those since a plan's pass began, and the lender's count then."""

    def follow(self, models: Iterable[torch.nn.Module]) -> None:
        models = list(models)
        inner = {id(it) for model in models for it in model.modules() if it is not model}
        for model in (it for it in models if id(it) not in inner):
            way = Way(self._lender, model)
            _WAYS[id(way)] = way
            # A hook would turn that layer's fused kernel off.
            unhooked = modules_within(model, torch.nn.TransformerEncoderLayer)
            for module in (it for it in (model, *model.children()) if id(it) not in unhooked):
                own = way if module is model else Way(self._lender, module, way)
                self._hook(module, own)

    def end(self) -> None:
        while self._ways:
            way = self._ways.pop()
            for it in (way, way.training or way):
                it.plan = None
            if (module := way.module()) is not None:
                for hooks in _hooks_of(module):
                    hooks.pop(_HOOK, None)

    def _hook(self, module: torch.nn.Module, way: Way) -> None:
        self._ways.append(way)
        enter = _Hook(lambda: self._enter(way), id(way) if way.model is None else 0)
        before, after, always = _hooks_of(module)
        before[_HOOK], after[_HOOK], always[_HOOK] = enter, _Hook(self._leave), True

    def _enter(self, way: Way) -> None:
        if _is_no_pass():
            return
        # A model's call starts afresh, since a pass that was interrupted has never ended.
        self._depth = 1 if way.model is None else self._depth + 1
        lender, calls = self._lender, self._lender.calls
        calls.depth = 1 if way.model is None else calls.depth + 1
        calls.uploads = calls.uploads or Uploads()
        if self._depth > 1 or lender.weights is None or capture_of(lender):
            return
        before, module, is_tracked = self._method, way.module(), torch.is_grad_enabled()
        if is_tracked and module is not None and (module.training or lender.backward_uses):
            way = way.training or way
        if before and before.first.model is way.model and way not in before.called:
            before.called.add(way)
            return
        self._called, self._method = (None, _MethodPass(way, {way})) if way.model else (way, None)
        begin_pass(lender)
        if before:
            lender.residence.end_pass(before.first)
        last, self._open = before.first if before else self._open, None
        goes_on = last is way and self._awaits_backward(way)
        if last is way and not goes_on:
            self._end(way)
        lender.residence.begin_pass(way)
        lender.pager.begin_pass()
        if is_tracked:
            watch_gradients(way.parameters(), lender)
        if not goes_on or way.plan is None:
            way.planned().begin_pass()
            self._forward_passes, self._backward_uses = 0, lender.backward_uses
        self._forward_passes += 1
        if last is not None and last is not way:
            # Only now, so that it doesn't load the start of a pass that isn't next.
            self._end(last)

    def _awaits_backward(self, way: Way) -> bool:
        """Whether the model has run backward before, but not yet in the plan's current pass."""
        is_due = way.trains and 0 < self._backward_uses == self._lender.backward_uses
        return is_due and self._forward_passes < _MOST_FORWARD

    def _leave(self) -> None:
        if _is_no_pass():
            return
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0:
            way, self._called = self._called, None
            if way is not None and self._lender.weights is not None:
                self._lender.residence.end_pass(way)
                if way.trains:
                    self._open = way
                else:
                    self._end(way)
        calls = self._lender.calls
        calls.depth = max(calls.depth - 1, 0)
        if calls.depth == 0 and (uploads := calls.uploads) is not None:
            tables, calls.uploads, calls.tables = calls.tables, None, {}
            uploads.wait()
            self._lender.pager.wait_for_rows(tables)

    def _end(self, way: Way) -> None:
        # The next pass may take only a few rows of the tables that this one has streamed.
        if self._lender.pager.end_pass():
            way.plan = None
        elif way.plan is not None:
            way.plan.end_pass()


def _is_no_pass() -> bool:
    """Checkpointing repeats a call. And within `torch.func`'s transforms, no weight can be made."""
    return is_in_backward_pass() or torch._C._are_functorch_transforms_active()


def _hooks_of(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called


def _before_tracing(key: int) -> bool:
    if (way := _WAYS.get(key)) is not None:
        way.lender.residence.before_tracing(way)
        watch_gradients(way.parameters(), way.lender)
    return True


# `torch.compile` then calls it once, as it traces. Its decorator for that takes seconds to import.
vars(_before_tracing)["_dynamo_marked_constant"] = True


class _Hook:
    """A copy or a pickle of the model has ordinary weights, and so gets one that does nothing."""

    def __init__(self, call: Callable[[], None] = lambda: None, key: int = 0) -> None:
        self._call, self._key = call, key

    def __call__(self, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._call()
        elif self._key:
            _before_tracing(self._key)

    def __reduce__(self) -> Any:
        return _Hook, ()
