"""Keeps an optimizer's state in a store, and streams it through the device in each step."""

from __future__ import annotations

import copyreg
import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from os import PathLike
from typing import Any, TypeVar

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from ...._errors import IncompleteStepError, InvalidError
from ...._stats import Coding, Stats
from ..._arguments import mapped, tensors
from ..._devices import resolve
from ..calling import is_stand_in
from ..handle import KEY
from ..source import Lender, room_for
from ..staying.exposure import source_of
from .sharing import Budgets, own_lender, shared_lender
from .stepping import Batch, finish
from .storing import is_worth_storing, stored

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

# A batch of this size takes much longer to cross the link than its step takes to launch.
_LONGEST_BATCH = 128 << 20
_LONGEST_WINDOW = 1 << 30


def offload_optimizer(
    optimizer: AnyOptimizer,
    store: object = None,
    *,
    device_budget: float | str | None = None,
    host_budget: float | str | None = None,
    spill_dir: str | PathLike[str] | None = None,
    coding: Coding = "auto",
) -> AnyOptimizer:
    """Changes `optimizer` in place to keep its state in a store, and returns it.

    A step runs the optimizer's own code on a few parameters at a time. Meanwhile the state of the
    next few is copied to the device, and that of the previous few is copied off it.

    Args:
        optimizer: An optimizer that updates each parameter independently, as all those of
            `torch.optim` except LBFGS do.
        store: An offloaded model, its `Offload` or a `memlane.Store`, whose budgets the state
            shares. The default is the offload that the parameters belong to. If there is none, or
            if any setting below is given, the state gets a new store.
        device_budget: A new store's device memory. By default it is a small part of the state.
        host_budget: A new store's limit on pinned host memory. The default is the RAM that the host
            can spare.
        spill_dir: The directory for state that fits neither budget. The default is a temporary
            directory on a local disk.
        coding: Whether state on the host and on disk is kept in a lossless code.
    """
    _check(optimizer)
    budgets, parameters = Budgets(device_budget, host_budget, spill_dir, coding), _all(optimizer)
    lenders = {source.lender for it in parameters if (source := source_of(it))}
    if store is not None:
        lender = shared_lender(store, budgets)
    elif len(lenders) == 1 and budgets == Budgets():
        lender = lenders.pop()
    else:
        lender = own_lender(resolve(parameters[0].device), budgets)
    _check_devices(parameters, lender)
    offloaded = OptimizerOffload(optimizer, lender)
    offloaded._take(optimizer.state)
    # A scheduler's wrapper would call the old class's `step`. Ours does what that wrapper does.
    vars(optimizer).pop("step", None)
    vars(optimizer)[KEY] = offloaded
    optimizer.__class__ = _streamed(offloaded._kind)
    return optimizer


def _check(optimizer: object) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise InvalidError(f"`offload_optimizer` takes a `torch.optim.Optimizer`, not a {name}")
    if KEY in vars(optimizer):
        raise InvalidError(f"the {name} is offloaded already")
    inner = (isinstance(it, Optimizer) for it in vars(optimizer).values())
    if "param_groups" not in vars(optimizer) or any(inner):
        raise InvalidError(f"{name} wraps another optimizer; offload that one, before wrapping it")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise InvalidError(f"{name} works on all parameters at once, so its state can't stream")
    if optimizer.defaults.get("differentiable"):
        raise InvalidError("a differentiable step keeps all of its state, so that can't stream")
    if not hasattr(vars(optimizer).get("step", _Streamed.step), "_wrapped_by_lr_sched"):
        raise InvalidError(f"something has replaced this {name}'s `step`; offload it before that")


def _check_overrides(optimizer: Optimizer) -> None:
    """Refuses bitsandbytes' per-parameter overrides.

    It finds them by a parameter's index in its group, which differs in a batch.
    """
    manager = vars(optimizer).get("mng")
    tables = ("module_weight_config_triple", "index2config")
    if any(getattr(manager, it, None) for it in tables):
        raise InvalidError(
            "an offloaded optimizer can't follow the overrides of bitsandbytes' "
            "`GlobalOptimManager`; give those parameters an optimizer of their own"
        )


def _check_devices(parameters: list[torch.Tensor], lender: Lender) -> None:
    if other := next((it.device for it in parameters if it.device != lender.device), None):
        raise InvalidError(
            f"the optimizer has a parameter on {other}, and its store is on {lender.device}; "
            "offload an optimizer for each device, once the model is there"
        )


def _all(optimizer: Optimizer) -> list[torch.Tensor]:
    return [it for group in optimizer.param_groups for it in group["params"]]


class OptimizerOffload:
    """The handle of an offloaded optimizer, which `handle(optimizer)` returns."""

    def __init__(self, optimizer: Optimizer, lender: Lender) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._kind: type = type(optimizer)
        self._lender: Lender | None = lender
        self._unfinished: tuple[int, int] | None = None
        """How many parameters a step has finished, of how many, from its start to its end."""

    def stats(self) -> Stats:
        """Returns the statistics of the store, including whatever else shares it."""
        weights = self._live_lender().weights
        assert weights is not None
        return weights.store.stats()

    def undo(self) -> None:
        """Gives the optimizer ordinary state again, on its parameters' device."""
        if (optimizer := self._optimizer()) is None or self._lender is None:
            return
        self._check_whole()
        for parameter, state in optimizer.state.items():
            state.update(mapped(state, functools.partial(_ordinary, device=parameter.device)))
        optimizer.__class__ = self._kind
        del vars(optimizer)[KEY]
        self._lender = None

    def _live_lender(self) -> Lender:
        """If the model's offload was undone, the state gets a store of its own."""
        optimizer = self._optimizer()
        if optimizer is None or self._lender is None:
            raise InvalidError("the optimizer was deleted, or its offload was undone")
        if self._lender.weights is None:
            self._lender = own_lender(resolve(_all(optimizer)[0].device), Budgets())
            self._take(optimizer.state)
        return self._lender

    def _take(self, states: dict[Any, Any]) -> None:
        """Offloads them in place, a tensor at a time."""
        for key, state in states.items():
            if isinstance(key, torch.Tensor):
                state.update(self._stored(state, key))

    def _stored(self, state: dict[str, Any], parameter: torch.Tensor | None = None) -> Any:
        lender, source = self._live_lender(), source_of(parameter)
        owner = "a parameter" if source is None else source.name

        def store(tensor: torch.Tensor, key: str) -> torch.Tensor:
            if is_stand_in(tensor) and tensor._memlane_source.lender is not lender:
                tensor = _ordinary(tensor, lender.device)
            is_wanted = is_worth_storing(tensor, lender)
            return stored(tensor, f"{key} of {owner}", lender) if is_wanted else tensor

        return {key: mapped(it, functools.partial(store, key=key)) for key, it in state.items()}

    def _check_whole(self) -> None:
        if self._unfinished is not None:
            raise self._incomplete("the last step stopped")

    def _incomplete(self, what: str) -> IncompleteStepError:
        assert self._unfinished is not None
        done, total = self._unfinished
        message = (
            f"{what} after {done} of {total} parameters, so weights and state are partly of one "
            "step and partly of the next; load both from a checkpoint"
        )
        return IncompleteStepError(message, "IncompleteStep", done=done, total=total)

    @_disable_dynamo
    def _step(self, optimizer: Optimizer) -> None:
        _check_overrides(optimizer)
        lender = self._live_lender()
        _check_devices(_all(optimizer), lender)
        batches = list(_batches(optimizer, lender))
        done, total = 0, sum(len(it.parameters) for it in batches)

        def begin() -> None:
            self._unfinished = done, total

        try:
            with lender.in_order(it for one in batches for it in (*one.gradients, *one.written)):
                for batch in batches:
                    batch.run(self._kind, begin)
                    self._take({it: optimizer.state.get(it, {}) for it in batch.parameters})
                    done += len(batch.parameters)
                    begin()
            finish(self._kind, batches)
        except BaseException as error:
            if self._unfinished is None:
                raise
            why = f"{type(error).__name__}: {error}".removesuffix(": ")
            incomplete = self._incomplete(f"the step failed ({why})")
            if isinstance(error, Exception):
                raise incomplete from error
            logging.getLogger("memlane").error("%s", incomplete)
            raise
        self._unfinished = None


def _ordinary(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, copy=True) if is_stand_in(tensor) else tensor


def _batches(optimizer: Optimizer, lender: Lender) -> Iterator[Batch]:
    """It first asks the store for the room that they need."""

    def cost(parameter: torch.Tensor) -> int:
        state = optimizer.state.get(parameter)
        held = (it for it in tensors([parameter, parameter.grad, state]) if is_stand_in(it))
        # Most optimizers make two tensors like it.
        return sum(room_for(it.nbytes) for it in held) + (0 if state else 2 * parameter.nbytes)

    groups = [
        (group, [(it, cost(it)) for it in group["params"] if it.grad is not None])
        for group in optimizer.param_groups
    ]
    costs = [size for _, members in groups for _, size in members]
    window = max(max(costs, default=0) * 3 // 2, min(sum(costs) // 6, _LONGEST_WINDOW))
    lender.training.ask("state", window, sum(costs))
    most = min(lender.room // 4, _LONGEST_BATCH)
    for group, members in groups:
        batch, total = Batch(optimizer, group), 0
        for parameter, size in members:
            if batch.parameters and total + size > most:
                yield batch
                batch, total = Batch(optimizer, group), 0
            batch.parameters.append(parameter)
            total += size
        if batch.parameters:
            yield batch


class _Streamed:
    """A mixin that precedes the optimizer's class, in a subclass with that class's name."""

    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        vars(self)[KEY]._check_whole()
        self._opt_called = True
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            vars(self)[KEY]._step(self)
        return loss

    # Schedulers look for this, and `_opt_called` is for them.
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def state_dict(self: Any) -> Any:
        vars(self)[KEY]._check_whole()
        return super().state_dict()  # type: ignore[misc]

    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
        """The class's own would bring all of the state to the device at once."""
        offloaded, states = vars(self)[KEY], state_dict["state"].items()
        state = {key: offloaded._stored(it) if isinstance(it, dict) else it for key, it in states}
        super().load_state_dict(state_dict | {"state": state})  # type: ignore[misc]
        offloaded._take(self.state)
        offloaded._unfinished = None

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """A copy or a pickle has ordinary state, and the optimizer's own class."""
        vars(self)[KEY]._check_whole()
        state = {key: it for key, it in self.__getstate__().items() if key != KEY}
        return copyreg._reconstructor, (vars(self)[KEY]._kind, object, None), state  # type: ignore[attr-defined]


@functools.cache
def _streamed(kind: type[Optimizer]) -> Any:
    step: Any = Optimizer.profile_hook_step(_Streamed.step)
    step.hooked = True
    return type(kind.__name__, (_Streamed, kind), {"step": step, "__module__": kind.__module__})
