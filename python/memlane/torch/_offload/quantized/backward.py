"""Passes gradients through a quantized module by recomputing it.

The module's own autograd graph would keep the lent tensors alive, so it is dropped. The backward
pass lends the module its tensors again, and reruns it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..._arguments import mapped, tensors
from ..source import Source
from .loan import Loan


class LentCall(Protocol):
    def __call__(self, args: Any, kwargs: dict[str, Any], then: Callable[[Loan, Any], Any]) -> Any:
        """Calls the module, and `then` on its result before the loan ends."""


@dataclass
class _Call:
    """Everything needed to repeat a call, except its input tensors."""

    run: LentCall
    arguments: tuple[Any, dict[str, Any]]
    parameters: list[torch.Tensor]
    device: torch.device
    random: list[torch.Tensor]
    autocast: torch.dtype | None
    places: list[int]
    """The indices of the result's leaves that require a gradient."""
    writes: list[tuple[Source, int]]


def recorded(
    run: LentCall,
    args: Any,
    kwargs: dict[str, Any],
    parameters: list[torch.Tensor],
    device: torch.device,
) -> Any:
    """Runs the module, and records the call so that the backward pass can repeat it.

    `parameters` are the module's parameters that require a gradient.
    """
    inputs, sources = _each_once((args, kwargs)), list[Source]()
    random = [it.get_state() for it in _generators(device)]

    def cut_off(loan: Loan, result: Any) -> Any:
        sources.extend(loan.sources)
        return loan.cut_off(result)

    # The hooks of gradient checkpointing must not see a graph that is dropped.
    with torch.autograd.graph.saved_tensors_hooks(lambda it: it.detach(), lambda it: it):
        result = run(
            *_with((args, kwargs), [_leaf(it, it.requires_grad) for it in inputs]), cut_off
        )
    leaves, tree = tree_flatten(result)
    places = [n for n, it in enumerate(leaves) if isinstance(it, torch.Tensor) and it.requires_grad]
    if not places:
        return result
    is_cast = torch.is_autocast_enabled(device.type)
    call = _Call(
        run,
        _with((args, kwargs), [torch.empty(0, device="meta") for _ in inputs]),
        parameters,
        device,
        random,
        torch.get_autocast_dtype(device.type) if is_cast else None,
        places,
        [(it, it.writes) for it in sources],
    )
    outputs = _Again.apply(call, [leaves[it].detach() for it in places], *inputs, *parameters)
    for place, output in zip(places, outputs, strict=True):
        leaves[place] = output
    return tree_unflatten(leaves, tree)


class _Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: list[torch.Tensor], *given: torch.Tensor) -> Any:
        # `outputs` is a list so that autograd doesn't treat them as inputs and return views.
        ctx.call = call
        ctx.save_for_backward(*given[: len(given) - len(call.parameters)])
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        call, is_wanted = ctx.call, ctx.needs_input_grad[2:]
        inputs = [_leaf(*it) for it in zip(ctx.saved_tensors, is_wanted, strict=False)]
        for source, writes in call.writes:
            source.check_unchanged(writes)

        def differentiate(loan: Loan, result: Any) -> list[torch.Tensor | None]:
            leaves, given = tree_leaves(result), [*inputs, *map(loan.lent_for, call.parameters)]
            wanted = [it for it, does in zip(given, is_wanted, strict=True) if does]
            outputs = [leaves[it] for it in call.places]
            with torch.autocast(call.device.type, enabled=False):
                found = iter(torch.autograd.grad(outputs, wanted, gradients, allow_unused=True))
            return [next(found) if does else None for does in is_wanted]

        generators = _generators(call.device)
        now = [it.get_state() for it in generators]
        autocast = torch.autocast(call.device.type, call.autocast, call.autocast is not None)
        try:
            for generator, state in zip(generators, call.random, strict=True):
                generator.set_state(state)
            with torch.enable_grad(), autocast:
                return None, None, *call.run(*_with(call.arguments, inputs), differentiate)
        finally:
            for generator, state in zip(generators, now, strict=True):
                generator.set_state(state)


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def _leaf(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.detach().requires_grad_(requires_grad)


def _each_once(value: Any) -> list[torch.Tensor]:
    return list({id(it): it for it in tensors(value)}.values())


def _with(arguments: Any, others: list[torch.Tensor]) -> tuple[Any, dict[str, Any]]:
    """Returns the arguments with their tensors replaced by `others`, in `_each_once` order."""
    new = dict(zip(map(id, _each_once(arguments)), others, strict=True))
    call: tuple[Any, dict[str, Any]] = mapped(arguments, lambda it: new[id(it)])
    return call
