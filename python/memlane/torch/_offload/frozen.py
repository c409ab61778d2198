"""A linear layer whose weight is frozen, as one node of autograd's graph.

That is nearly all that a LoRA's step does with offloaded weights. Recorded as its parts, it would
take five times as long to launch. The node runs the kernels that those parts would.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from .calling import linear
from .reading import leased_one

if TYPE_CHECKING:
    from .weight import Weight


def frozen_linear(x: torch.Tensor, weight: Weight, bias: Any = None) -> torch.Tensor | None:
    """`None` unless the call is of the one kind that the node knows."""
    if weight.requires_grad or (bias is not None and bias.requires_grad) or not x.requires_grad:
        return None
    # Other layouts have other formulas.
    if not (x.is_contiguous() and weight.dim() == 2 <= x.dim() and x.numel() > x.shape[-1] > 1):
        return None
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return None
    if torch._C._is_any_autocast_enabled():
        kind = x.device.type
        if not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) != weight.dtype:
            return None
        # Autocast shares the cast of a leaf among its uses.
        if x.dtype == torch.float32 and not x.is_leaf:
            x = x.to(weight.dtype)
    if x.dtype != weight.dtype or not x.is_floating_point():
        return None
    return _Linear.apply(x, (weight, bias))  # type: ignore[no-any-return]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, frozen: tuple[Weight, Any]) -> torch.Tensor:
        source, view = frozen[0]._memlane_source, frozen[0]._memlane_view
        ctx.weight, ctx.shape = (source, view, source.writes, frozen[0]._memlane_over), x.shape
        ctx.promise = source.lender.residence.promise_stand_ins()
        output = linear(x, *frozen)
        # Autograd would refuse a write to a view that a function has made.
        return output.detach() if output._is_view() else output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        source, view, writes, stand_in = ctx.weight
        source.check_unchanged(writes)
        ctx.promise, rows = None, gradient.reshape(-1, gradient.shape[-1])
        if torch.is_grad_enabled():
            return rows.mm(stand_in(source, view, False)).view(ctx.shape), None
        return rows.mm(view.within(leased_one(source))).view(ctx.shape), None
