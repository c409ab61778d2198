"""Puts the cache around the pass in which `generate` computes a prompt."""

from __future__ import annotations

import logging
import threading
import weakref
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..._errors import Error, InvalidError, UnsupportedError
from ..._native import Cache
from . import arriving
from .bypass import Bypass, cache_name, check_call
from .computing import compute_rest, may_be_compiled
from .identity import Identity, identifying
from .pages import FORMAT, Layout, Load, Pages, keys_of
from .trial import try_out


def cache_prefixes(
    model: torch.nn.Module, cache: Cache, *, page_tokens: int = 64, ignore_hooks: bool = False
) -> PrefixCache:
    """Makes `model.generate` compute only the part of a prompt that isn't in `cache`.

    Args:
        model: A model of `transformers`, resident or offloaded, or PEFT's wrapper of one.
        cache: The cache for the prompts' keys and values. Any number of models and processes may
            share it or its directory.
        page_tokens: The number of tokens in a page, which is the unit that is stored and looked up.
        ignore_hooks: Uses the cache even if the model has forward hooks. Set it only if they don't
            change any result.

    A call for which a restored prefix could be wrong is computed in full, and the reason is logged.
    """
    if not isinstance(cache, Cache):
        raise InvalidError(f"the cache must be a memlane.Cache, not a {type(cache).__name__}")
    if type(page_tokens) is not int or page_tokens < 1:
        raise InvalidError(f"page_tokens is {page_tokens!r}; it must be a whole number above 0")
    generator = _generator_in(model)
    if isinstance(vars(generator).get("_prefill"), _Prefill):
        raise InvalidError("the model has a prefix cache already; detach that first")
    handle = PrefixCache(generator, cache, page_tokens, ignore_hooks)
    vars(generator)["_prefill"] = _Prefill(handle, generator)
    return handle


def _generator_in(model: Any) -> Any:
    import transformers

    if hasattr(type(model), "get_base_model"):
        model = model.get_base_model()
    kind, mixin = type(model), transformers.GenerationMixin
    if not isinstance(model, mixin):
        raise InvalidError(f"a {kind.__name__} isn't a transformers model that can generate")
    if not hasattr(mixin, "_prefill"):
        message = f"transformers {transformers.__version__} is not a release that memlane knows"
        raise UnsupportedError(f"{message}; the prefix cache needs its `_prefill`", "Unsupported")
    if kind._prefill is not mixin._prefill:
        message = f"a {kind.__name__} overrides `_prefill`, so the prefix cache can't be used"
        raise UnsupportedError(message, "Unsupported")
    return model


@dataclass(frozen=True)
class PrefixStats:
    """A prefix cache's counters. Tokens are prompt tokens, summed over the rows of each batch."""

    restored_tokens: int = 0
    computed_tokens: int = 0
    bypassed: int = 0
    """The calls that didn't use the cache, or in which it failed."""
    reasons: tuple[str, ...] = ()
    """The distinct reasons for those calls."""


class PrefixCache:
    """The handle of a model's prefix cache, which the model keeps alive.

    Used as a context manager, it calls `detach` on exit.
    """

    def __init__(self, model: Any, cache: Cache, page_tokens: int, ignore_hooks: bool) -> None:
        self._model, self._cache = weakref.ref(model), cache
        self._page_tokens, self._ignore_hooks = page_tokens, ignore_hooks
        # By a model's structure: what its trial has found, or why that has failed.
        self._trials: dict[tuple[str, torch.device], Layout | str] = {}
        self._last: tuple[Identity, Pages] | None = None
        self._stats, self._counting = PrefixStats(), threading.Lock()

    def stats(self) -> PrefixStats:
        return self._stats

    def detach(self) -> None:
        """Makes the model compute whole prompts again. The cache stays open, with its pages."""
        model, self._last = self._model(), None
        if model is not None and getattr(vars(model).get("_prefill"), "handle", None) is self:
            del vars(model)["_prefill"]

    def __enter__(self) -> PrefixCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _prefill(
        self, tokens: torch.Tensor, settings: Any, arguments: dict[str, Any], **options: Any
    ) -> Any:
        model: Any = self._model()
        pages, keys = None, []
        loads: list[Load] = []
        try:
            if not options.get("is_first_iteration", True):
                raise Bypass("the model is another's assistant")
            check_call(tokens, settings, arguments)
            past = arguments[cache_name(arguments)]
            keys = [keys_of(row, self._page_tokens) for row in tokens.to("cpu", torch.int64)]
            if any(keys):
                modules = dict(model.named_modules())
                pages, loads = self._start_load(model, modules, keys, settings, arguments)
        except (Bypass, Error) as why:
            self._note_bypass(why)
        # The last token is always computed, since the first new one comes from its logits.
        restored = min(loads[-1].found, tokens.shape[1] - 1) if loads else 0
        while restored:
            try:
                arriving.restore(past, loads, restored)
                if may_be_compiled(modules.values()):
                    arriving.finish(past)
                outputs = compute_rest(model, tokens, settings, arguments)
                arriving.finish(past)
                break
            except arriving.Missing:
                arriving.empty(past)
                restored = self._arrived(loads)
        else:
            outputs = type(model)._prefill(model, tokens, settings, arguments, **options)
        del loads
        self._count(restored * len(tokens), tokens.numel())
        try:
            if pages is not None:
                if Layout.of(past, tokens.shape[1]) != pages.layout:
                    raise Bypass("the shape of the model's KV cache depends on the prompt")
                pages.put(keys, past, restored)
        except (Bypass, Error) as why:
            self._note_bypass(why)
        return outputs

    def _arrived(self, loads: list[Load]) -> int:
        try:
            return min(it.arrived() for it in loads)
        except Error as why:
            self._note_bypass(why)
            return 0

    def _start_load(
        self,
        model: Any,
        modules: dict[str, Any],
        keys: list[list[bytes]],
        settings: Any,
        arguments: dict[str, Any],
    ) -> tuple[Pages, list[Load]]:
        # It raises if the cache has been closed.
        outer = self._cache.namespace
        # The model has usually not changed, so its pages start loading while it is identified.
        last, self._last = self._last, None
        with identifying(model, modules, ignore_hooks=self._ignore_hooks) as identify:
            loads = [] if last is None else last[1].start_load(keys)
            identity = identify()
        if last is None or last[0] != identity or _has_moved(model, last[1]):
            del loads
            layout = self._layout(model, identity, settings, arguments)
            name = f"{model.config.model_type}-{FORMAT}-{self._page_tokens}-{identity.digest()}"
            cache = self._cache.in_namespace(f"{outer}/{name}" if outer else name)
            last = identity, Pages(cache, layout, self._page_tokens)
            loads = last[1].start_load(keys)
        self._last = last
        return last[1], loads

    def _layout(
        self, model: Any, identity: Identity, settings: Any, arguments: dict[str, Any]
    ) -> Layout:
        tried = identity.structure, model.device
        if tried not in self._trials:
            try:
                self._trials[tried] = try_out(model, settings, arguments)
            except Bypass as why:
                self._trials[tried] = str(why)
        if isinstance(found := self._trials[tried], str):
            raise Bypass(found)
        return found

    def _count(self, restored: int, total: int) -> None:
        with self._counting:
            self._stats = replace(
                self._stats,
                restored_tokens=self._stats.restored_tokens + restored,
                computed_tokens=self._stats.computed_tokens + total - restored,
            )

    def _note_bypass(self, why: Bypass | Error) -> None:
        # An error's message has numbers, which would make each a new reason.
        reason = f"the cache failed with {why.kind}" if isinstance(why, Error) else str(why)
        with self._counting:
            before = self._stats
            reasons = tuple(dict.fromkeys((*before.reasons, reason)))
            self._stats = replace(before, bypassed=before.bypassed + 1, reasons=reasons)
        if reason not in before.reasons:
            logging.getLogger("memlane").warning("a prompt goes without the prefix cache: %s", why)


def _has_moved(model: Any, pages: Pages) -> bool:
    """An identity says what kind of device a model is on, and not which."""
    return bool(model.device != pages.layout.device)


class _Prefill:
    """Stands in for a model's method. A copy of the model gets the plain one."""

    def __init__(self, handle: PrefixCache, model: Any) -> None:
        self.handle, self._model = handle, weakref.ref(model)

    def __call__(
        self, input_ids: torch.Tensor, generation_config: Any, model_kwargs: Any, **options: Any
    ) -> Any:
        return self.handle._prefill(input_ids, generation_config, model_kwargs, **options)

    def __reduce__(self) -> Any:
        model: Any = self._model()
        return partial, (type(model)._prefill, model)
