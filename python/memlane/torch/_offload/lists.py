"""Takes apart the operations on lists of tensors, which may name every weight of a model."""

from typing import Any

import torch

_FUSED_OPTIMIZERS = ("_fused_adam", "_fused_sgd", "_fused_adagrad")


def is_separable(name: str, args: Any) -> bool:
    """Whether the call does the same to each of several tensors, with no sum over them."""
    is_step = name.startswith(_FUSED_OPTIMIZERS) and name.endswith("_")
    if not (is_step or name.startswith("_foreach_")) or not args:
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
    results = [func(*own, **options) for own, options in calls]
    if results[0] is None:
        return None
    return args[0] if name.endswith("_") else type(results[0])(it[0] for it in results)
