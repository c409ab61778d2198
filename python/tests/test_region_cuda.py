"""Regions under PyTorch's CUDA allocator: `with region:`, graphs, and the driver's memory."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import memlane
from memlane.torch import Region

MIB = 1 << 20
# About a tenth of a second, in clock cycles.
A_WHILE = 200_000_000


def free_memory():
    return torch.cuda.mem_get_info()[0]


def test_allocations_land_in_the_innermost_region(gpu):
    outer, inner = Region(gpu), Region(gpu)
    made = []

    def make(region):
        made.append((region, torch.full((1000,), len(made), device=gpu)))

    for _ in range(2):
        with outer:
            make(outer)
            with inner:
                make(inner)
                with outer:
                    make(outer)
                make(inner)
            make(outer)
        make(None)
    for region in (outer, inner):
        region.sleep()
        region.wake()
    for n, (region, tensor) in enumerate(made):
        assert (tensor in outer, tensor in inner) == (region is outer, region is inner)
        assert tensor.eq(n).all()


def test_each_thread_allocates_in_the_region_that_it_entered(gpu):
    first, second, barrier = Region(gpu), Region(gpu), threading.Barrier(4, timeout=30)

    def make(region):
        with torch.no_grad() if region is None else region:
            barrier.wait()
            tensor = torch.ones(MIB, device=gpu)
            barrier.wait()
        return tensor in first, tensor in second

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(make, [first, first, second, None]))
    assert found == [(True, False), (True, False), (False, True), (False, False)]


def test_gradients_and_optimizer_state_land_in_the_region(gpu):
    region = Region(gpu)
    with region:
        model = torch.nn.Linear(64, 64, device=gpu)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(4, 64, device=gpu)).sum().backward()
        optimizer.step()
    tensors = model.weight, model.weight.grad, optimizer.state[model.weight]["exp_avg"]
    assert all(it in region for it in tensors)
    address = model.weight.data_ptr()
    region.adopt(model)
    assert model.weight.data_ptr() == address


def test_a_sleeping_region_keeps_no_workspace_that_others_need(gpu):
    region, matrix = Region(gpu), torch.ones(64, 16384, device=gpu)
    torch._C._cuda_clearCublasWorkspaces()
    before = torch.cuda.memory_allocated()
    with region:
        matrix @ matrix.T
    assert torch.cuda.memory_allocated() <= before
    region.sleep("discard")
    assert (matrix @ matrix.T).eq(16384).all()


def test_entering_and_sleeping_exclude_each_other(gpu):
    region = Region(gpu)
    with region, pytest.raises(memlane.InvalidError, match="inside"):
        region.sleep()
    region.sleep()
    for context in [region, region.capture()]:
        with pytest.raises(memlane.InvalidError, match="asleep"), context:
            pass
    assert torch.ones(1, device=gpu) not in region


def test_running_out_of_memory_is_pytorchs_error(gpu):
    region = Region(gpu)
    with region:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=gpu)
        assert torch.ones(4, device=gpu) in region


def test_sleep_waits_for_work_on_any_stream(gpu):
    region = Region(gpu)
    with region:
        tensor = torch.zeros(MIB, device=gpu)
    tensor += 1
    # The first sleep pins memory, which could wait by itself.
    region.sleep()
    region.wake()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(A_WHILE)
        tensor += 1
    region.sleep()
    region.wake()
    assert tensor.eq(2).all()


def test_memory_is_freed_only_behind_the_work_on_any_stream(gpu):
    region, stream = Region(gpu), torch.cuda.Stream()
    torch.cuda.empty_cache()
    with region:
        tensor = torch.zeros(16 * MIB, device=gpu)
    memory = region._memory
    del region
    torch.cuda.synchronize()
    # It touches nothing, so that a failure here doesn't take the device from the other tests.
    with torch.cuda.stream(stream):
        torch.cuda._sleep(A_WHILE)
    del tensor
    torch.cuda.empty_cache()
    assert stream.query() and memory.stats()["device"] == 0


@pytest.mark.parametrize("to", ["host", "disk"])
def test_a_graph_replays_after_a_sleep_with_the_latest_weights(gpu, tmp_path, to):
    region, model = Region(gpu, spill_dir=tmp_path), torch.nn.Linear(256, 256).requires_grad_(False)
    batch = torch.randn(8, 256)
    region.adopt(model, batch)
    model(batch)
    with region.capture() as graph:
        output = model(batch).relu()
    assert output in region
    for _ in range(2):
        model.weight.data.mul_(2)
        expected = model(batch).relu()
        region.sleep(to)
        torch.cuda.empty_cache()
        with pytest.raises(memlane.InvalidError, match="asleep"):
            graph.replay()
        region.wake()
        graph.replay()
        torch.testing.assert_close(output, expected)


def test_autograds_thread_allocates_in_the_region_that_captures(gpu):
    region, other, threads = Region(gpu), Region(gpu), []
    weight = torch.ones(MIB, device=gpu, requires_grad=True)
    region.adopt(weight)
    weight.square().sum().backward()
    weight.grad = None
    weight.register_hook(lambda _: threads.append(threading.current_thread()))
    with other, torch.autograd.set_multithreading_enabled(True):
        with region.capture() as graph:
            weight.square().sum().backward()
        after = torch.ones(1, device=gpu)
    assert threads != [threading.current_thread()]
    assert weight.grad in region and after in other
    other.sleep("discard")
    region.sleep()
    region.wake()
    graph.replay()
    assert weight.grad.eq(2).all()


def test_graphs_share_memory_only_within_a_region(gpu):
    region, batch = Region(gpu), torch.ones(16 * MIB, device=gpu)
    (batch + 1).sum()
    with region.capture() as first:
        (batch + 1).sum()
    size = region.stats().size
    with region.capture(share=first) as second:
        total = (batch + 1).sum()
    second.replay()
    assert region.stats().size == size and total == 32 * MIB
    with pytest.raises(memlane.InvalidError, match="share"), Region(gpu).capture(share=first):
        pass


def test_a_region_is_neither_entered_nor_put_to_sleep_in_a_capture(gpu):
    region, tensor = Region(gpu), torch.zeros(4, device=gpu)
    tensor += 1
    with region.capture() as graph:
        tensor += 1
        for call in [region.__enter__, region.sleep]:
            with pytest.raises(memlane.InvalidError, match="captured"):
                call()
    graph.replay()
    assert tensor.eq(2).all()


def test_a_region_may_be_dropped_inside_another(gpu):
    doomed, region = Region(gpu), Region(gpu)
    with doomed:
        kept = torch.ones(MIB, device=gpu)
        torch.ones(16 * MIB, device=gpu)
    with region:
        del doomed
        gc.collect()
        assert kept.clone() in region
    assert kept.eq(1).all()


def test_driver_memory_goes_back_in_sleep_and_at_the_end(gpu):
    region, model = Region(gpu), torch.nn.Linear(8192, 8192, bias=False, device=gpu)
    gc.collect()
    torch.cuda.empty_cache()
    before = free_memory()
    region.adopt(model)
    assert free_memory() > before - 64 * MIB
    region.sleep()
    assert free_memory() > before + 192 * MIB
    region.wake()
    del region
    assert free_memory() < before + 64 * MIB
    del model
    torch.cuda.empty_cache()
    assert free_memory() > before + 192 * MIB


def test_driver_memory_that_is_short_fails_a_wake_until_there_is_room(gpu):
    region = Region(gpu)
    with region:
        tensors = [torch.full((64 * MIB,), n, dtype=torch.int32, device=gpu) for n in range(3)]
    region.sleep()
    torch.cuda.empty_cache()
    hog = torch.empty(free_memory() - 400 * MIB, dtype=torch.uint8, device=gpu)
    try:
        with pytest.raises(memlane.NoRoomError):
            region.wake()
        assert region.asleep and region.stats().device == 0
    finally:
        del hog
    # It is in PyTorch's cache now.
    region.wake()
    assert all(tensor.eq(n).all() for n, tensor in enumerate(tensors))


def test_a_sleep_seals_the_gradients_of_a_model_outside_the_region(gpu):
    region, model = Region(gpu), torch.nn.Linear(64, 64, device=gpu)
    with region:
        model(torch.ones(4, 64, device=gpu)).sum().backward()
    region.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        model.weight.grad.sum().item()
    region.wake()
    assert model.weight.grad.eq(4).all()
