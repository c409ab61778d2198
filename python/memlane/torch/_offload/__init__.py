"""Runs a model's inference under a budget that is smaller than its weights."""

from .handle import Offload, offload

__all__ = ["Offload", "offload"]
