import gc

import pytest
import torch

import memlane
import memlane.torch
from memlane._native import RowCache

ROWS, WIDTH = 12, 32768
ROW_LEN = 2 * WIDTH


@pytest.fixture
def table():
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()


def cache_of(table, device, slots, **settings):
    store = memlane.Store(device, **{"device_budget": "4MiB", "host_budget": "4MiB", **settings})
    buffer = store.put(table)
    return store, buffer, RowCache(buffer, ROW_LEN, slots)


def stream_of(device):
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


def gather_into(out, cache, indices, **options):
    where = (indices.data_ptr(), indices.numel(), indices.element_size(), out.data_ptr())
    cache.gather(*where, stream_of(out.device), **options)


def gather(cache, indices, device, dtype=torch.int64, **options):
    indices = torch.tensor(indices, dtype=dtype, device=device)
    out = torch.ones(len(indices), WIDTH, dtype=torch.bfloat16, device=device)
    gather_into(out, cache, indices, **options)
    out = out.cpu()
    cache.check()
    return out


def last(cache):
    return cache.stats()["last_hits"], cache.stats()["last_misses"]


@pytest.mark.parametrize("coding", ["always", "never"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_only_missing_rows_move(table, device, coding, dtype):
    store, _, cache = cache_of(table, device, 3, coding=coding)
    assert not any("host budget" in it for it in store.stats().fallbacks)
    before = store.stats().moved_stored["host", "device"]
    calls = [([1, 2, 1], (0, 2)), ([2, 5], (1, 1)), ([7, 2], (1, 1)), ([1, 5, 0, 3, 4], (1, 4))]
    for indices, counts in calls:
        assert torch.equal(gather(cache, indices, device, dtype), table[indices])
        assert last(cache) == counts
    stats = cache.stats()
    assert (stats["calls"], stats["hits"], stats["misses"]) == (4, 3, 8)
    assert stats["bytes"] < 6 * ROW_LEN if coding == "always" else stats["bytes"] == 8 * ROW_LEN
    assert store.stats().moved_stored["host", "device"] - before == stats["bytes"]


def test_a_bad_index_raises_once_and_minus_one_can_be_skipped(table, device):
    _, _, cache = cache_of(table, device, 2)
    for bad in [ROWS, -1]:
        with pytest.raises(IndexError, match=f"index {bad} .* {ROWS} rows") as caught:
            gather(cache, [0, bad], device)
        assert isinstance(caught.value, memlane.InvalidError)
        assert (caught.value.index, caught.value.rows) == (bad, ROWS)
    out = gather(cache, [-1, 3], device, skip_negative=True)
    assert (out[0] == 1).all() and torch.equal(out[1], table[3])


def test_a_table_that_the_host_cannot_hold_is_served_but_not_captured(table, device, tmp_path):
    store, _, cache = cache_of(table, device, 2, host_budget=0, spill_dir=tmp_path)
    assert any("host budget" in it for it in store.stats().fallbacks)
    for counts in [(0, 2), (2, 0)]:
        assert torch.equal(gather(cache, [4, 9, 4], device), table[[4, 9, 4]])
        assert last(cache) == counts
    with pytest.raises(memlane.Error, match="host budget" if device.type == "cuda" else "graphs"):
        gather(cache, [1], device, is_captured=True)


def test_a_cached_table_cannot_be_written(table, device):
    _, buffer, cache = cache_of(table, device, 2)
    with pytest.raises(memlane.InvalidError, match="row cache"), memlane.torch.write(buffer):
        pass
    assert torch.equal(gather(cache, [1], device), table[[1]])


def test_a_graph_replays_with_new_indices_and_outlives_the_store(table, gpu):
    store, buffer, cache = cache_of(table, gpu, 3, coding="always")
    spare = RowCache(buffer, ROW_LEN, 1)
    gather(spare, [0], gpu)
    indices = torch.zeros(2, dtype=torch.int64, device=gpu)
    out = torch.zeros(2, WIDTH, dtype=torch.bfloat16, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gather_into(out, cache, indices + 1, is_captured=True)
        del spare
        doubled = out * 2
    assert cache.stats()["calls"] == 0

    def replay(cache, rows, delay=0):
        indices.copy_(torch.tensor(rows) - 1)
        torch.cuda._sleep(delay)
        cache.before_replay(stream_of(gpu))
        graph.replay()
        cache.after_replay(stream_of(gpu))

    for rows, counts in [([1, 2], (0, 2)), ([2, 3], (1, 1)), ([4, 1], (1, 1))]:
        replay(cache, rows)
        assert torch.equal(doubled.cpu(), table[rows] * 2) and last(cache) == counts
    replay(cache, [1, 99])
    assert not out[1].any()
    with pytest.raises(IndexError, match="index 99"):
        cache.check()

    replay(cache, [7, 8], delay=100_000_000)
    del store, buffer, cache
    gc.collect()
    assert torch.equal(out.cpu(), table[[7, 8]])
