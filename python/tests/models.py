"""Small models, and what the tests of offloading ask of them."""

import copy
import os
import time

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def downloaded(name):
    """The model's folder in the hub's cache. Some mirrors can't list a snapshot's files."""
    from huggingface_hub import hf_hub_download

    try:
        return os.path.dirname(hf_hub_download(name, "model.safetensors"))
    except OSError as error:
        if os.environ.get("HF_HUB_OFFLINE") == "1":
            pytest.skip(f"{name} isn't in the cache, and the hub is off: {type(error).__name__}")
        raise


def llama(dtype=torch.float32, **changes):
    torch.manual_seed(1)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6}
    config = transformers.LlamaConfig(vocab_size=500, num_attention_heads=4, **sizes | changes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def on_meta(source, kind=AutoModelForCausalLM, **options):
    with torch.device("meta"):
        return kind.from_config(AutoConfig.from_pretrained(source), **options).eval()


def tokens(device, batch=2):
    return torch.randint(1, 500, (batch, 9), generator=torch.Generator().manual_seed(2)).to(device)


@torch.no_grad()
def logits(model, device):
    return model(tokens(device)).logits


def resident_logits(model, device):
    return logits(copy.deepcopy(model).to(device), device)


def mixture(dtype=torch.float32, experts="grouped_mm", **changes):
    torch.manual_seed(1)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 16}
    sizes |= {"num_experts": 32, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=500, num_attention_heads=4, **sizes | changes)
    config.initializer_range = 0.1
    options = {"dtype": dtype, "experts_implementation": experts}
    return AutoModelForCausalLM.from_config(config, **options).eval()


def loaded(handle):
    """The plain bytes that have come to the device, once those on their way have arrived."""
    before, now = None, handle.stats()
    while before is None or before.moved != now.moved:
        torch.get_device_module(handle.device).synchronize()
        time.sleep(0.05)
        before, now = now, handle.stats()
    return now.moved["host", "device"] + now.moved["file", "device"]
