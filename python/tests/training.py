"""A loop of training, which gives the same bits whatever is offloaded."""

import contextlib
from dataclasses import dataclass

import pytest
import torch
from models import llama, size_of

from memlane import _native


@dataclass(frozen=True)
class Habits:
    checkpointing: str = ""
    autocast: bool = False
    accumulation: int = 1
    clip: float = 0.0
    tied: bool = False


def small_llama(dtype=torch.float32, tied=False, layers=3):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers}
    options = {"tie_word_embeddings": tied, "use_cache": False, "attention_dropout": 0.1}
    return llama(dtype, attn_implementation="eager", **sizes, **options).train()


def with_lora(model, targets="all-linear", **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    config = peft.LoraConfig(r=4, target_modules=targets, **{"lora_dropout": 0.1} | options)
    return peft.get_peft_model(model, config)


def trainable(model):
    return [it for it in model.parameters() if it.requires_grad]


def language_loss(model, device, number):
    ids = torch.randint(500, (2, 24), generator=torch.Generator().manual_seed(number % 3))
    return model(ids.to(device), labels=ids.to(device)).loss


def train(model, optimizer, device, habits=None, steps=20, saving=None, loss_of=language_loss):
    """The losses and the gradients' norms."""
    habits, figures = habits or Habits(), []
    if habits.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": habits.checkpointing == "reentrant"})
        model.enable_input_require_grads()
    torch.manual_seed(3)
    for step in range(steps):
        for part in range(habits.accumulation):
            autocast = torch.autocast(device.type, torch.bfloat16, habits.autocast)
            with autocast, saving or contextlib.nullcontext():
                loss = loss_of(model, device, step + part)
            loss.backward()
            figures.append(loss.item())
        if habits.clip:
            figures.append(torch.nn.utils.clip_grad_norm_(model.parameters(), habits.clip).item())
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 4 != 3)
    return figures


def differences(ours, theirs):
    """The names of the tensors whose bits differ."""
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert ours.keys() == theirs.keys()
    return [name for name, it in ours.items() if not torch.equal(it.cpu(), theirs[name].cpu())]


def half_of(model):
    return size_of(model) // 2


@contextlib.contextmanager
def delayed_copies():
    """Stores that are made within this hold each of their copies back."""
    if not hasattr(_native, "delay_copies"):
        pytest.skip("needs a build with the feature `testing`")
    _native.delay_copies(2e-4)
    try:
        yield
    finally:
        _native.delay_copies(0)
