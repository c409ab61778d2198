"""What a cache has done, and its flush when the process exits."""

import atexit
import os
from dataclasses import dataclass
from functools import cache

from ._native import flush_caches


@dataclass(frozen=True, kw_only=True)
class CacheStats:
    """A cache's figures in this process. Sizes are in bytes, and the other figures count pages."""

    host_hits: int
    disk_hits: int
    misses: int
    damaged: int
    """Pages that failed their checksum, and became misses."""
    evicted: int
    """Pages that gave way to others."""
    dropped: int
    """Pages that were put, and never reached the disk."""
    host_used: int
    host_peak: int
    written: int
    """What has gone to disk, at its plain size."""
    written_stored: int
    """What that took there, which is less where pages are coded."""


def flush_at_exit() -> None:
    """The native module calls this whenever it opens a cache."""
    _arrange_flush(os.getpid())


@cache
def _arrange_flush(_process: int) -> None:
    from multiprocessing.util import Finalize

    atexit.register(flush_caches)
    # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
    Finalize(None, flush_caches, exitpriority=0)
