"""A step of training: a LoRA on offloaded weights, offloaded state, and offloaded activations."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from decoding import Subject, llama_config
from harness import Outcome, Row, Settings, Skipped, attempt, note, take_turns
from passes import narrow
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig
from weights import seconds_for

import memlane.torch

LORA_BUDGET = 2 << 30
OPTIMIZER_TOKENS, ACTIVATION_TOKENS = 2048, 16384
# A batch is made of sequences of this length.
SEQUENCE = 2048
# Our plans have learned a step's order by then, and every side has its memory.
WARM_UPS = 3


class Trainer:
    """Takes steps on the same tokens as every other side, and keeps their losses."""

    def __init__(
        self,
        model: Any,
        optimizer: torch.optim.Optimizer,
        device: str,
        saving: AbstractContextManager[object] | None = None,
    ) -> None:
        self.model, self.optimizer, self.device = model.train(), optimizer, device
        self.saving, self.losses = saving or nullcontext(), list[float]()
        self.peak = 0
        """The most that PyTorch has held in the last step, beyond what it held before."""

    def timed(self, tokens: int) -> float:
        """In milliseconds."""
        random, length = torch.Generator().manual_seed(len(self.losses)), min(tokens, SEQUENCE)
        ids = torch.randint(
            self.model.config.vocab_size, (tokens // length, length), generator=random
        )
        ids, is_gpu = ids.to(self.device), self.device == "cuda"

        def step() -> None:
            with torch.enable_grad():
                with self.saving:
                    loss = self.model(ids, labels=ids, use_cache=False).loss
                loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.item())

        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if is_gpu else 0
        seconds = seconds_for(step, self.device)[0]
        self.peak = torch.cuda.max_memory_allocated() - before if is_gpu else 0
        return seconds * 1e3


def race(settings: Settings, tokens: int, *sides: Trainer) -> list[list[float]]:
    """The attention's backward pass adds in any order, so the losses are only nearly the same."""
    steps = [partial(it.timed, tokens) for it in sides]
    figures = take_turns(WARM_UPS + (3 if settings.quick else 7), *steps)
    for side in sides[1:]:
        torch.testing.assert_close(sides[0].losses, side.losses, rtol=2e-3, atol=0)
    return [it[WARM_UPS:] for it in figures]


def tokens_of(settings: Settings, case: str, tokens: int) -> int:
    return tokens if settings.scale(case) == 1 else max(tokens // 256, 16)


def lora(settings: Settings) -> Iterator[Outcome]:
    groups, share = narrow(8, max(map(settings.scale, settings.wanted)))
    subject, budget = Subject(llama_config(groups), settings), int(LORA_BUDGET * share)
    model = subject.model_of(subject.weights)
    handle = memlane.torch.offload(model, budget, device=subject.device)

    def trainer(base: Any) -> Trainer:
        torch.manual_seed(1)
        base.gradient_checkpointing_enable({"use_reentrant": False})
        adapted = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
        weights = [it for it in adapted.parameters() if it.requires_grad]
        return Trainer(adapted, torch.optim.AdamW(weights, 1e-5, fused=True), subject.device)

    sides = trainer(model), trainer(subject.resident)

    def measure(case: str) -> Row:
        before, count = handle.stats(), len(sides[0].losses)
        tokens = tokens_of(settings, case, int(case.partition("/")[2]))
        ours, resident = race(settings, tokens, *sides)
        stats, count = handle.stats(), len(sides[0].losses) - count
        moved = (stats.moved["host", "device"] - before.moved["host", "device"]) // count
        twice = 2 * subject.size / subject.link
        note(
            f"{case} moves {moved} bytes a step; resident {min(resident):.0f}, link {twice:.0f} ms"
        )
        if stats.peak["device"] > budget:
            raise RuntimeError(f"the weights took {stats.peak['device']} bytes of the device")
        peer = "the longer of the resident step and two passes over the link"
        return Row(case, "ms", ours, peer, [max(it, twice) for it in resident])

    yield from (attempt(case, partial(measure, case)) for case in settings.wanted)


def full(settings: Settings) -> Iterator[Outcome]:
    """At full scale the model has 1.1 billion parameters."""
    eighths, _ = narrow(8, max(map(settings.scale, settings.wanted)))
    sizes = {"hidden_size": 256 * eighths, "intermediate_size": 1024 * eighths}
    heads = {"num_attention_heads": 4 * eighths, "num_key_value_heads": eighths}
    config = LlamaConfig(num_hidden_layers=16, vocab_size=4000 * eighths, **sizes, **heads)
    subject = Subject(config, settings)

    def fresh() -> Any:
        weights = {name: it.clone() for name, it in subject.weights.items()}
        return subject.model_of(weights).to(subject.device)

    cases = {"train-optimizer": beside_torchao, "train-activations": beside_trl}
    for case in settings.wanted:
        if settings.device != "cuda":
            yield Skipped(case, "its peer needs a GPU")
            continue
        yield attempt(case, partial(cases[case], case, settings, fresh))
        gc.collect()
        torch.cuda.empty_cache()


def beside_torchao(case: str, settings: Settings, fresh: Callable[[], Any]) -> Outcome:
    try:
        import torchao.optim
    except ModuleNotFoundError:
        return Skipped(case, "torchao isn't installed")
    models = fresh(), fresh()
    ours = memlane.torch.offload_optimizer(
        torch.optim.AdamW(models[0].parameters(), 1e-5, fused=True)
    )
    theirs = torchao.optim.CPUOffloadOptimizer(models[1].parameters(), lr=1e-5, fused=True)
    sides = Trainer(models[0], ours, "cuda"), Trainer(models[1], theirs, "cuda")
    figures = race(settings, tokens_of(settings, case, OPTIMIZER_TOKENS), *sides)
    stats = memlane.torch.handle(ours).stats()
    note(f"{case} has {stats.reserved} bytes of the device, and {stats.used['host']} on the host")
    return Row(case, "ms", figures[0], f"torchao {torchao.__version__}", figures[1])


def beside_trl(case: str, settings: Settings, fresh: Callable[[], Any]) -> Outcome:
    try:
        import trl
        from trl.models.activation_offloading import get_act_offloading_ctx_manager
    except ModuleNotFoundError:
        return Skipped(case, "trl isn't installed")
    models, saving = (fresh(), fresh()), memlane.torch.offload_activations()
    contexts = saving, get_act_offloading_ctx_manager(models[1])
    ours, theirs = (
        Trainer(model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True), "cuda", context)
        for model, context in zip(models, contexts, strict=True)
    )
    figures = race(settings, tokens_of(settings, case, ACTIVATION_TOKENS), ours, theirs)
    peak = ours.peak + saving.stats().reserved
    note(f"{case} peaks at {peak} bytes with our store, and at {theirs.peak} with TRL")
    note(f"{case} has up to {saving.stats().peak['host']} bytes on the host")
    saving.close()
    if peak > theirs.peak and settings.scale(case) == 1:
        raise RuntimeError(f"our peak is {peak} bytes, and TRL's {theirs.peak}")
    return Row(case, "ms", figures[0], f"TRL {trl.__version__}", figures[1])
