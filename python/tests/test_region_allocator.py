"""The functions that PyTorch's allocator calls, driven directly."""

import ctypes
import threading

from regions import MIB

from memlane import _native


def entry_points(memory):
    size, number, pointer = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
    allocate = ctypes.CFUNCTYPE(pointer, size, number, pointer)(memory.functions[0])
    free = ctypes.CFUNCTYPE(None, pointer, size, number, pointer)(memory.functions[1])
    return lambda size: allocate(size, 0, None), lambda address: free(address, 0, 0, None)


def test_each_allocator_serves_its_own_region_from_any_thread():
    memories = [_native.Region("cpu", None, None) for _ in range(40)]
    addresses = {}

    def allocate(memory):
        addresses[memory] = entry_points(memory)[0](2 * MIB)

    threads = [threading.Thread(target=allocate, args=(it,)) for it in memories]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for memory, address in addresses.items():
        assert [it for it in memories if it.owns(address)] == [memory]
        entry_points(memory)[1](address)
        assert memory.stats()["device"] == 0
    assert len(addresses) == 40


def test_the_allocator_answers_null_when_it_cannot_serve():
    memory = _native.Region("cpu", None, None)
    allocate, _ = entry_points(memory)
    assert allocate(1 << 60) is None and allocate((1 << 64) - 1) is None
    memory.sleep("host")
    assert allocate(2 * MIB) is None
    del memory
    assert allocate(2 * MIB) is None


def test_pytorchs_segments_take_no_more_memory_than_their_sizes():
    memory = _native.Region("cpu", None, None)
    allocate, free = entry_points(memory)
    addresses = [allocate(size * MIB) for size in [2, 20] * 7]
    for n, address in enumerate(addresses):
        ctypes.memset(address, n + 1, 1)
    memory.sleep("host")
    memory.wake()
    assert [ctypes.string_at(it, 1)[0] for it in addresses] == list(range(1, 15))
    assert memory.stats()["device"] == 7 * 22 * MIB
    for address in addresses:
        free(address)
    assert memory.stats()["device"] == memory.stats()["host"] == 0


def test_there_is_no_end_to_regions_that_come_and_go():
    functions = {_native.Region("cpu", None, None).functions for _ in range(1100)}
    assert 1 < len(functions) < 1100
