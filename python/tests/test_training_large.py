"""Every weight of a model of 14.5 GB trains, in a process that has less device memory than that."""

import subprocess
import sys

import pytest
import torch
import transformers

import memlane.torch
from memlane import _native

GIB = 1 << 30
CAP, BUDGET = 12 * GIB, 5 * GIB
# The driver's context, and the workspaces of its libraries.
BESIDES = 3 * GIB // 2


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(use_cache=False, attn_implementation="eager", **sizes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def steps(model, optimizer):
    """The losses, the gradients' norms, and each weight's sum before and after."""
    ids = torch.randint(32000, (1, 512), generator=torch.Generator().manual_seed(1)).cuda()
    model.gradient_checkpointing_enable()

    def sums():
        return [it.detach().view(torch.int16).sum().item() for it in model.parameters()]

    figures, before = [], sums()
    for _ in range(3):
        loss = model(ids, labels=ids).loss
        loss.backward()
        figures += loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
    return figures, before, sums()


def adamw(model):
    # The norms' weights are ones, which a small step wouldn't change in bf16.
    norms = [it for it in model.parameters() if it.dim() == 1]
    matrices = [it for it in model.parameters() if it.dim() == 2]
    return torch.optim.AdamW(
        [{"params": matrices}, {"params": norms, "lr": 0.02}], 2e-5, fused=True
    )


def run_capped():
    torch.use_deterministic_algorithms(True, warn_only=True)
    resident = llama()
    expected = steps(resident, adamw(resident))
    del resident
    model = llama()
    assert sum(it.nbytes for it in model.parameters()) > 14.4e9
    handle = memlane.torch.offload(model, BUDGET)
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction((CAP - BUDGET - BESIDES) / total)
    found = steps(model, memlane.torch.offload_optimizer(adamw(model)))
    stats = handle.stats()
    print(found[0], stats, "PyTorch's peak:", torch.cuda.max_memory_reserved())
    assert found == expected and found[0][-2] < found[0][0]
    assert all(before != after for before, after in zip(*found[1:], strict=True))
    assert stats.reserved <= BUDGET and stats.peak["device"] <= BUDGET


@pytest.mark.slow
def test_every_weight_of_a_llama_trains_with_adamw_under_12_gib(gpu):
    if torch.cuda.mem_get_info()[0] < 64 * GIB or _native.spare_memory("cpu") < 48 * GIB:
        pytest.skip("needs 64 GiB on the GPU for the resident run, and 48 GiB of RAM")
    subprocess.run([sys.executable, __file__], check=True)


if __name__ == "__main__":
    run_capped()
