"""What regions do on any device. `test_region_cuda.py` has what needs PyTorch's CUDA allocator."""

import copy
import ctypes
import gc
import io
import os
import resource
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import memlane
from memlane import _native
from memlane.torch import Region

MIB = 1 << 20


def filled(region, *sizes):
    """Tensors in the region, and copies of them outside it."""
    expected = [torch.randint(1, 1 << 30, (size // 4,), dtype=torch.int32) for size in sizes]
    tensors = [it.clone() for it in expected]
    region.adopt(*tensors)
    return tensors, expected


def same(tensors, expected):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(tensors, expected, strict=True))


def mlp():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


def is_mapped(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access = line.split()[:2]
        start, end = (int(it, 16) for it in span.split("-"))
        if start <= address < end:
            return access.startswith("rw")
    return False


@contextmanager
def limit(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("to", ["host", "disk"])
def test_tensors_wake_with_their_addresses_and_latest_values(device, tmp_path, to):
    region = Region(device, spill_dir=tmp_path)
    tensors, expected = filled(region, 4, 1000, 3 * MIB, 33 * MIB)
    addresses = [it.data_ptr() for it in tensors]
    for _ in range(2):
        region.sleep(to)
        stats = region.stats()
        assert region.asleep and stats.device == 0
        assert getattr(stats, to) == stats.host + stats.disk == stats.size >= 36 * MIB
        region.wake()
        assert same(tensors, expected) and [it.data_ptr() for it in tensors] == addresses
        for tensor in (*tensors, *expected):
            tensor.data.add_(1)
    stats = region.stats()
    assert (stats.sleeps, stats.wakes) == (2, 2)
    assert stats.saved == stats.restored == 2 * stats.size
    assert (stats.host, stats.disk) == (stats.size if to == "host" else 0, 0)


def test_a_discarded_region_wakes_as_zeros(device):
    region = Region(device, frozen=True)
    (tensor,), _ = filled(region, MIB)
    region.sleep()
    region.wake()
    region.sleep("discard")
    assert region.stats().host == 0
    region.wake()
    assert not tensor.any()


@pytest.mark.parametrize("to", ["host", "disk"])
def test_a_frozen_region_is_written_once_until_it_is_unfrozen(device, tmp_path, to):
    region = Region(device, spill_dir=tmp_path, frozen=True)
    tensors, expected = filled(region, MIB)
    for _ in range(3):
        region.sleep(to)
        region.wake()
    assert same(tensors, expected) and region.stats().saved == region.stats().size
    region.frozen = False
    tensors[0].data.fill_(7)
    # Freezing it again doesn't bring the old copy back.
    region.frozen = True
    region.sleep(to)
    region.wake()
    assert region.frozen and tensors[0].eq(7).all()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_region_grows_between_sleeps(device, frozen):
    region, tensors, expected = Region(device, frozen=frozen), [], []
    for _ in range(3):
        more = filled(region, 4096, 2 * MIB)
        tensors, expected = tensors + more[0], expected + more[1]
        region.sleep()
        region.wake()
        assert same(tensors, expected)


def test_sleeping_and_waking_twice_are_harmless(device, tmp_path):
    region = Region(device, spill_dir=tmp_path)
    region.sleep("disk")
    region.wake()
    tensors, expected = filled(region, MIB)
    for to in ["host", "host", "disk", "disk", "host"]:
        region.sleep(to)
    stats = region.stats()
    assert (stats.host, stats.disk, stats.saved) == (0, stats.size, 2 * stats.size)
    region.wake()
    tensors[0] += 1
    region.wake()
    assert same(tensors, [expected[0] + 1])


def test_regions_sleep_apart(device):
    first, second = Region(device), Region(device)
    ours, theirs = filled(first, 4096), filled(second, 4096)
    assert ours[0][0] in first and ours[0][0] not in second and ours[1][0] not in first
    first.sleep("discard")
    assert same(*theirs)
    with pytest.raises(memlane.InvalidError, match="another region"):
        second.adopt(ours[0][0])


def test_a_refused_sleep_leaves_the_region_awake(device):
    region = Region(device, host_budget="1MiB")
    both = filled(region, 2 * MIB)
    with pytest.raises(memlane.NoRoomError, match="host_budget") as caught:
        region.sleep("host")
    assert (caught.value.asked, caught.value.budget) == (region.stats().size, MIB)
    with pytest.raises(memlane.NoRoomError, match="spill_dir"):
        region.sleep("disk")
    with pytest.raises(memlane.InvalidError, match="host, disk or discard"):
        region.sleep("tape")
    assert not region.asleep and same(*both)


def test_what_the_host_budget_cannot_hold_goes_to_disk(device, tmp_path):
    region = Region(device, host_budget="40MiB", spill_dir=tmp_path)
    both = filled(region, 32 * MIB, 32 * MIB)
    region.sleep("host")
    assert (region.stats().host, region.stats().disk) == (32 * MIB, 32 * MIB)
    region.wake()
    assert same(*both)


def test_a_failed_sleep_loses_nothing_and_keeps_no_stale_copy(device, tmp_path):
    region = Region(device, host_budget="40MiB", spill_dir=tmp_path)
    tensors, expected = filled(region, 32 * MIB, 32 * MIB)
    with limit(resource.RLIMIT_FSIZE, 8 * MIB), pytest.raises(memlane.NoRoomError):
        region.sleep("host")
    assert not region.asleep and same(tensors, expected)
    for tensor in (*tensors, *expected):
        tensor += 1
    region.sleep("host")
    region.wake()
    assert same(tensors, expected)


def test_a_spill_directory_that_cannot_be_used_is_refused_at_once(device, tmp_path):
    (tmp_path / "spill").touch()
    with pytest.raises(memlane.IoError, match="spill"):
        Region(device, spill_dir=tmp_path / "spill")


def test_a_failed_wake_takes_no_memory_and_can_be_tried_again(device, tmp_path):
    region = Region(device, spill_dir=tmp_path)
    both = filled(region, 20 * MIB)
    region.sleep("disk")
    descriptors = Path("/proc/self/fd").iterdir()
    spill = next(it for it in descriptors if it.resolve().is_relative_to(tmp_path))

    def flip():
        with spill.open("r+b") as file:
            byte = os.pread(file.fileno(), 1, MIB)
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), MIB)
            os.fsync(file.fileno())

    flip()
    with pytest.raises(memlane.DataError):
        region.wake()
    assert region.asleep and region.stats().device == 0
    flip()
    region.wake()
    assert same(*both)


def test_a_wake_without_enough_memory_is_all_or_none():
    region = Region("cpu")
    both = filled(region, 32 * MIB, 32 * MIB)
    addresses = [it.data_ptr() for it in both[0]]
    region.sleep()
    status = Path("/proc/self/status").read_text()
    data = int(status.split("VmData:")[1].split()[0]) * 1024
    with limit(resource.RLIMIT_DATA, data + 48 * MIB), pytest.raises(memlane.NoRoomError):
        region.wake()
    assert region.asleep and not any(map(is_mapped, addresses))
    region.wake()
    assert same(*both)


def test_an_interrupted_sleep_or_wake_loses_nothing(tmp_path):
    region = Region("cpu", spill_dir=tmp_path)
    tensor = torch.ones(64 * MIB, dtype=torch.int32)
    region.adopt(tensor)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for call, asleep in [(lambda: region.sleep("disk"), True), (region.wake, False)]:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                call()
            assert region.asleep == asleep
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert tensor.min() == tensor.max() == 1


def test_threads_may_sleep_and_wake_at_once(device):
    region = Region(device)
    both = filled(region, MIB)

    def churn():
        for _ in range(10):
            region.sleep()
            region.wake()

    threads = [threading.Thread(target=churn) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert region.stats().sleeps == region.stats().wakes > 0 and same(*both)


def test_adoption_keeps_identities_ties_views_and_gradients(device):
    model = mlp()
    flat = torch.arange(24.0)
    model.register_buffer("left", flat[2:14].view(3, 4).t())
    model.register_buffer("right", flat[10:])
    model.register_buffer("empty", torch.empty(0, 3))
    model.register_buffer("conjugate", torch.tensor([1 + 2j]).conj())
    with torch.inference_mode():
        model.register_buffer("inferred", torch.ones(2))
    model.view = flat[10:12]
    model(torch.randn(4, 8)).square().sum().backward()
    parameters = list(model.parameters())
    values = [it.clone() for it in (*parameters, *model.buffers(), *(p.grad for p in parameters))]

    region = Region(device)
    region.adopt(model)
    size = region.stats().size
    region.adopt(model)
    assert region.stats().size == size
    region.sleep()
    region.wake()

    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    tensors = [*parameters, *model.buffers(), *(it.grad for it in parameters)]
    assert same(tensors, values) and model[0].weight is model[2].weight
    assert all(it.device == device and (it in region or not it.numel()) for it in tensors)
    model.right[0] = -1
    assert model.left[0, 2] == model.view[0] == -1


def test_training_goes_on_through_adoption_and_sleep(device):
    def train(region):
        model = mlp().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        batch = torch.randn(4, 8).to(device)
        for step in range(4):
            optimizer.zero_grad(set_to_none=False)
            model(batch).square().sum().backward()
            optimizer.step()
            if region is not None and step > 0:
                region.adopt(model, optimizer)
                assert all(state["exp_avg"] in region for state in optimizer.state.values())
                region.sleep()
                region.wake()
        return list(model.parameters())

    assert same(train(Region(device)), train(None))


def test_what_cannot_be_adopted_is_refused_before_anything_moves(device):
    region, model = Region(device), mlp()
    for thing in [
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
        torch.nn.LazyLinear(2),
        3,
    ]:
        with pytest.raises(memlane.InvalidError):
            region.adopt(model, thing)
    assert region.stats().size == 0


def test_using_a_sleeping_model_is_an_error(device):
    region, model = Region(device), mlp()
    region.adopt(model)
    batch, state = torch.ones(2, 8, device=device), copy.deepcopy(model.state_dict())
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    copies = copy.deepcopy(model), torch.load(saved, weights_only=False)
    region.sleep()
    for use in [
        lambda: model(batch),
        lambda: model[2](batch),
        model.state_dict,
        lambda: model.load_state_dict(state),
        lambda: region.adopt(torch.ones(1)),
    ]:
        with pytest.raises(memlane.InvalidError, match="asleep"):
            use()
    outputs = [it(batch) for it in copies]
    region.wake()
    assert same(outputs, [model(batch)] * 2)


def test_an_adopted_model_compiles_whole():
    region, model, batch = Region("cpu"), mlp().eval(), torch.ones(2, 8)
    region.adopt(model)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(batch), model(batch))


def test_a_llama_generates_the_same_after_each_sleep(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    prompt = torch.tensor([[1, 5, 9]], device=device)

    @torch.no_grad()
    def outputs(model):
        return model(prompt).logits, model.generate(prompt, max_new_tokens=4, do_sample=False)

    expected = outputs(copy.deepcopy(model).to(device))
    region = Region(device, spill_dir=tmp_path)
    region.adopt(model)
    for to in ["host", "disk"]:
        region.sleep(to)
        with pytest.raises(memlane.InvalidError, match="asleep"):
            outputs(model)
        region.wake()
        assert same(outputs(model), expected)


def test_entering_a_region_on_the_cpu_says_what_to_do():
    region = Region("cpu")
    for context in [region, region.capture()]:
        with pytest.raises(memlane.UnsupportedError, match="adopt"), context:
            pass


def test_tensors_outlive_their_region(device):
    both = filled(Region(device), 4096, 33 * MIB)
    gc.collect()
    torch.cuda.empty_cache()
    assert same(*both)


def test_memory_goes_back_with_the_last_tensor():
    (tensor,), _ = filled(Region("cpu"), 4096)
    address, view = tensor.data_ptr(), tensor[1:]
    del tensor
    assert is_mapped(address)
    del view
    assert not is_mapped(address)


def test_a_tensor_may_die_in_its_sleep(device):
    region = Region(device)
    tensors, expected = filled(region, 4096, 4096, 33 * MIB)
    region.sleep()
    del tensors[1:]
    torch.cuda.empty_cache()
    region.wake()
    assert same(tensors, expected[:1])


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


ENDING = """
import gc, sys, torch, memlane
from memlane.torch import Region

device, folder = sys.argv[1:]
regions = [Region(device, spill_dir=folder) for _ in range(4)]
models = [torch.nn.Linear(64, 64) for _ in regions]
for region, model in zip(regions, models):
    region.adopt(model)
expected = [model.weight.cpu().clone() for model in models]
regions[0].sleep("host")
regions[1].sleep("disk")

def in_worker(batch):
    try:
        regions[0].wake()
    except memlane.InvalidError as error:
        regions.clear()
        if device == "cpu":
            models.clear()
        gc.collect()
        return str(error)

del region, model
options = dict(num_workers=1, collate_fn=in_worker, multiprocessing_context="fork", timeout=60)
(answer,) = torch.utils.data.DataLoader([0], **options)
assert "forked" in answer
for n, to in enumerate(["host", "disk"]):
    regions[n].wake()
    assert torch.equal(models[n].weight.cpu(), expected[n])
    regions[n].sleep(to)
del regions[3]
print("done")
"""


def test_a_forked_worker_and_the_exit_do_no_harm(device, tmp_path):
    command = [sys.executable, "-c", ENDING, str(device), tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "done\n"), ended.stderr


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_example_answers_the_same_in_every_round(
    device, on_disk, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("transformers")
    example = str(Path(__file__).parents[1] / "examples" / "serve_in_turn.py")
    options = ["--device", str(device), *(["--spill-dir", str(tmp_path)] if on_disk else [])]
    monkeypatch.setattr(sys, "argv", [example, *options])
    runpy.run_path(example, run_name="__main__")
    answers = [line.split(";")[0] for line in capsys.readouterr().out.splitlines()]
    assert answers[:3] == answers[3:] and len({it.split(":")[1] for it in answers}) == 3
