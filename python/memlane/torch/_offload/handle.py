"""Puts stand-ins in place of a model's weights, and gives the weights back."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, overload

import torch

from ..._errors import InvalidError
from ..._native import Store
from ..._stats import Coding, Stats
from .._devices import DeviceLike, resolve
from .attributes import Attributes
from .budgets import needs_of
from .checkpoint import Account, Checkpoint, account
from .elastic import take_spare
from .giving_back import Origins
from .graphs import follow_graphs
from .hub import locate
from .initial_values import work_out
from .library import Library
from .loading.load import Load
from .paging.pager import Pager
from .parts import as_one, parts_of
from .passes import Passes
from .replacing import watch_assignments
from .saving.libraries import wrap_savers
from .settings import Settings
from .slots import slots_of
from .source import Lender
from .staying.arrangement import streamed_at_first
from .staying.exposure import source_of
from .staying.residence import Residence
from .taking import Change, Taker
from .training.earlier_optimizers import watch_optimizers

if TYPE_CHECKING:
    from .training.optimizer import OptimizerOffload

KEY = "_memlane_offload"
# For the modules within a model.
_HANDLES: weakref.WeakKeyDictionary[Lender, weakref.ref[Offload]] = weakref.WeakKeyDictionary()


def offload(
    model: object,
    device_budget: float | str | None = None,
    *,
    host_budget: float | str | None = None,
    spill_dir: str | PathLike[str] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    variant: str | None = None,
    keep: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    device: DeviceLike | None = None,
    coding: Coding = "auto",
) -> Offload:
    """Changes `model` in place to run on `device`, with its weights under a memory budget.

    Args:
        model: A module, a `diffusers` pipeline, or a list, tuple or dict of those. They all share
            the budgets, and the one that is running gets the largest part.
        device_budget: The device memory for parameters and buffers, in bytes or like `"2GiB"` or
            `"80%"`. Activations and the KV cache need memory beyond this. The default is what the
            device can spare, and it shrinks when PyTorch needs more.
        host_budget: The limit on pinned host memory. The default is the RAM that the host can
            spare.
        spill_dir: The directory for weights that fit neither budget. The default is a temporary
            directory on a local disk. The spill file has no name, so it is never left behind.
        checkpoint: A file, a model's folder or a model's name on the hub, whose tensors replace the
            model's own. The model may then be on the meta device. The result matches what the
            library's `from_pretrained` would load, and otherwise the checkpoint is refused.
        variant: Which of the folder's sets of weights to take, such as `"fp16"`.
        keep: The names of tensors or modules that keep their own values instead of the
            checkpoint's, such as a new head. A name may have wildcards, as in `"*.lora_*"`.
        ignore: The names of the checkpoint's tensors or modules that the model deliberately lacks.
        device: By default the GPU that the model is on, else the current one, else the CPU.
        coding: Whether weights on the host and on disk are kept in a lossless code: `"auto"` where
            that pays, `"always"` or `"never"`. The host budget counts them as they are stored.

    If the call fails, the model is left unchanged.
    """
    parts = parts_of(model)
    whole = as_one(parts)
    if _is_offloaded(whole):
        raise InvalidError("the model, or a part of it, is offloaded already")
    if checkpoint is not None and whole is not model:
        raise InvalidError("`checkpoint` is for one model; `from_pretrained` loads a pipeline")
    device = resolve(device if device is not None else _gpu_of(whole))
    settings = Settings(device, device_budget, host_budget, spill_dir, coding)
    if checkpoint is None:
        if variant is not None or keep or ignore:
            raise InvalidError("`variant`, `keep` and `ignore` need a `checkpoint`")
        sources = _sources_of(whole)
        return _take(parts, settings, settings.store(needs_of(whole, sources.slots, {})), sources)

    # The store comes first, since it takes each tensor that the library converts.
    given = Checkpoint(locate(checkpoint, variant), variant, _names(keep), _names(ignore))
    store = settings.store()
    with ExitStack() as undo:
        sources = _sources_of(whole, account(whole, given, Load(store, device), undo))
        handle = _take(parts, settings, store, sources)
        undo.pop_all()
    return handle


def adopt(loaded: object, settings: Settings, store: Store) -> None:
    """Offloads what a loader has made of lazy tensors in `store`.

    A pipeline may have been given models that are offloaded already. They stay as they are.
    """
    if parts := {name: it for name, it in parts_of(loaded).items() if not _is_offloaded(it)}:
        _take(parts, settings, store, _sources_of(as_one(parts)))


@overload
def handle(model: torch.optim.Optimizer) -> OptimizerOffload: ...  # type: ignore[overload-overlap]
@overload
def handle(model: object) -> Offload: ...
def handle(model: object) -> Offload | OptimizerOffload:
    """Returns the handle of an offloaded model, pipeline, set of models, submodule or optimizer."""
    if isinstance(model, torch.optim.Optimizer):
        if (of_optimizer := vars(model).get(KEY)) is None:
            kind = type(model).__name__
            raise InvalidError(f"the {kind} isn't offloaded; `offload_optimizer` does that")
        return of_optimizer  # type: ignore[no-any-return]
    found = {name: _handles_in(it) for name, it in parts_of(model).items()}
    handles, kind = set().union(*found.values()), type(model).__name__
    if not handles:
        raise InvalidError(f"the {kind} isn't offloaded; `offload` and `from_pretrained` do that")
    if len(handles) > 1:
        names = ", ".join(name for name, it in found.items() if it and name) or "its modules"
        raise InvalidError(
            f"the {kind} has parts of {len(handles)} offloads; ask for one of {names}"
        )
    return handles.pop()


def _handles_in(model: torch.nn.Module) -> set[Offload]:
    if (mark := vars(model).get(KEY)) is not None:
        return {mark.handle}
    marks = (vars(it).get(KEY) for it in model.modules())
    lenders = {source.lender for it in model.parameters() if (source := source_of(it))}
    handles = (_HANDLES[it]() for it in lenders if it in _HANDLES)
    return {it.handle for it in marks if it} | {it for it in handles if it}


def _is_offloaded(model: torch.nn.Module) -> bool:
    return any(map(source_of, model.parameters())) or bool(_handles_in(model))


def _take(
    parts: dict[str, torch.nn.Module],
    settings: Settings,
    store: Store,
    sources: Account,
) -> Offload:
    model = as_one(parts)
    needs = needs_of(model, sources.slots, sources.saved)
    lender = settings.lender(store, needs)
    lender.pager, lender.residence = Pager(lender), Residence(lender)
    handle = Offload(store, lender, Attributes(model, sources.slots))
    try:
        with torch.inference_mode(False), torch.no_grad():
            # Weights that get other values are kept until nothing more can fail.
            replaced = [it.get() for it in (*sources.saved, *sources.worked_out)]
            # Of several models, any may be the first to run.
            streamed = (
                streamed_at_first(model, sources.slots, lender.budget) if len(parts) == 1 else ()
            )
            Taker(lender, handle._changes, settings.refusal, streamed).take_all(model, sources)
            handle._attributes.take()
            del replaced
    except BaseException:
        handle._give_back(None, keep_values=True)
        raise
    was_on_gpu = any(change.origin.type == "cuda" for change in handle._changes)
    handle._watch(parts.values())
    handle._allow_changes(model)
    sources.library.finish(sources.settings)
    if was_on_gpu:
        torch.cuda.empty_cache()
    if not isinstance(lender.limit, int):
        # The model's own tensors have left their memory.
        take_spare(lender.limit, lender.device, needs)
    follow_graphs(lender)
    lender.residence.begin(parts.values())
    return handle


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _gpu_of(model: torch.nn.Module) -> torch.device | None:
    return next((it.device for it in model.parameters() if it.is_cuda), None)


def _sources_of(model: torch.nn.Module, saved: Account | None = None) -> Account:
    sources = saved or Account(slots_of(model), {}, {}, Library(model), {})
    for slots in sources.slots:
        if slots.get().is_meta and slots not in sources.saved and slots not in sources.worked_out:
            value = None if slots.is_parameter else work_out(model, slots)
            if value is None:
                remedy = "pass `checkpoint`" if slots.is_parameter else "give it a value first"
                name = slots.names[0]
                raise InvalidError(f"{name} is on the meta device, and has no data; {remedy}")
            sources.worked_out[slots] = value
    return sources


class Offload:
    """The handle of an offloaded model, or of several.

    The models keep it alive, and `handle(model)` returns it.

    Used as a context manager, it calls `undo` on exit.
    """

    def __init__(self, store: Store, lender: Lender, attributes: Attributes) -> None:
        self._store: Store | None = store
        self._lender = lender
        self._attributes = attributes
        self._changes: list[Change] = []
        self._origins: Origins | None = None
        self._passes = Passes(lender)
        self._models: list[weakref.ref[torch.nn.Module]] = []
        self._last_stats = store.stats()

    @property
    def device(self) -> torch.device:
        """The device on which the model runs and expects its inputs."""
        return self._lender.device

    def stats(self) -> Stats:
        """Returns the statistics of the weights' store. After `undo`, it returns the last ones."""
        if self._store is None:
            return self._last_stats
        return replace(self._store.stats(), rows=self._lender.pager.stats())

    def undo(self, device: DeviceLike | None = None) -> None:
        """Gives the model ordinary tensors again, and frees the budgets.

        The tensors go to `device`, or by default to where each was before. A tensor that was on the
        meta device returns there, unless a weight was written to, in which case it goes to the CPU.
        If the call fails, for example for lack of memory, it can be called again.
        """
        self._give_back(None if device is None else torch.device(device), keep_values=False)

    def __enter__(self) -> Offload:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def _watch(self, models: Collection[torch.nn.Module]) -> None:
        """From now on their passes are followed, and `handle` finds this."""
        self._passes.follow(models)
        for model in models:
            vars(model)[KEY] = _Mark(self)
            self._models.append(weakref.ref(model))
        _HANDLES[self._lender] = weakref.ref(self)

    def _allow_changes(self, model: torch.nn.Module) -> None:
        """From now on its tensors and modules may be replaced, so an undo must look for them."""
        self._origins = Origins(model, self._changes, self._lender)
        self._changes = [it for it in self._changes if type(it) is not Change]
        self._attributes.let_go()
        watch_assignments()
        watch_optimizers(self._origins)
        wrap_savers()

    def _give_back(self, device: torch.device | None, *, keep_values: bool) -> None:
        if self._store is None:
            return
        self._last_stats = self.stats()
        self._lender.residence.release()
        self._attributes.lift_guards()
        device = device if self._origins is None else self._origins.device_for(device)
        with torch.inference_mode(False), torch.no_grad():
            while self._changes:
                self._changes[-1].revert(device, keep_values=keep_values)
                self._changes.pop()
            if self._origins is not None:
                self._origins.give_back(device)
            self._attributes.give_back()
        self._passes.end()
        _HANDLES.pop(self._lender, None)
        while self._models:
            if (model := self._models.pop()()) is not None:
                vars(model).pop(KEY, None)
        self._lender.residence.end()
        self._store = None


@dataclass
class _Mark:
    """Keeps a model's `Offload` for as long as the model. A copy of the model gets `None`."""

    handle: Offload

    def __reduce__(self) -> Any:
        return type(None), ()
