"""Takes apart the operations on lists of tensors, which may name every weight of a model."""

from contextlib import nullcontext
from typing import Any

import torch

from .._arguments import tensors
from .calling import is_stand_in

_FUSED_OPTIMIZERS = ("_fused_adam", "_fused_sgd", "_fused_adagrad")
# So few weights aren't worth the turn of a pass's plan.
_FEW = 4


def is_separable(name: str, args: Any) -> bool:
    """Whether the call does the same to each of several tensors, with no sum over them."""
    is_step = name.startswith(_FUSED_OPTIMIZERS) and name.endswith("_")
    if not (is_step or name.startswith(("_foreach_", "_amp_foreach_"))) or not args:
        return False
    return isinstance(args[0], list | tuple) and len(args[0]) > 1


def one_by_one(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    count = len(args[0])

    def part(value: Any, index: int) -> Any:
        is_list = isinstance(value, list | tuple)
        # These take their factors as one tensor too.
        has_factors = "addc" in name and isinstance(value, torch.Tensor) and value.dim() == 1
        if not (is_list or has_factors) or len(value) == 0:
            return value
        if len(value) != count:
            raise RuntimeError(f"{name} got lists of {count} and of {len(value)} items")
        return value[index : index + 1]

    calls = [
        ([part(it, index) for it in args], {key: part(it, index) for key, it in kwargs.items()})
        for index in range(count)
    ]
    # What is only read is fetched first, and comes last among the arguments.
    order = [it for call in calls for it in reversed(tensors(call)) if is_stand_in(it)]
    lender = order[0]._memlane_source.lender
    is_planned = len(order) > _FEW and lender.weights is not None and lender.capture is None
    with lender.in_order(order) if is_planned else nullcontext():
        results = [func(*own, **options) for own, options in calls]
    if results[0] is None:
        return None
    return args[0] if name.endswith("_") else type(results[0])(it[0] for it in results)
