"""Maps PyTorch's reduce operations and dtypes to those of the native module."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import InvalidError
from .._native import Operation

_FLOATS = {
    ReduceOp.SUM: "sum",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.AVG: "average",
}
_BITWISE = {ReduceOp.BAND: "and", ReduceOp.BOR: "or", ReduceOp.BXOR: "xor"}
# As in NCCL, a sum of booleans is a logical OR, so it can't overflow.
_BOOLEANS = {
    ReduceOp.SUM: "max",
    ReduceOp.PRODUCT: "min",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    **_BITWISE,
}
_COMPLEX = {ReduceOp.SUM: "sum", ReduceOp.AVG: "average"}
_INTEGER_NAMES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

# PyTorch's type, the type that it is reduced as, and the operations.
_TYPES = [
    *((name, name, _FLOATS) for name in ("float16", "bfloat16", "float32", "float64")),
    *((name, name, _FLOATS | _BITWISE) for name in _INTEGER_NAMES),
    *((f"complex{2 * bits}", f"float{bits}", _COMPLEX) for bits in (16, 32, 64)),
    ("bool", "uint8", _BOOLEANS),
]


class Reduction(NamedTuple):
    operation: Operation
    factor: float | Tensor | None = None
    """The factor by which this rank's values are multiplied before the reduction."""


# Keyed by each operation's number, since hashing a `ReduceOp` takes as long as a small collective.
_KNOWN = {
    (getattr(torch, theirs), op.value): Reduction(Operation(ours, name))
    for theirs, ours, ops in _TYPES
    for op, name in ops.items()
}


_SUM, _SUM_NUMBER = ReduceOp.SUM, ReduceOp.SUM.value


def reduction(dtype: torch.dtype, op: Any) -> Reduction:
    if found := _KNOWN.get((dtype, _SUM_NUMBER if op == _SUM else op.op.value)):
        return found
    if op.op == ReduceOp.PREMUL_SUM and (dtype.is_floating_point or dtype.is_complex):
        return reduction(dtype, ReduceOp(ReduceOp.SUM))._replace(factor=op.__getstate__()[1])
    raise InvalidError(f"ReduceOp.{op.op.name} doesn't apply to {dtype}")


def scale(values: Tensor, how: Reduction) -> None:
    factor = how.factor
    if factor is not None:
        with torch.inference_mode():
            values.data.mul_(
                factor.to(values.device).reshape(()) if isinstance(factor, Tensor) else factor
            )
