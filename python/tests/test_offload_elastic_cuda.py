"""A default budget beside PyTorch's allocator. These tests fill the GPU, so they must run alone."""

import copy
import gc
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import memlane.torch
from memlane.torch import offload
from memlane.torch._offload.elastic import guarded_calls

MIB, GIB = 1 << 20, 1 << 30
WIDTH, LAYERS = 4096, 96
SIZE = LAYERS * WIDTH * WIDTH * 4


@pytest.fixture(autouse=True)
def empty_gpu(gpu):
    gc.collect()
    torch.cuda.empty_cache()
    if free() < 20 * GIB:
        pytest.skip("needs 20 GiB free on the GPU")
    with torch.no_grad():
        yield
    gc.collect()
    torch.cuda.empty_cache()


def free():
    return torch.cuda.mem_get_info()[0]


def report(when, handle):
    """Prints what a failure would need, and gives the store's figures."""
    stats, ours = handle.stats(), torch.cuda.memory_stats()
    figures = {
        "free": free(),
        "PyTorch's": torch.cuda.memory_reserved(),
        "in tensors": torch.cuda.memory_allocated(),
        "budget": stats.budget["device"],
        "reserved": stats.reserved,
        "used": stats.used["device"],
        "pinned": stats.pinned,
        "loaded": loaded(handle),
    }
    sizes = ", ".join(f"{name} {size // MIB}" for name, size in figures.items())
    print(f"{when}: {sizes} MiB; {ours.get('num_alloc_retries')} retries; {stats.fallbacks}")
    return stats


def loaded(handle):
    moved = handle.stats().moved
    return moved["host", "device"] + moved["file", "device"]


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.fixture
def ballast(empty_gpu):
    """Fills the GPU but for so much, until the test ends. No default budget may be alive."""
    held = []

    def fill(leaving):
        torch.cuda.empty_cache()
        held.append(take(free() - leaving))

    yield fill
    held.clear()


def stack():
    """6 GiB on the GPU, an input, and what they give."""
    torch.manual_seed(1)
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False, device="cuda") for _ in range(LAYERS)]
    for layer in layers:
        layer.weight.mul_(3**0.5)
    model, x = torch.nn.Sequential(*layers), torch.randn(8, WIDTH, device="cuda")
    return model, x, model(x)


def test_pytorchs_calls_of_the_driver_are_found(gpu):
    assert {"cudaMalloc", "hipMalloc"} & set(guarded_calls(gpu)), torch.__version__


def test_lowering_a_stores_budget_gives_the_driver_its_memory(gpu):
    store = memlane.Store(gpu, device_budget=GIB, host_budget=GIB)
    buffers = [store.put(torch.full((25 * MIB,), float(it), device=gpu)) for it in range(10)]
    torch.cuda.synchronize()
    before = free()
    store.set_device_budget("256MiB")
    print(f"{(free() - before) // MIB} MiB came back", store.stats())
    assert free() - before >= 640 * MIB
    store.set_device_budget("10%")
    assert store.stats().reserved >= torch.cuda.mem_get_info()[1] // 10
    for value, buffer in enumerate(buffers):
        with memlane.torch.read(buffer) as tensor:
            assert (tensor == value).all()


def test_a_model_that_fits_stays_whole_and_takes_only_its_size():
    model, x, expected = stack()
    handle = offload(model)
    assert all(torch.equal(model(x), expected) for _ in range(3))
    stats = report("after three passes", handle)
    assert stats.used["device"] == SIZE <= stats.reserved <= SIZE + 4 * MIB
    assert (loaded(handle), stats.pinned) == (0, 0)
    assert torch.cuda.memory_reserved() < GIB


def test_a_large_tensor_between_passes_gets_the_memory_and_gives_it_back():
    model, x, expected = stack()
    handle = offload(model)
    model(x)
    report("whole", handle)
    tensor = take(free() + SIZE // 3)
    stats = report("beside the tensor", handle)
    assert stats.reserved <= SIZE * 2 // 3 and free() >= 256 * MIB
    tensor[:: 64 * MIB] = 7
    assert all(torch.equal(model(x), expected) for _ in range(3))
    assert (tensor[:: 64 * MIB] == 7).all()

    del tensor
    assert all(torch.equal(model(x), expected) for _ in range(8))
    before = loaded(handle)
    assert torch.equal(model(x), expected)
    stats = report("after the tensor", handle)
    assert stats.budget["device"] >= SIZE and loaded(handle) == before


def test_an_operation_that_holds_a_lease_gets_memory_for_its_result(ballast):
    model, x, _ = stack()
    # The last weight lies at the end of the budget, which is the part that goes back.
    rows = x.repeat(3 * GIB // x.nbytes, 1)
    expected = model[-1](rows)[::1001].clone()
    ballast(leaving=2 * GIB + 256 * MIB)
    handle = offload(model)
    model(x)
    before = report("whole", handle)
    assert free() < 3 * GIB and before.budget["device"] > SIZE - GIB
    found = model[-1](rows)
    after = report("with the result", handle)
    assert torch.equal(found[::1001], expected)
    assert after.reserved < before.reserved - GIB // 2


def test_a_long_prompt_generates_the_same_on_a_full_gpu(ballast):
    import transformers

    torch.manual_seed(1)
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 20}
    config = transformers.LlamaConfig(vocab_size=4000, max_position_embeddings=4096, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = [torch.randint(1, 4000, shape) for shape in [(1, 16), (5, 2048), (1, 16)]]
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def run(prompt):
        # PyTorch doesn't count cuDNN's attention as deterministic.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            return torch.stack(model.generate(prompt, **options).logits)

    expected = [run(it) for it in prompts]
    assert torch.equal(run(prompts[1]), expected[1]), "the resident model differs from itself"
    # The long prompt's cache alone takes over 3 GiB.
    ballast(leaving=2 * GIB + 256 * MIB)
    handle = offload(model)
    budgets = []
    for prompt, logits in zip(prompts, expected, strict=True):
        assert torch.equal(run(prompt), logits)
        budgets.append(report(f"after {tuple(prompt.shape)}", handle).budget["device"])
    assert budgets[1] < budgets[0] - GIB


def test_a_budget_that_was_given_is_kept_and_a_hopeless_request_takes_nothing():
    model, x, expected = stack()
    fixed = copy.deepcopy(model[:16])
    handles = offload(model), offload(fixed, "512MiB")
    with pytest.raises(torch.OutOfMemoryError):
        take(free() + SIZE + 256 * MIB)
    budgets = [report("after the refusal", it).budget["device"] for it in handles]
    assert budgets == [SIZE, 512 * MIB] and torch.equal(model(x), expected)


def test_other_threads_and_graphs_allocate_while_passes_run():
    model, x, expected = stack()
    handle = offload(model)
    graph, total = torch.cuda.CUDAGraph(), torch.zeros(MIB, device="cuda")
    with torch.cuda.graph(graph):
        total += torch.ones(64 * MIB, device="cuda")[:MIB]
    graph.replay()
    assert (total == 1).all()

    size, failures = free() + SIZE // 4, []

    def allocate():
        try:
            for _ in range(4):
                with torch.cuda.stream(torch.cuda.Stream()):
                    take(size)[:MIB].fill_(1).sum().item()
                torch.cuda.empty_cache()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=allocate, daemon=True)
    thread.start()
    for _ in range(12):
        assert torch.equal(model(x), expected)
    thread.join(90)
    report("after the thread", handle)
    assert not thread.is_alive() and not failures


SCRIPT = """
import sys, time, torch, test_offload_elastic_cuda as it
torch.set_grad_enabled(False)
model, x, expected = it.stack()
handle = it.offload(model)
calls = it.guarded_calls(handle.device)
print("guarded:", calls)
assert ("cuMemCreate" in calls) == (sys.argv[1] == "guarded")
it.report("whole", handle)
tensor = it.take(it.free() + (it.SIZE // 3 if calls else -it.GIB // 2))
for _ in range(100):
    assert torch.equal(model(x), expected)
    if handle.stats().reserved < it.SIZE:
        break
    time.sleep(0.02)
assert it.report("beside the tensor", handle).reserved < it.SIZE
"""


@pytest.mark.parametrize(
    ("setting", "kind"),
    [("expandable_segments:True", "guarded"), ("backend:cudaMallocAsync", "between passes")],
)
def test_it_gives_way_to_pytorchs_other_allocators(setting, kind):
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    settings = {"PYTORCH_CUDA_ALLOC_CONF": setting, "PYTHONPATH": paths}
    command = [sys.executable, "-c", SCRIPT, kind]
    ran = subprocess.run(command, env=os.environ | settings, capture_output=True, timeout=120)
    print(ran.stdout.decode(), ran.stderr.decode()[-3000:])
    assert ran.returncode == 0
