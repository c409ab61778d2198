"""Runs an optimizer's own `step` for a few of its parameters, on ordinary tensors."""

from __future__ import annotations

import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...._errors import InvalidError
from ..._arguments import mapped, tensors
from ..calling import is_stand_in
from ..quantized.classes import attributes_of
from ..reading import copied
from ..source import Source, View
from ..weight import Weight
from ..writing import count_write, for_writing, write_back

# The stand-in for the optimizer gets its own of these.
_OWN = ("state", "param_groups", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


@dataclass(eq=False)
class Batch:
    """Parameters of one group. Every batch finds the group and the optimizer as the step did."""

    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    parameters: list[torch.Tensor] = field(default_factory=list)
    group_changes: dict[str, Any] = field(default_factory=dict)
    attribute_changes: dict[str, Any] = field(default_factory=dict)

    @property
    def gradients(self) -> list[Weight]:
        """Those that are in a store."""
        return [it for it in tensors([it.grad for it in self.parameters]) if is_stand_in(it)]

    @property
    def written(self) -> list[Weight]:
        """The parameters and the state that are in a store."""
        states = [self.optimizer.state.get(it, {}) for it in self.parameters]
        return [it for it in tensors([self.parameters, states]) if is_stand_in(it)]

    def run(self, kind: type[torch.optim.Optimizer], begin: Callable[[], None]) -> None:
        """Nothing has changed until `begin` is called. New state is left as ordinary tensors."""
        gradients = [(it, copied(it._memlane_source)) for it in self.gradients]
        try:
            copies = self._under_leases(kind, gradients, begin)
        except BaseException as error:
            # Its frames would hold the leases for as long as anyone holds it.
            traceback.clear_frames(error.__traceback__)
            raise
        for source, flat in copies.items():
            write_back(source, flat)

    def _under_leases(
        self,
        kind: type[torch.optim.Optimizer],
        gradients: list[tuple[Weight, torch.Tensor]],
        begin: Callable[[], None],
    ) -> dict[Source, torch.Tensor]:
        """Gives the elements that were written in copies."""
        written, state = self.written, self.optimizer.state
        elements, in_copies = for_writing([it._memlane_source for it in written], may_lease=True)
        pairs = gradients + [(it, elements[it._memlane_source]) for it in written]
        lent = {id(it): it._memlane_view.within(flat) for it, flat in pairs}

        def ordinary(tensor: torch.Tensor) -> torch.Tensor:
            return lent.get(id(tensor), tensor)

        parameters = [_twin_of(it, ordinary) for it in self.parameters]
        addresses = [it.data_ptr() for it in parameters]
        twin = self._twin(kind, parameters)
        for theirs, ours in zip(self.parameters, parameters, strict=True):
            twin.state[ours] = mapped(dict(state.get(theirs, {})), ordinary)
        places = {id(lent[id(it)]): (it, _place_of(lent[id(it)])) for it in written}
        leased = {it.untyped_storage().data_ptr() for it in elements.values()}

        def taken_back(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout != torch.strided or type(tensor) is not torch.Tensor:
                return tensor
            stand_in, place = places.get(id(tensor), (tensor, None))
            if place == _place_of(tensor):
                return stand_in
            return tensor.clone() if tensor.untyped_storage().data_ptr() in leased else tensor

        # Another library's step may write to a gradient in ways that leave no trace.
        is_trusted = kind.step.__module__.startswith("torch.optim.")
        before = [flat if is_trusted else flat.clone() for _, flat in gradients]
        given = [it.grad for it in parameters]
        begin()
        count_write(*written)
        self._step(kind, twin)
        for theirs, ours, address in zip(self.parameters, parameters, addresses, strict=True):
            if new := mapped(twin.state.pop(ours, {}), taken_back):
                state[theirs].clear()
                state[theirs].update(new)
            if ours is not theirs and ours.data_ptr() != address:
                # The optimizer has assigned its `data`.
                if is_stand_in(theirs):
                    ordinary(theirs).copy_(ours)
                else:
                    theirs.data = ours.data
        for theirs, ours, gradient in zip(self.parameters, parameters, given, strict=True):
            if ours.grad is not gradient:
                theirs.grad = ours.grad
        if twin.state:
            _refuse(kind, "it keeps state that belongs to no parameter")
        changed = (
            (it, flat)
            for (it, flat), old in zip(gradients, before, strict=True)
            if flat._version or not (old is flat or torch.equal(old, flat))
        )
        return {it: elements[it] for it in in_copies} | {
            it._memlane_source: flat for it, flat in changed
        }

    def _twin(
        self, kind: type[torch.optim.Optimizer], parameters: list[torch.Tensor]
    ) -> torch.optim.Optimizer:
        group = self.group | {"params": parameters}
        if "param_names" in group:
            names = dict(zip(map(id, self.group["params"]), group["param_names"], strict=True))
            group["param_names"] = [names[id(it)] for it in self.parameters]
        twin = object.__new__(kind)
        own = defaultdict(dict), [group], OrderedDict(), OrderedDict()  # type: ignore[var-annotated]
        vars(twin).update(vars(self.optimizer) | dict(zip(_OWN, own, strict=True)))
        return twin

    def _step(self, kind: type[torch.optim.Optimizer], twin: torch.optim.Optimizer) -> None:
        (group,) = twin.param_groups
        before = dict(group), dict(vars(twin))
        shared = (*group.items(), *vars(twin).items())
        common = tensors([it for key, it in shared if key not in (*_OWN, "params")])
        versions = [it._version for it in common]
        # The hooks run once, around the whole step.
        step: Any = kind.step
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(twin)
        if versions != [it._version for it in common]:
            _refuse(kind, "it writes to a tensor that the parameters have in common")
        self.group_changes = _changes(before[0], group)
        self.attribute_changes = _changes(before[1], vars(twin))


def finish(kind: type[torch.optim.Optimizer], batches: list[Batch]) -> None:
    """Gives the groups and the optimizer what the step has assigned in them, such as a count."""
    first: dict[int, dict[str, Any]] = {}
    for batch in batches:
        changes = first.setdefault(id(batch.group), batch.group_changes)
        for key, value in batch.group_changes.items():
            if isinstance(value, int | float) and value != changes.get(key):
                _refuse(kind, f"its group's {key!r} depends on all of the parameters")
        batch.group.update(batch.group_changes)
        vars(batch.optimizer).update(batch.attribute_changes)


def _twin_of(
    parameter: torch.Tensor, ordinary: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Optimizers choose their kernels by a parameter's class."""
    assert parameter.grad is not None
    data, gradient = ordinary(parameter), ordinary(parameter.grad)
    if data is parameter and gradient is parameter.grad:
        return parameter
    twin = torch.nn.Parameter(data.detach(), parameter.requires_grad)
    vars(twin).update(attributes_of(parameter))
    twin.grad = gradient
    return twin


def _place_of(tensor: torch.Tensor) -> tuple[int, View]:
    return tensor.data_ptr(), View.of(tensor)


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    ours = (*_OWN, "params", "param_names")
    new = ((key, it) for key, it in after.items() if key not in before or it is not before[key])
    return {key: it for key, it in new if key not in ours}


def _refuse(kind: type[torch.optim.Optimizer], why: str) -> None:
    raise InvalidError(f"{kind.__name__} doesn't work a parameter at a time: {why}")
