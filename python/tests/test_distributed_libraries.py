"""The line with which the docs pick the backend, under each training library."""

import os
import socket

import pytest
import torch
import torch.distributed as dist
from models import llama
from ranks import Ranks

import memlane.torch  # noqa: F401

pytestmark = pytest.mark.slow
ROWS = torch.randint(500, (2, 16), generator=torch.Generator().manual_seed(0))
RATE = 0.1


def model_to_train():
    return llama(num_hidden_layers=1).train().requires_grad_()


def with_trainer(model, folder):
    from transformers import Trainer, TrainingArguments

    dist.init_process_group("memlane")
    settings = {"per_device_train_batch_size": 1, "max_steps": 1, "max_grad_norm": 0}
    settings |= {"learning_rate": RATE, "optim": "sgd", "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(folder, use_cpu=True, save_strategy="no", **settings)
    rows = [{"input_ids": it, "labels": it} for it in ROWS]
    Trainer(model, arguments, train_dataset=rows).train()


def with_accelerate(model, _):
    from accelerate import Accelerator

    dist.init_process_group("memlane")
    accelerator, optimizer = Accelerator(cpu=True), torch.optim.SGD(model.parameters(), RATE)
    loader = torch.utils.data.DataLoader(ROWS)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(batch, labels=batch).loss)
        optimizer.step()
        assert torch.equal(accelerator.gather(batch), ROWS)


def with_lightning(model, folder):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    task, strategy = Task(), DDPStrategy(process_group_backend="memlane")
    task.model = model
    settings = {"accelerator": "cpu", "devices": 2, "max_steps": 1, "barebones": True}
    trainer = lightning.Trainer(strategy=strategy, default_root_dir=folder, **settings)
    trainer.fit(task, torch.utils.data.DataLoader(ROWS))


def as_under_torchrun(rank, port, train, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="test")
    os.environ.update(GROUP_RANK="0", CUDA_VISIBLE_DEVICES="")
    model, alone = model_to_train(), model_to_train()
    train(model, folder)
    alone(ROWS, labels=ROWS).loss.backward()
    torch.optim.SGD(alone.parameters(), RATE).step()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    return dist.get_backend()


@pytest.mark.parametrize(
    ("library", "train"),
    [
        ("transformers", with_trainer),
        ("accelerate", with_accelerate),
        ("lightning", with_lightning),
    ],
)
def test_a_library_takes_a_step_on_our_backend_as_one_process_would(library, train, tmp_path):
    pytest.importorskip(library)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Ranks(2) as ranks:
        assert ranks.alone(as_under_torchrun, port, train, str(tmp_path)) == ["memlane"] * 2
