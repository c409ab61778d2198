"""Tensors that move between a GPU, host memory and disk under hard budgets.

This module works with any library that speaks DLPack. `memlane.torch` has the parts for PyTorch.
"""

from ._cache import CacheStats
from ._checkpoint import Checkpoint
from ._errors import (
    DataError,
    DeadlineError,
    Error,
    IncompleteStepError,
    InvalidError,
    IoError,
    MismatchError,
    NoRoomError,
    NoSuchRowError,
    PeerError,
    UnsupportedError,
)
from ._native import Buffer, Cache, CacheCall, CachePage, Hold, Lease, Plan, Store, __version__
from ._stats import Stats

__all__ = [
    "Buffer",
    "Cache",
    "CacheCall",
    "CachePage",
    "CacheStats",
    "Checkpoint",
    "DataError",
    "DeadlineError",
    "Error",
    "Hold",
    "IncompleteStepError",
    "InvalidError",
    "IoError",
    "Lease",
    "MismatchError",
    "NoRoomError",
    "NoSuchRowError",
    "PeerError",
    "Plan",
    "Stats",
    "Store",
    "UnsupportedError",
    "__version__",
]
