"""A linear layer whose weight is frozen, as one node of autograd's graph.

That is nearly all that a LoRA's step does with offloaded weights. Recorded as its parts, it would
take five times as long to launch. The node runs the kernels that those parts would.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from .calling import is_stand_in, linear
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
    # A mode might keep the leased tensors that it sees, as selective checkpointing does.
    if torch._C._len_torch_dispatch_stack():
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
    """It saves the transposed weight and no more, as the parts do. Checkpointing may record
    a call one way and repeat it the other, if the weight has come to stay or has left meanwhile.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, frozen: tuple[Weight, Any]) -> torch.Tensor:
        weight, source = frozen[0], frozen[0]._memlane_source
        ctx.source, ctx.writes, ctx.shape = source, source.writes, x.shape
        ctx.save_for_backward(weight._memlane_share(weight._memlane_view.turned, False))
        output = linear(x, *frozen)
        # Autograd would refuse a write to a view that a function has made.
        return output.detach() if output._is_view() else output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.source.check_unchanged(ctx.writes)
        (turned,), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        source = turned._memlane_source if is_stand_in(turned) else None
        if source is None or source.table or source.is_oversized or torch.is_grad_enabled():
            return rows.mm(turned.t()).view(ctx.shape), None
        return rows.mm(turned._memlane_view.turned.within(leased_one(source))).view(ctx.shape), None
