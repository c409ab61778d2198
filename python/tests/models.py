"""Small models, and what the tests of offloading ask of them."""

import copy
import os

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
