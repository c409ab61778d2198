"""Turns a gradient or an optimizer's state into a stand-in."""

from __future__ import annotations

import torch
import torch.distributed as dist

from ..slots import is_plain
from ..source import Lender, Source, flattened
from ..weight import Weight
from ..writing import taken


def is_worth_storing(tensor: torch.Tensor, lender: Lender) -> bool:
    is_ordinary = type(tensor) is torch.Tensor and is_plain(tensor) and not tensor.requires_grad
    return is_ordinary and not lender.is_small(tensor.nbytes)


def stored(tensor: torch.Tensor, name: str, lender: Lender) -> Weight:
    """A stand-in with a copy of its elements. It never stays on the device for good."""
    flat, view = flattened(tensor.to(lender.device))
    buffer = taken(flat, name, lender)
    source = Source(name, buffer, flat.dtype, lender, is_own=True, is_weight=False)
    # DDP compares a gradient's address with its bucket's.
    source.hides_address = not (dist.is_available() and dist.is_initialized())
    return Weight._memlane_over(source, view, False)
