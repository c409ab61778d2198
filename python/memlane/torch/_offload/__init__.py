"""Runs a model's inference under a budget that is smaller than its weights."""

from .handle import Offload, offload
from .pretrained import from_pretrained

__all__ = ["Offload", "from_pretrained", "offload"]
