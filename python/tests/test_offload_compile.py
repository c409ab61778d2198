"""A compiled offloaded model gives the bits of the resident model that is compiled alike."""

import copy
import gc

import pytest
import torch
import torch._inductor.config
from models import llama, loaded, mixture, size_of, tokens
from quantizers import some
from torch import nn

from memlane.torch import offload

pytestmark = pytest.mark.usefixtures("no_grad")
INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    # Inductor would choose among reductions by timing them, anew for each model.
    with torch._inductor.config.patch(deterministic=True):
        yield
    torch.compiler.reset()


def small(**changes):
    return llama(num_hidden_layers=1, **changes)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("share", some([0.3, 0.8, 2], 0.3), ids=["tight", "most", "all"])
def test_a_whole_graph_gives_the_resident_bits_and_holds_no_lease(backend, share, device):
    model = small(tie_word_embeddings=share == 0.8)
    resident = copy.deepcopy(model).to(device)
    offloaded = offload(model, int(size_of(model) * share), device=device)
    ours, theirs = (torch.compile(it, fullgraph=True, backend=backend) for it in (model, resident))
    gc.disable()
    try:
        for step in range(3):
            ids = tokens(device) // (step + 1)
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                assert torch.equal(
                    ours(ids, use_cache=False).logits, theirs(ids, use_cache=False).logits
                )
        assert torch.equal(model(ids).logits, resident(ids).logits)
    finally:
        gc.enable()
    assert (loaded(offloaded) > 0) == (share < 1)


def layers(count):
    torch.manual_seed(1)
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(count)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_blocks_that_are_compiled_one_by_one_share_their_code(mode, backend, device):
    model, x = layers(20), torch.randn(3, 64, device=device)
    expected = copy.deepcopy(model).to(device)(x)
    offload(model, size_of(model) // 2, device=device)
    for block in model:
        block.compile(fullgraph=True, backend=backend)
    with mode():
        assert all(torch.equal(model(x), expected) for _ in range(3))


def test_compiled_code_sees_a_weight_that_was_written_and_is_whole_after_an_undo(device):
    model, x = layers(12), torch.randn(3, 64, device=device)
    resident = copy.deepcopy(model).to(device)
    offloaded = offload(model, size_of(model) // 2, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), resident(x))
    for weight in (*model.parameters(), *resident.parameters()):
        weight.mul_(1.5)
    assert torch.equal(compiled(x), resident(x))
    offloaded.undo(device)
    assert torch.equal(compiled(x), resident(x))


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("experts", some(["grouped_mm", "batched_mm"], "grouped_mm"))
def test_a_compiled_mixture_takes_only_its_chosen_experts(backend, experts, device):
    model = mixture(torch.bfloat16, experts, num_hidden_layers=1)
    resident = copy.deepcopy(model).to(device)
    offloaded = offload(model, size_of(model) * 2 // 3, device=device)
    ours, theirs = (torch.compile(it, fullgraph=True, backend=backend) for it in (model, resident))
    for token in range(1, 5):
        ids = torch.tensor([[token]], device=device)
        assert torch.equal(ours(ids, use_cache=False).logits, theirs(ids, use_cache=False).logits)
    rows = offloaded.stats().rows
    assert rows.passes == 4 and 4 * 4 <= rows.hits + rows.misses <= 4 * 5
    assert loaded(offloaded) < size_of(model) // 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [small, lambda: mixture(torch.bfloat16)], ids=["dense", "mixture"]
)
def test_generate_with_a_static_cache_gives_the_resident_bits(build, device):
    import transformers

    model = build()
    resident = copy.deepcopy(model).to(device)
    offload(model, size_of(model) // 2, device=device)
    # The library compiles by itself only on a GPU, unless it is told to.
    settings = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead")
    settings._compile_all_devices = True
    options = GREEDY | {"cache_implementation": "static", "compile_config": settings}
    for _ in range(2):
        ours, theirs = (it.generate(tokens(device), **options).logits for it in (model, resident))
        assert torch.equal(torch.stack(ours), torch.stack(theirs))
    assert hasattr(model, "_compiled_call")
