"""Runs SGLang's cache controller, with its storage threads and its host pools, on the CPU.

No model runs. In the GPU's place, this module fills the host pools with bytes that follow from the
pages' keys.
"""

import json
import tempfile
import threading

import numpy
import torch
from sglang.srt import runtime_context
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    MambaPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.server_args import ServerArgs

_TOKENS = 1024
_WAIT = 60

# The first call compiles SGLang's hash function.
ensure_native_hash()


def _kv_pools(attention, layout, page):
    dtype = runtime_context.process_model_config().dtype
    shared = {"layer_num": 2, "device": "cpu", "enable_memory_saver": False}
    host = {
        "pin_memory": False,
        "device_capacity_tokens": _TOKENS,
        "start_layer": 0,
        "end_layer": 2,
    }
    if attention == "mla":
        pool = MLATokenToKVPool(_TOKENS, page, dtype, 64, 16, **shared)
        kind, host["target_layer_num"] = MLATokenToKVPoolHost, 2
    else:
        pool = MHATokenToKVPool(_TOKENS, page, dtype, 2, 64, enable_alt_stream=False, **shared)
        kind = MHATokenToKVPoolHost
    return pool, kind(pool.get_device_pool_infos()[0].buffer_info, 2, 0, page, layout, **host)


def _state_pools():
    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=32,
        n_groups=1,
        num_heads=2,
        head_dim=16,
        state_size=16,
        conv_kernel=4,
    )
    params = Mamba2CacheParams(shape=shape, layers=[0])
    pool = MambaPool(
        size=8, spec_state_size=0, cache_params=params, mamba_layer_ids=[0], device="cpu"
    )
    info = pool.get_device_pool_infos()[0].buffer_info
    return pool, MambaPoolHost(info, 2, 0, device_capacity=8, pin_memory=False, layout="page_first")


def _index_pools(host):
    """A sparse attention's index, which has a page beside each of the main pool's."""
    sizes = {"index_head_dim": 128, "enable_memory_saver": False, "kv_cache_dim": 80}
    pool = DSATokenToKVPool(_TOKENS, host.page_size, 64, host.dtype, 16, 2, "cpu", **sizes)
    return pool, DSAIndexerPoolHost(
        pool.get_device_pool_infos()[1].buffer_info,
        layer_mapping={0: 0, 1: 1},
        target_device_layer_num=2,
        num_host_pages=host.page_num,
        transfer_page_size=host.page_size,
        layout=host.layout,
        buffer_device="cpu",
        dtype=host.dtype,
        pin_memory=False,
    )


def _controller(model, extra, attention, side, rank, arguments):
    backend = {"backend_name": "memlane", "module_path": "memlane.sglang"}
    settings = {
        "device": "cpu",
        "page_size": 32,
        "hicache_mem_layout": "page_first",
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config": json.dumps(
            backend | {"class_name": "MemlaneStorage"} | extra
        ),
    }
    settings |= arguments
    server = ServerArgs(model_path=model, **settings)
    runtime_context.publish(server, role="scheduler", ranks=runtime_context.SpawnRanks(rank))
    # The rank is alone in its group, so it agrees with itself on every hit.
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("gloo", f"file://{folder}/s", world_size=1, rank=0)
    page = settings["page_size"]
    pool, host = _kv_pools(attention, settings["hicache_mem_layout"], page)
    entries = [PoolEntry(PoolName.KV, host, pool, lambda it: it, is_primary_index_anchor=True)]
    if side:
        side_pool, side_host = _state_pools() if side == PoolName.MAMBA else _index_pools(host)
        entries.append(PoolEntry(side, side_host, side_pool, lambda it: it))
    extra, *_ = HybridCacheController.parse_storage_backend_extra_config(
        settings["hicache_storage_backend_extra_config"]
    )
    return HybridCacheController(
        PagedTokenToKVPoolAllocator(_TOKENS, page, pool.dtype, "cpu", pool, False),
        HostPoolGroup(entries),
        page,
        torch.distributed.group.WORLD,
        threading.Event(),
        io_backend="direct",
        storage_backend=settings["hicache_storage_backend"],
        model_name=model,
        storage_backend_extra_config=extra,
    )


def _page_for(pool, key):
    page = pool.get_dummy_flat_data_page()
    random = numpy.random.default_rng(int(key, 16))
    page.view(torch.uint8).numpy()[:] = random.integers(256, size=page.nbytes, dtype=numpy.uint8)
    return page


def _fill(pool, indices, keys):
    for start, key in zip(indices[:: pool.page_size].tolist(), keys, strict=True):
        pool.set_from_flat_data_page(start, _page_for(pool, key))


def _check(pool, indices, keys):
    for start, key in zip(indices[:: pool.page_size].tolist(), keys, strict=False):
        found, wanted = pool.get_data_page(start), _page_for(pool, key)
        assert torch.equal(found.view(torch.uint8), wanted.view(torch.uint8)), "a page has changed"


def _side_transfers(controller, keys):
    if PoolName.INDEXER in controller.mem_pool_host.entry_map:
        return [PoolTransfer(PoolName.INDEXER, indices_from_pool=PoolName.KV)]
    if PoolName.MAMBA not in controller.mem_pool_host.entry_map:
        return None
    indices = controller.mem_pool_host.get_pool(PoolName.MAMBA).alloc(1)
    policy = PoolHitPolicy.TRAILING_PAGES
    return [PoolTransfer(PoolName.MAMBA, host_indices=indices, keys=keys[-1:], hit_policy=policy)]


def _back_up(controller, tokens):
    """Says how many tokens the controller has written."""
    pools = controller.mem_pool_host
    keys = get_storage_hash_str(tokens, None, controller.page_size)
    indices, sides = pools.alloc(len(tokens)), _side_transfers(controller, keys)
    _fill(pools.get_pool(PoolName.KV), indices, keys)
    for it in sides or ():
        _fill(pools.get_pool(it.name), it.host_indices if it.keys else indices, it.keys or keys)
    controller.write_storage(indices, tokens, keys, [], sides)
    return controller.ack_backup_queue.get(timeout=_WAIT).completed_tokens


def _prefetch(controller, tokens):
    """Says how many tokens the controller has restored, once their bytes are checked."""
    pools = controller.mem_pool_host
    keys = get_storage_hash_str(tokens, None, controller.page_size)
    sides = _side_transfers(controller, keys)
    controller.prefetch(CacheRequestHandle("request", 0), tokens, None, [], sides)
    operation = controller.prefetch_hit_queue.get(timeout=_WAIT)
    if not operation.storage_hit_count:
        return 0
    # The pages come back to other slots than those that they left.
    pools.alloc(controller.page_size)
    operation.host_indices = pools.alloc(operation.storage_hit_count)
    controller.prefetch_buffer.put(operation)
    restored, hits = 0, {}
    while not (ack := controller.ack_prefetch_queue.get(timeout=_WAIT)).completed_req:
        restored, hits = ack.completed_tokens or restored, ack.pool_hits or hits
    pages = restored // controller.page_size
    _check(pools.get_pool(PoolName.KV), operation.host_indices, keys[:pages])
    for it in sides or ():
        if it.indices_from_pool:
            _check(pools.get_pool(it.name), operation.host_indices, keys[:pages])
        elif hits.get(it.name):
            _check(pools.get_pool(it.name), it.host_indices, keys[pages - 1 : pages])
        else:
            return 0
    return restored


def _single(controller, key):
    """Says whether the page exists, comes back, is stored, and then comes back."""
    backend, page = controller.storage_backend, _page_for(controller.storage_host_pool, key)

    def comes_back():
        found = backend.get(key)
        return found is not None and torch.equal(found.view(torch.uint8), page.view(torch.uint8))

    return [backend.exists(key), comes_back(), backend.set(key, page), comes_back()]


def serve(model, extra, steps, attention="mha", side=None, rank=0, **arguments):
    """Takes each step, a name with tokens, and gives their results."""
    controller = _controller(model, extra, attention, side, rank, arguments)
    actions = {
        "back_up": _back_up,
        "prefetch": _prefetch,
        "single": _single,
        "close": lambda controller, _: controller.storage_backend.cache.close(),
        "clear": lambda controller, _: controller.clear_storage_backend(),
    }
    try:
        return [actions[name](controller, tokens) for name, tokens in steps]
    finally:
        controller.detach_storage_backend()
