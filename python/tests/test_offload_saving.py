"""An offloaded model is saved by its library, a tensor at a time, as the resident one is."""

import copy
import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from models import llama, logits, size_of
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import memlane
from memlane.torch import from_pretrained, offload


def mixture():
    torch.manual_seed(1)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(vocab_size=500, **sizes, **heads)
    return AutoModelForCausalLM.from_config(config).eval()


def tied_llama():
    return llama(torch.bfloat16, tie_word_embeddings=True, num_hidden_layers=2)


def assert_same_files(found, expected):
    assert sorted(os.listdir(found)) == sorted(os.listdir(expected))
    for file in expected.iterdir():
        if file.suffix == ".json":
            assert json.loads((found / file.name).read_text()) == json.loads(file.read_text())
        elif file.suffix == ".safetensors":
            ours, theirs = load_file(found / file.name), load_file(file)
            assert ours.keys() == theirs.keys()
            assert all(ours[key].dtype == it.dtype for key, it in theirs.items())
            assert all(torch.equal(ours[key], it) for key, it in theirs.items())


@pytest.mark.parametrize("shard", ["50GB", "150KB"])
@pytest.mark.parametrize("build", [mixture, tied_llama])
def test_a_model_is_saved_over_the_folder_that_it_is_served_from(build, shard, device, tmp_path):
    served, twin = tmp_path / "served", tmp_path / "twin"
    for folder in (served, twin):
        build().save_pretrained(folder, max_shard_size="200KB" if shard == "150KB" else shard)
    resident = copy.deepcopy(AutoModelForCausalLM.from_pretrained(twin)).to(device)
    options = {"device_budget": "256KiB", "host_budget": "4MiB", "device": device}
    model = from_pretrained(AutoModelForCausalLM, served, **options)
    for subject, folder in ((model, served), (resident, twin)):
        subject.model.layers[1].self_attn.q_proj.weight.data.mul_(2)
        subject.save_pretrained(folder, max_shard_size=shard)
    assert_same_files(served, twin)
    assert torch.equal(logits(model, device), logits(resident, device))


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_a_diffusion_model_is_saved_over_its_files(safe, device, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(1)
    resident = diffusers.AutoencoderKL(block_out_channels=(32,))
    resident.save_pretrained(tmp_path, safe_serialization=safe)
    options = {"device_budget": "64KiB", "host_budget": "4MiB", "device": device}
    model = from_pretrained(diffusers.AutoencoderKL, tmp_path, use_safetensors=safe, **options)
    for subject in (model, resident):
        subject.encoder.to(memory_format=torch.channels_last)
        subject.decoder.conv_in.bias.data.add_(1)
    model.save_pretrained(tmp_path, safe_serialization=safe)
    saved = diffusers.AutoencoderKL.from_pretrained(tmp_path, use_safetensors=safe)
    for key, expected in resident.state_dict().items():
        assert torch.equal(saved.state_dict()[key], expected)
        assert torch.equal(model.state_dict()[key].cpu(), expected)


def test_safetensors_saves_a_state_dict(device, tmp_path):
    model = nn.Sequential(nn.Linear(8, 3).half(), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].scalar, model[2].empty = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(0, 2))
    expected = safetensors.torch.save(model.state_dict(), {"note": "é"})
    offload(model, "1MiB", device=device)
    save_file(model.state_dict(), path := tmp_path / "model.safetensors", metadata={"note": "é"})
    assert (
        path.read_bytes() == expected == safetensors.torch.save(model.state_dict(), {"note": "é"})
    )

    model[2].weight = model[0].weight
    safetensors.torch.save_model(model, path)
    assert len({"0.weight", "2.weight"} & load_file(path).keys()) == 1


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    model, path = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), tmp_path / "model.safetensors"
    path.write_bytes(b"old")
    with offload(model, "1KiB", device="cpu"):
        stale = model.state_dict()
    with pytest.raises(memlane.InvalidError, match="was undone"):
        save_file(stale, path)
    assert [(it, it.read_bytes()) for it in tmp_path.iterdir()] == [(path, b"old")]


@pytest.mark.slow
def test_changing_and_saving_a_mixture_takes_memory_for_a_few_tensors(device, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 40}
    config = transformers.MixtralConfig(vocab_size=500, num_attention_heads=8, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "before")
    script = """
import sys, torch, memlane.torch, transformers
def peak():
    line = next(it for it in open("/proc/self/status") if it.startswith("VmHWM"))
    return (int(line.split()[1]) << 10) + torch.cuda.max_memory_allocated()
folder, options = sys.argv[1], {"device_budget": "16MiB", "host_budget": 0, "device": sys.argv[2]}
kind = transformers.AutoModelForCausalLM
model = memlane.torch.from_pretrained(kind, folder + "/before", spill_dir=folder, **options)
with torch.no_grad():
    # The ring is pinned and the libraries are loaded before the count starts.
    model(torch.ones(1, 4, dtype=torch.int64, device=sys.argv[2]))
    before = peak()
    torch._foreach_mul_(list(model.parameters()), 2)
    model.save_pretrained(folder + "/after")
print(peak() - before)
"""
    command = [sys.executable, "-c", script, tmp_path, str(device)]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert int(ran.stdout) < size_of(model) // 3
    before, after = (load_file(tmp_path / it / "model.safetensors") for it in ("before", "after"))
    assert before.keys() == after.keys()
    assert all(torch.equal(after[key], it * 2) for key, it in before.items())
