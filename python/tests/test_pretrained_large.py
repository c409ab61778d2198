"""A mixture that is far larger than its budgets, in a process whose memory is measured."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from memlane.torch import from_pretrained, handle

pytestmark = pytest.mark.slow
MIB, GIB = 1 << 20, 1 << 30


def generate(model):
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.arange(1, 9, device=model.device)[None]
    return torch.stack(model.generate(prompt, max_new_tokens=3, **settings).logits).cpu()


def peak_rss():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def run_offloaded(folder, device, dtype, device_budget, host_budget):
    # The model's code is imported first, since that takes memory too.
    assert transformers.Qwen3MoeForCausalLM
    before = peak_rss()
    budgets = {"device_budget": int(device_budget), "host_budget": int(host_budget)}
    model = from_pretrained(
        AutoModelForCausalLM, folder, dtype=dtype, device=device, spill_dir=folder, **budgets
    )
    found = {"logits": generate(model), "rss": peak_rss(), "rss_before": before}
    found["device"] = handle(model).stats().peak["device"]
    found["torch"] = torch.cuda.max_memory_reserved() if device == "cuda" else 0
    torch.save(found, f"{folder}/found.pt")


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def measure(folder, device, dtype, budgets, **sizes):
    """The model is shaped like Qwen3-30B-A3B, but for `sizes`."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(head_dim=128, **sizes)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    size = sum(it.nbytes for it in model.parameters())
    model.save_pretrained(folder, max_shard_size="4GB")
    del model
    resident = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    expected = generate(resident)
    del resident

    arguments = [folder, device, dtype, *budgets]
    subprocess.run([sys.executable, __file__, *map(str, arguments)], check=True)
    found = torch.load(folder / "found.pt")
    assert torch.equal(found.pop("logits"), expected)
    print(f"a model of {size} bytes: {found}")
    return size, found


def test_a_mixture_of_30_gb_generates_under_4_gib(gpu, folder):
    if torch.cuda.mem_get_info()[0] < 48 * GIB or shutil.disk_usage(folder).free < 33e9:
        pytest.skip("needs 48 GiB on the GPU for the resident model, and 33 GB of disk")
    size, found = measure(folder, "cuda", "bfloat16", (4 * GIB, 8 * GIB), num_hidden_layers=24)
    index = (folder / "model.safetensors.index.json").read_text()
    assert size > 30e9 and "experts.127.up_proj.weight" in index
    assert found["device"] <= 4 * GIB and found["torch"] < GIB
    assert found["rss"] <= (8 + 2) * GIB


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_mixture_is_never_whole_in_ram_even_if_it_is_cast(folder, dtype):
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "vocab_size": 1000, "num_experts": 8}
    budgets = (96 * MIB, 64 * MIB)
    size, found = measure(folder, "cpu", dtype, budgets, num_hidden_layers=24, **sizes)
    # The store's ring takes 128 MiB. On the CPU, each call's copy of its experts is RAM too.
    assert found["rss"] - found["rss_before"] <= sum(budgets) + 430 * MIB < 0.6 * size


if __name__ == "__main__":
    run_offloaded(*sys.argv[1:])
