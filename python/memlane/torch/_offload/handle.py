"""Puts stand-ins in place of a model's weights, and gives the weights back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from os import PathLike

import torch

from ..._errors import InvalidError, NoRoomError
from ..._native import Store, Weights, bytes_of
from ..._stats import Coding, Stats
from .._devices import DeviceLike, resolve
from .attributes import Attributes
from .budgets import share_out
from .checkpoint import Account, Checkpoint, account
from .giving_back import Origins
from .hub import locate
from .initial_values import work_out
from .library import Library
from .loading.load import Load
from .replacing import watch_assignments
from .saving.libraries import wrap_savers
from .slots import slots_of
from .taking import Change, Taker, modules_within
from .weight import Lender, Weight, room_for

_LOOK_AHEAD = 256 << 20


def offload(
    model: torch.nn.Module,
    device_budget: float | str,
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
    """Makes `model` run inference on `device`, in place, with its weights under a budget.

    Args:
        device_budget: The device memory for parameters and buffers, in bytes or like `"2GiB"`.
            Activations and the KV cache come on top.
        host_budget: The pinned host memory. By default it holds the weights that have no other
            place, and so is none with `spill_dir` or `checkpoint`.
        spill_dir: Where weights go that fit neither budget.
        checkpoint: A file, a model's folder or its name on the hub, whose tensors take the place of
            the model's own. The model may then be on the meta device. It becomes what its library's
            `from_pretrained` would give, or the checkpoint is refused.
        variant: Which of the folder's sets of weights to take, such as `"fp16"`.
        keep: The model's tensors or modules that keep their own values, such as a new head. A name
            may have wildcards, as in `"*.lora_*"`.
        ignore: The checkpoint's tensors or modules that the model is meant to lack.
        device: By default the GPU that the model is on, else the current one, else the CPU.
        coding: Whether weights on the host and on disk are kept in a lossless code: `"auto"` where
            that pays, `"always"` or `"never"`. The host budget counts them as they are stored.

    If it fails, the model is as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidError(f"offload takes a torch.nn.Module, not a {type(model).__name__}")
    if any(isinstance(parameter, Weight) for parameter in model.parameters()):
        raise InvalidError("the model, or a part of it, is offloaded already")
    device = resolve(device if device is not None else _gpu_of(model))
    budgets = bytes_of(device_budget), None if host_budget is None else bytes_of(host_budget)
    options = {"can_spill": spill_dir is not None, "can_code": coding != "never"}

    def store_with(on_device: int, on_host: int) -> Store:
        return Store(
            device,
            device_budget=on_device,
            host_budget=on_host,
            spill_dir=spill_dir,
            look_ahead=min(on_device // 4, _LOOK_AHEAD),
            coding=coding,
        )

    if checkpoint is None:
        if variant is not None or keep or ignore:
            raise InvalidError("`variant`, `keep` and `ignore` need a `checkpoint`")
        sources = _sources_of(model)
        shares = share_out(model, sources.slots, sources.saved, *budgets, **options)
        return _take(model, store_with(shares.device, shares.host), device, sources, shares.refusal)

    # The store comes first, since it takes each tensor that the library converts.
    given = Checkpoint(locate(checkpoint, variant), variant, _names(keep), _names(ignore))
    most = 0 if spill_dir is not None else _room_for_all(model)
    store = store_with(budgets[0], most if budgets[1] is None else budgets[1])
    with ExitStack() as undo:
        sources = _sources_of(model, account(model, given, Load(store, device), undo))
        shares = share_out(model, sources.slots, sources.saved, *budgets, **options)
        store.set_device_budget(shares.device)
        handle = _take(model, store, device, sources, shares.refusal)
        undo.pop_all()
    return handle


def _room_for_all(model: torch.nn.Module) -> int:
    """A library may load any of them in fp32."""
    return sum(room_for(it.numel() * max(it.itemsize, 4)) for it in model.parameters())


def adopt(model: torch.nn.Module, store: Store, device: torch.device) -> Offload:
    """Offloads a model whose lazy tensors are in `store`."""
    return _take(model, store, device, _sources_of(model), None)


def _take(
    model: torch.nn.Module,
    store: Store,
    device: torch.device,
    sources: Account,
    refusal: Callable[[], NoRoomError] | None,
) -> Offload:
    handle = Offload(store, device, Attributes(model, sources.slots))
    try:
        with torch.inference_mode(False), torch.no_grad():
            # Weights that get other values are kept until nothing more can fail.
            replaced = [it.get() for it in (*sources.saved, *sources.worked_out)]
            Taker(handle._lender, handle._changes, refusal).take_all(model, sources)
            handle._attributes.take()
            del replaced
    except BaseException:
        handle._give_back(None, keep_values=True)
        raise
    was_on_gpu = any(change.origin.type == "cuda" for change in handle._changes)
    handle._learn_from(model)
    handle._allow_changes(model)
    sources.library.finish(sources.settings)
    if was_on_gpu:
        torch.cuda.empty_cache()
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
    """A model's offload. The model goes on working if this is dropped.

    As a context manager, it undoes the offload at its end.
    """

    def __init__(self, store: Store, device: torch.device, attributes: Attributes) -> None:
        self._store: Store | None = store
        self._lender = Lender(Weights(store), device, store.stats().budget["device"])
        self._attributes = attributes
        self._changes: list[Change] = []
        self._origins: Origins | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._last_stats = store.stats()

    @property
    def device(self) -> torch.device:
        """Where the model runs, and takes its inputs."""
        return self._lender.device

    def stats(self) -> Stats:
        """What the store of weights holds and has done. After `undo`, it gives the last figures."""
        return self._last_stats if self._store is None else self._store.stats()

    def undo(self, device: DeviceLike | None = None) -> None:
        """Gives the model ordinary tensors again, and frees the budgets.

        They go to `device`, or else to where each was. That may be the meta device, unless a weight
        was written to: then it is the CPU. If that fails, as for lack of memory, call it again.
        """
        self._give_back(None if device is None else torch.device(device), keep_values=False)

    def __enter__(self) -> Offload:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def _learn_from(self, model: torch.nn.Module) -> None:
        """A pass is a call of the model, or of a part that is called alone, such as an encoder."""
        weights, root = self._lender.weights, id(model)
        assert weights is not None
        # Most models use their weights in the order in which they made them.
        weights.learn(it.source.buffer for it in self._changes if it.source and it.source.buffer)
        # A hook would turn that layer's fused kernel off.
        unhooked = modules_within(model, torch.nn.TransformerEncoderLayer)
        for module in (it for it in (model, *model.children()) if id(it) not in unhooked):
            self._hooks += [
                module.register_forward_pre_hook(lambda it, _: weights.begin_pass(id(it) == root)),
                module.register_forward_hook(lambda *_: weights.end_pass(), always_call=True),
            ]

    def _allow_changes(self, model: torch.nn.Module) -> None:
        """From now on its tensors and modules may be replaced, so an undo must look for them."""
        self._origins = Origins(model, self._changes, self._lender)
        self._changes = [it for it in self._changes if type(it) is not Change]
        self._attributes.let_go()
        watch_assignments()
        wrap_savers()

    def _give_back(self, device: torch.device | None, *, keep_values: bool) -> None:
        if self._store is None:
            return
        self._last_stats = self.stats()
        self._attributes.lift_guards()
        device = device if self._origins is None else self._origins.device_for(device)
        with torch.inference_mode(False), torch.no_grad():
            while self._changes:
                self._changes[-1].revert(device, keep_values=keep_values)
                self._changes.pop()
            if self._origins is not None:
                self._origins.give_back(device)
            self._attributes.give_back()
        while self._hooks:
            self._hooks.pop().remove()
        self._lender.end()
        self._store = None
