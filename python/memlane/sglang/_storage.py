"""A cache as the storage backend of SGLang's HiCache."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.page_interleave import PageInterleaveHostPool
from sglang.srt.runtime_context import get_parallel

from .._engines import open_cache
from .._errors import Error, InvalidError, UnsupportedError
from ._identity import model_facts, pool_facts
from ._pool import Pool, as_page

_log = logging.getLogger(__name__)

_T = TypeVar("_T")
_KV = str(PoolName.KV)


class MemlaneStorage(HiCacheStorage):
    """Keeps the pages of SGLang's host pools in a `memlane.Cache`, which the ranks share.

    Its calls block, since SGLang makes them on its storage threads. If the cache fails, they log
    the error and report a miss.
    """

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _arguments: object = None) -> None:
        self._config = storage_config
        options = storage_config.extra_config.get("memlane")
        if not isinstance(options, dict):
            raise InvalidError(
                'the backend\'s extra configuration needs "memlane": {"directory": ...}'
            )
        self._is_zero_copy = bool(storage_config.extra_config.get("interface_v1"))
        # A rank on another host can't read what an elected writer has put on its own disk.
        self.requires_rank_local_backup = get_parallel().nnodes > 1
        self._pools: dict[str, Pool] = {}
        self.cache = open_cache("sglang", *model_facts(storage_config), options)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._add(_KV, mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._add(str(host_pool_name), host_pool)

    def _add(self, name: str, host: Any) -> None:
        if isinstance(host, PageInterleaveHostPool):
            message = "memlane's backend doesn't support --enable-kv-cache-sharding"
            raise UnsupportedError(message, "Unsupported")
        # Without `interface_v1`, SGLang hands over the main pool's pages as flat copies.
        in_place = self._is_zero_copy or name != _KV
        facts = pool_facts(self._config, name, host)
        self._pools[name] = Pool(self.cache, host, facts, in_place=in_place)

    # Lookups

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return _or(0, lambda: self.cache.longest_prefix(self._pools[_KV].names(keys)))

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        transfers = pool_transfers or ()
        return _or(PoolTransferResult.empty(), lambda: self._find(keys, transfers))

    def _find(self, keys: list[str], transfers: Sequence[Any]) -> Any:
        keys = keys[: self.batch_exists(keys)]
        longest = {_KV: len(keys)}
        lengths = set(range(1, len(keys) + 1))
        for transfer in transfers:
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                window = len(keys)
            elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                window = max(1, len(transfer.keys or ()))
            else:
                message = f"memlane's backend doesn't support the policy {transfer.hit_policy}"
                raise UnsupportedError(message, "Unsupported")
            found = self.cache.contains(self._pools[transfer.name].names(keys))
            usable = _usable_lengths(found, window)
            longest[transfer.name] = max(usable, default=0)
            lengths &= usable
        return PoolTransferResult(max(lengths, default=0), longest, sorted(lengths))

    # Pages that move straight from and to the pools

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._move(Pool.load, _KV, keys, host_indices, extra_info)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._move(Pool.put, _KV, keys, host_indices, extra_info)

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_all(Pool.load, transfers)

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_all(Pool.put, transfers)

    def _move_all(
        self, move: Callable[..., list[bool]], transfers: list[Any]
    ) -> dict[str, list[bool]]:
        outcomes: dict[str, list[bool]] = {}
        for it in transfers:
            moved = self._move(move, it.name, it.keys or [], it.host_indices, None)
            outcomes.setdefault(it.name, []).extend(moved)
        return outcomes

    def _move(
        self,
        move: Callable[..., list[bool]],
        name: str,
        keys: list[str],
        indices: torch.Tensor,
        extra_info: Any,
    ) -> list[bool]:
        pool = self._pools[name]
        outcomes = _or([False] * len(keys), lambda: move(pool, keys, indices))
        if head := extra_info and extra_info.prefix_keys:
            # These pages are of no use without those before them, which must outlast them.
            _or(None, lambda: self.cache.touch(pool.names([*head, *keys])))
        return outcomes

    # Pages as flat tensors

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        if target_locations is None:
            return [self.get(key) for key in keys]
        names, pages = self._pools[_KV].flat_names(keys), [as_page(it) for it in target_locations]
        loaded = _or([False] * len(keys), lambda: self.cache.load_pages(names, pages))
        return [it if ok else None for it, ok in zip(target_locations, loaded, strict=True)]

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        names, pages = self._pools[_KV].flat_names(keys), [as_page(it) for it in values]
        return _or(False, lambda: all(self.cache.put_pages(names, pages)))

    def get(
        self, key: str, target_location: Any = None, target_sizes: Any = None
    ) -> torch.Tensor | None:
        if target_location is None:
            target_location = self.mem_pool_host.get_dummy_flat_data_page()
        return self.batch_get([key], [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def exists(self, key: str) -> bool:
        return _or(False, lambda: self.cache.contains(self._pools[_KV].flat_names([key]))[0])

    def clear(self) -> None:
        """Drops this model's pages, for every rank. Other models' pages stay."""
        self.cache.clear()

    def close(self) -> None:
        self.cache.close()


def _usable_lengths(found: Sequence[bool], window: int) -> set[int]:
    """The lengths of the prefixes whose last `window` pages are all there."""
    lengths, run = set(), 0
    for length, is_there in enumerate(found, 1):
        run = run + 1 if is_there else 0
        if run >= min(window, length):
            lengths.add(length)
    return lengths


def _or(miss: _T, call: Callable[[], _T]) -> _T:
    try:
        return call()
    except Error as error:
        _log.warning("A call to the cache has failed, and counts as a miss: %s", error)
        return miss
