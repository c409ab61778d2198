"""A prefix cache for the `generate` of `transformers`, on a `memlane.Cache`."""

from .handle import PrefixCache, PrefixStats, cache_prefixes

__all__ = ["PrefixCache", "PrefixStats", "cache_prefixes"]
