"""Twenty steps of each kind of training give the resident run's losses and weights."""

import contextlib
import copy
import gc
from pathlib import Path

import pytest
import torch
from models import llama, mixture, size_of
from quantizers import flux, need, settings, some, stored_sizes
from training import (
    Habits,
    delayed_copies,
    differences,
    half_of,
    small_llama,
    train,
    trainable,
    with_lora,
)
from transformers import AutoModelForCausalLM

from memlane.torch import (
    from_pretrained,
    handle,
    offload,
    offload_activations,
    offload_optimizer,
)

pytestmark = [pytest.mark.usefixtures("deterministic"), pytest.mark.filterwarnings("ignore")]

KINDS = ["lora after", "lora before", "activations", "optimizer", "weights", "everything"]
HABITS = {
    "plain": Habits(),
    "checkpointing": Habits(checkpointing="yes"),
    "reentrant": Habits(checkpointing="reentrant"),
    "autocast": Habits(autocast=True),
    "accumulation": Habits(accumulation=2),
    "clipping": Habits(clip=0.5),
    "tied": Habits(tied=True),
    "all": Habits("yes", True, 2, 0.5, True),
    "delayed": Habits(accumulation=2, clip=0.5),
}


def adamw(model):
    return torch.optim.AdamW(trainable(model), lr=3e-3)


def prepared(kind, habits, device):
    """The model, its optimizer, what its forward passes run in, and whose statistics to ask for."""
    model, saving = small_llama(tied=habits.tied).to(device), None
    if kind == "lora before":
        model = with_lora(model)
    if kind not in ("activations", "optimizer"):
        watched = offload(model, half_of(model), host_budget="16MiB", device=device)
    if kind == "lora after":
        model = with_lora(model)
    optimizer = adamw(model)
    if kind in ("optimizer", "everything"):
        watched = handle(offload_optimizer(optimizer))
    if kind == "everything":
        saving = offload_activations(model, min_size=4096)
    if kind == "activations":
        watched = saving = offload_activations(device=device, device_budget="128KiB", min_size=4096)
    return model, optimizer, saving, watched


@pytest.mark.parametrize("habit", some(HABITS, "all"))
@pytest.mark.parametrize("kind", some(KINDS, "lora after", "everything"))
def test_twenty_steps_give_the_resident_bits(kind, habit, device):
    habits = HABITS[habit]
    resident = small_llama(tied=habits.tied).to(device)
    resident = with_lora(resident) if "lora" in kind else resident
    expected = train(resident, adamw(resident), device, habits)
    with delayed_copies() if habit == "delayed" else contextlib.nullcontext():
        model, optimizer, saving, watched = prepared(kind, habits, device)
        assert train(model, optimizer, device, habits, saving=saving) == expected
    assert not differences(model, resident) and expected[-2] != expected[0]
    stats = watched.stats()
    assert stats.evictions > 20 and stats.peak["device"] <= stats.budget["device"]
    if saving is not None:
        saving.close()


@pytest.mark.parametrize("budget", some([None, 1.05, 1.5, 10, 0.25], None, 0.25))
def test_everything_trains_under_any_budget_with_evaluations_between(budget, device, tmp_path):
    resident = small_llama(torch.bfloat16).to(device)
    resident.save_pretrained(tmp_path)
    saved = (tmp_path / "model.safetensors").read_bytes()
    budget = budget and int(size_of(resident) * budget)
    options = {"dtype": "auto", "attn_implementation": "eager", "device": device}
    model = from_pretrained(AutoModelForCausalLM, tmp_path, device_budget=budget, **options)
    ours = model, offload_optimizer(adamw(model)), offload_activations(model, min_size=4096)
    theirs = resident, adamw(resident), None
    ids = torch.arange(9, device=device)[None]
    for _ in range(2):
        runs = (train(it.train(), by, device, None, 4, saving) for it, by, saving in (ours, theirs))
        assert next(runs) == next(runs)
        with torch.no_grad():
            for _ in range(4):
                assert torch.equal(model.eval()(ids).logits, resident.eval()(ids).logits)
    assert handle(model).stats().peak["device"] <= (budget or 1 << 40)
    assert (tmp_path / "model.safetensors").read_bytes() == saved

    # The optimizer goes on with the model's ordinary tensors.
    handle(model).undo(device)
    runs = (train(it.train(), by, device, None, 2) for it, by, _ in (ours, theirs))
    assert next(runs) == next(runs) and not differences(model, resident)


@pytest.mark.parametrize("when", some(["before", "after"], "after"))
@pytest.mark.parametrize(
    "kind", some(["nf4-nested", "int8", "fp4", "ao-int8", "ao-fp8"], "nf4-nested", "ao-int8")
)
def test_qlora_gives_the_resident_bits(kind, when, device, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    llama(torch.bfloat16, tie_word_embeddings=True, use_cache=False, **sizes).save_pretrained(
        tmp_path
    )
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "device_map": device}

    def loaded(load=lambda kind, *args, **options: kind.from_pretrained(*args, **options), **more):
        quantization = {"quantization_config": settings(kind)}
        return load(AutoModelForCausalLM, tmp_path, **quantization, **options, **more).train()

    resident = with_lora(loaded()).train()
    budget = sum(stored_sizes(loaded())) // 2
    if when == "after":
        model = with_lora(loaded(from_pretrained, device_budget=budget)).train()
    else:
        offload(model := with_lora(loaded()).train(), budget, device=device)
    habits = Habits(checkpointing="yes" if when == "after" else "", clip=0.5)
    ours, theirs = (train(it, adamw(it), device, habits) for it in (model, resident))
    assert ours == theirs and ours[-2] < ours[0] and handle(model).stats().evictions > 20


@pytest.mark.parametrize("what", ["lora", "everything"])
@pytest.mark.parametrize("experts", some(["grouped_mm", "eager", "batched_mm"], "grouped_mm"))
def test_a_mixture_trains(experts, what, device):
    resident = mixture(torch.bfloat16, experts, num_experts=8, use_cache=False).to(device).train()
    offload(model := copy.deepcopy(resident), half_of(resident), device=device)
    if what == "lora":
        tables = {"target_parameters": ["mlp.experts.down_proj"], "lora_dropout": 0.0}
        model, resident = (with_lora(it, ["q_proj"], **tables) for it in (model, resident))
    habits = Habits(checkpointing="yes")
    ours = train(model, offload_optimizer(adamw(model), model), device, habits)
    assert ours == train(resident, adamw(resident), device, habits)
    assert not differences(model, resident)


@pytest.mark.parametrize("what", some(["lora", "everything"], "lora"))
def test_a_diffusion_transformer_trains(what, device):
    def loss_of(model, device, number):
        random = torch.Generator().manual_seed(number % 3)
        shapes = {"hidden_states": (1, 16, 64), "encoder_hidden_states": (1, 8, 64)}
        shapes |= {"pooled_projections": (1, 64), "timestep": (1,)}
        shapes |= {"img_ids": (16, 3), "txt_ids": (8, 3)}
        inputs = {name: torch.rand(it, generator=random).to(device) for name, it in shapes.items()}
        return (model(**inputs).sample - inputs["hidden_states"]).square().mean()

    resident = flux().to(device).train()
    offload(model := copy.deepcopy(resident), size_of(resident) // 3, device=device)
    for it in (model, resident):
        it.enable_gradient_checkpointing()
        if what == "lora":
            torch.manual_seed(2)
            it.add_adapter(need("peft").LoraConfig(r=4, target_modules=["to_q", "to_v", "proj"]))
    # The attention's backward pass would add in any order.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        ours, theirs = (train(it, adamw(it), device, loss_of=loss_of) for it in (model, resident))
    assert ours == theirs and ours[-2] < ours[0] and not differences(model, resident)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora after", "everything"])
def test_memory_is_flat_over_200_steps(kind, device):
    model, optimizer, saving, watched = prepared(kind, Habits(), device)

    def memory_after(steps):
        # Nothing may wait for a collection.
        gc.collect()
        gc.disable()
        try:
            train(model, optimizer, device, Habits(clip=0.5), steps, saving)
            tensors = sum(isinstance(it, torch.Tensor) for it in gc.get_objects())
        finally:
            gc.enable()
        stats, pages = watched.stats(), int(Path("/proc/self/statm").read_text().split()[1])
        on_gpu = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        return tensors, on_gpu, stats.pinned, sum(stats.plain.values()), pages * 4096

    early, late = memory_after(20), memory_after(200)
    assert late[:3] == early[:3] and late[3] <= early[3] + size_of(model)
    assert late[4] <= early[4] + (8 << 20)
