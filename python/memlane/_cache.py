"""A cache's counters, and the flush of open caches when the process exits."""

import atexit
import os
from dataclasses import dataclass
from functools import cache

from ._native import flush_caches


@dataclass(frozen=True, kw_only=True)
class CacheStats:
    """A cache's counters in this process. Sizes are in bytes, and the other fields count pages."""

    host_hits: int
    disk_hits: int
    misses: int
    damaged: int
    """Pages that failed their checksum, and became misses."""
    evicted: int
    """Pages that were evicted to make room for others."""
    dropped: int
    """Pages that were put, and never reached the disk."""
    host_used: int
    host_peak: int
    written: int
    """The bytes written to disk, counted before compression."""
    written_stored: int
    """The bytes that those pages take on disk, after the lossless code."""


def flush_at_exit() -> None:
    """The native module calls this whenever it opens a cache."""
    _arrange_flush(os.getpid())


@cache
def _arrange_flush(_process: int) -> None:
    from multiprocessing.util import Finalize

    atexit.register(flush_caches)
    # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
    Finalize(None, flush_caches, exitpriority=0)
