"""The `Trainer` of `transformers`, and DDP, train an offloaded model as they do a resident one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from models import downloaded
from quantizers import some
from ranks import Ranks
from training import (
    Habits,
    differences,
    half_of,
    language_loss,
    small_llama,
    train,
    trainable,
    with_lora,
)

from memlane.torch import offload, offload_activations, offload_optimizer

pytestmark = [pytest.mark.usefixtures("deterministic"), pytest.mark.filterwarnings("ignore")]


def trained(kind, is_offloaded, device, folder, resume=None):
    model, optimizers = small_llama(), (None, None)
    if is_offloaded:
        offload(model, half_of(model), device=device)
    model = with_lora(model) if kind == "lora" else model.to(device)
    if kind == "everything":
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        optimizers = offload_optimizer(optimizer) if is_offloaded else optimizer, None
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        learning_rate=3e-3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        use_cpu=device.type == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    ids = torch.randint(500, (16, 24), generator=torch.Generator().manual_seed(1))
    data = [{"input_ids": it, "labels": it} for it in ids]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
    shares = is_offloaded and kind == "everything"
    with offload_activations(model, min_size=4096) if shares else torch.enable_grad():
        trainer.train(resume)
    logged = trainer.state.log_history
    return model, [(it["loss"], it["grad_norm"]) for it in logged if "loss" in it]


@pytest.mark.parametrize("kind", some(["lora", "weights", "everything"], "everything"))
def test_a_trainer_trains_saves_and_resumes_with_the_same_losses(kind, device, tmp_path):
    resident, expected = trained(kind, False, device, tmp_path / "resident")
    model, losses = trained(kind, True, device, tmp_path / "ours")
    assert losses == expected and len(losses) == 6 and not differences(model, resident)
    for is_offloaded in (True, False):
        checkpoint = str(tmp_path / "ours" / "checkpoint-3")
        model, losses = trained(kind, is_offloaded, device, tmp_path / "again", checkpoint)
        assert losses == expected and not differences(model, resident)


def under_ddp(rank, kind, device):
    torch.use_deterministic_algorithms(True, warn_only=True)
    found = []
    for is_offloaded in (True, False):
        model = small_llama().to(device)
        if is_offloaded:
            offload(model, half_of(model), device=device)
        model = with_lora(model) if kind == "lora" else model
        wrapped = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=kind == "bucket views"
        )
        optimizer = torch.optim.AdamW(trainable(model), 3e-3)
        if is_offloaded:
            offload_optimizer(optimizer, model)

        def loss_of(model, device, number):
            return language_loss(model, device, number + rank)

        losses = train(
            wrapped, optimizer, device, Habits(accumulation=2, clip=0.5), 4, None, loss_of
        )
        found.append((losses, model))
    assert found[0][0] == found[1][0] and not differences(found[0][1], found[1][1])
    return found[0][0][0], [it.sum().item() for it in trainable(found[0][1])]


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "everything", "bucket views"])
def test_two_ranks_train_under_ddp(kind, device, ranks):
    (first_loss, first), (second_loss, second) = ranks.run(under_ddp, kind, device)
    assert first_loss != second_loss and first == second


@pytest.mark.slow
def test_the_example_fine_tunes_smollm2_under_a_third_of_its_size():
    downloaded(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    example = Path(__file__).parents[1] / "examples" / "fine_tune.py"
    output = subprocess.check_output([sys.executable, example, name, "--steps", "3"], text=True)
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    size, held = map(int, re.findall(r"\d+", output.splitlines()[-1]))
    assert losses[0] > losses[1] > losses[2] and losses[2] < losses[0] / 2 and held <= size / 3
