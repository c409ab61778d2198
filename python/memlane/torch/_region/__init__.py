"""Tensors that give their memory back, and wake at the same addresses."""

from .guard import Guard
from .handle import Region, RegionStats

# The name by which models that were pickled whole with memlane 0.1 refer to their hooks.
_Guard = Guard

__all__ = ["Region", "RegionStats"]
