"""A forward pass of a Llama that is larger than the device budget, beside accelerate."""

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from harness import Row, Settings, Skipped, take_turns
from safetensors.torch import load_file, save_file

import memlane.torch

CASES = ("offload-host", "offload-ceiling", "offload-disk")
DEVICE_BUDGET = 2 << 30
HOST_BUDGET = 1 << 30
TOKENS = 128
# Its defaults are those of the 7B model, which has 13.5 GB in bf16.
CONFIG = transformers.LlamaConfig(use_cache=False)

Tensors = dict[str, torch.Tensor]


def cases(settings: Settings) -> Iterator[Row | Skipped]:
    wanted = [case for case in CASES if settings.wants(case)]
    if not torch.cuda.is_available():
        yield from (Skipped(case, "it needs a GPU") for case in wanted)
    elif wanted:
        with torch.no_grad():
            bench = Bench(rounds=2 if settings.quick else 3)
            if set(wanted) - {"offload-disk"}:
                yield from (row for row in bench.from_host() if row.case in wanted)
            if "offload-disk" in wanted:
                yield bench.from_disk(settings.dir)


def skeleton() -> Any:
    """A model whose weights are on the meta device."""
    with accelerate.init_empty_weights(include_buffers=False):
        return transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()


def model_of(weights: Tensors) -> Any:
    model = skeleton()
    model.load_state_dict(weights, assign=True)
    return model


def drop_from_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Bench:
    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.tokens = torch.randint(CONFIG.vocab_size, (1, TOKENS), device="cuda")
        weights = {
            name: torch.empty_like(it, device="cuda").normal_(it.dim() == 1, 0.02)
            for name, it in skeleton().state_dict().items()
        }
        self.expected = model_of(weights).cuda()(self.tokens).logits
        self.weights = {name: it.cpu() for name, it in weights.items()}
        self.size = sum(it.nbytes for it in weights.values())
        del weights
        torch.cuda.empty_cache()

    def side(self, model: Any, prepare: Callable[[], None] = lambda: None) -> Callable[[], float]:
        def timed() -> float:
            prepare()
            torch.cuda.synchronize()
            start = time.perf_counter()
            logits = model(self.tokens).logits
            torch.cuda.synchronize()
            seconds = time.perf_counter() - start
            if not torch.equal(logits, self.expected):
                raise RuntimeError("the logits differ from the resident model's")
            return self.size / 1e9 / seconds

        return timed

    def ours(self, model: Any, **options: Any) -> tuple[Callable[[], float], memlane.torch.Offload]:
        handle = memlane.torch.offload(model, DEVICE_BUDGET, **options)
        # The first pass learns the order, and the second settles what stays.
        for _ in range(2):
            self.side(model)()
        # A prefetch for the next pass ends before that pass's clock starts, and not on the peer's.
        side = self.side(model)
        return lambda: (side(), time.sleep(0.3))[0], handle  # type: ignore[func-returns-value]

    def from_host(self) -> Iterator[Row]:
        ours, handle = self.ours(model_of(self.weights))
        theirs = self.side(accelerate.cpu_offload(model_of(self.weights), torch.device("cuda", 0)))
        loop = self.side(PinnedLoop(self.weights).model)
        loop()
        figures = take_turns(self.rounds, ours, theirs, loop)
        check_budget(handle)
        peer = f"cpu_offload of accelerate {accelerate.__version__}"
        yield Row("offload-host", "GB/s", figures[0], peer, figures[1])
        yield Row(
            "offload-ceiling", "GB/s", figures[0], "a pinned, double-buffered loop", figures[2]
        )

    def from_disk(self, folder: Path) -> Row:
        """Both read the same safetensors files, and may keep as much in each memory."""
        folder = folder / "llama"
        folder.mkdir()
        files: dict[str, str] = {}
        names = list(self.weights)
        for start in range(0, len(names), 60):
            shard, file = names[start : start + 60], f"model-{start}.safetensors"
            save_file({name: self.weights.pop(name) for name in shard}, folder / file)
            files |= dict.fromkeys(shard, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

        ours, handle = self.ours(skeleton(), checkpoint=folder, host_budget=HOST_BUDGET)
        theirs = self.side(dispatched(folder, files), partial(drop_from_cache, folder))
        figures = take_turns(self.rounds, lambda: (drop_from_cache(folder), ours())[1], theirs)  # type: ignore[func-returns-value]
        check_budget(handle)
        peer = f"disk offload of accelerate {accelerate.__version__}"
        return Row("offload-disk", "GB/s", figures[0], peer, figures[1])


def check_budget(handle: memlane.torch.Offload) -> None:
    if (peak := handle.stats().peak["device"]) > DEVICE_BUDGET:
        raise RuntimeError(f"the weights took {peak} bytes of the device")


def dispatched(folder: Path, files: dict[str, str]) -> Any:
    """As `from_pretrained(device_map="auto")` sets accelerate up for a safetensors checkpoint."""
    model = skeleton()
    budgets: dict[int | str, int | str] = {0: DEVICE_BUDGET, "cpu": HOST_BUDGET}
    places = accelerate.infer_auto_device_map(model, budgets, model._no_split_modules)
    index = {}
    for file in set(files.values()):
        for name, tensor in load_file(folder / file).items():
            place = next(places[part] for part in places if f"{name}.".startswith(f"{part}."))
            if place == "disk":
                path = str(folder / file)
                index[name] = {"safetensors_file": path, "weight_name": name, "dtype": "bfloat16"}
            else:
                accelerate.utils.set_module_tensor_to_device(model, name, place, tensor.clone())
    return accelerate.dispatch_model(model, places, offload_dir=folder, offload_index=index)


class PinnedLoop:
    """What one would write by hand for this model.

    Each layer is one pinned block, which is copied to one of two device blocks while the layer
    before it runs. What is left of the budget stays resident.
    """

    def __init__(self, weights: Tensors) -> None:
        self.model, self.stream = skeleton(), torch.cuda.Stream()
        layers = [
            {name: it for name, it in weights.items() if name.startswith(f"model.layers.{number}.")}
            for number in range(CONFIG.num_hidden_layers)
        ]
        length = sum(it.numel() for it in layers[0].values())
        outside = sum(it.nbytes for name, it in weights.items() if ".layers." not in name)
        resident = (DEVICE_BUDGET - outside) // (2 * length) - 2
        self.blocks = torch.empty(2, length, dtype=torch.bfloat16, device="cuda")
        self.pinned: list[torch.Tensor] = []
        self.filled, self.used = ([torch.cuda.Event() for _ in range(2)] for _ in range(2))

        placed: Tensors = {}
        for turn, layer in enumerate(layers[resident:]):
            self.pinned.append(torch.empty(length, dtype=torch.bfloat16, pin_memory=True))
            torch.cat([it.flatten() for it in layer.values()], out=self.pinned[-1])
            ends = itertools.accumulate(it.numel() for it in layer.values())
            for (name, it), end in zip(layer.items(), ends, strict=True):
                placed[name] = self.blocks[turn % 2, end - it.numel() : end].view(it.shape)
            module = self.model.model.layers[resident + turn]
            module.register_forward_pre_hook(partial(self.before, turn))
            module.register_forward_hook(partial(self.after, turn))
        placed |= {name: it.cuda() for name, it in weights.items() if name not in placed}
        self.model.load_state_dict(placed, assign=True)
        self.model.cuda().register_forward_pre_hook(self.begin)

    def load(self, turn: int) -> None:
        if turn < len(self.pinned):
            with torch.cuda.stream(self.stream):
                self.used[turn % 2].wait()
                self.blocks[turn % 2].copy_(self.pinned[turn], non_blocking=True)
                self.filled[turn % 2].record()

    def begin(self, *_: object) -> None:
        self.load(0)
        self.load(1)

    def before(self, turn: int, *_: object) -> None:
        self.filled[turn % 2].wait()

    def after(self, turn: int, *_: object) -> None:
        self.used[turn % 2].record()
        self.load(turn + 2)
