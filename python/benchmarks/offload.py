"""A forward pass of a Llama that is larger than the device budget, beside accelerate."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import torch
from harness import Outcome, Row, Settings, attempt, beside_the_fastest
from passes import Passes, narrow
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from weights import copy_into, drop_from_cache, packed_size, pinned, places_in, size_of

DEVICE_BUDGET = 2 << 30
HOST_BUDGET = 1 << 30
TOKENS = 128
LAYERS = 32


class Llama(Passes):
    """At full scale it is the 7B model, which has 13.5 GB in bf16."""

    def __init__(self, scale: float, device: str) -> None:
        heads, share = narrow(32, scale)
        self.device_budget, self.host_budget = int(DEVICE_BUDGET * share), int(HOST_BUDGET * share)
        config = LlamaConfig(
            num_hidden_layers=LAYERS,
            num_attention_heads=heads,
            hidden_size=128 * heads,
            intermediate_size=344 * heads,
            vocab_size=1000 * heads,
            use_cache=False,
        )
        tokens = torch.randint(config.vocab_size, (1, TOKENS), device=device)
        super().__init__(partial(skeleton, config), lambda model: model(tokens).logits, device)


def skeleton(config: LlamaConfig) -> LlamaForCausalLM:
    """A model whose weights are on the meta device."""
    with accelerate.init_empty_weights(include_buffers=False):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def from_host(settings: Settings) -> Iterator[Outcome]:
    llama = Llama(max(map(settings.scale, settings.wanted)), settings.device)
    ours = llama.ours(llama.model_of(llama.weights), llama.device_budget)

    def beside(case: str) -> Row:
        if case == "offload-ceiling":
            peer, model = "a pinned, double-buffered loop", PinnedLoop(llama).model
        else:
            peer = f"cpu_offload of accelerate {accelerate.__version__}"
            model = llama.model_of({name: it.cpu() for name, it in llama.weights.items()})
            model = accelerate.cpu_offload(model, llama.expected.device)
        return beside_the_fastest(case, 3 if settings.quick else 5, ours, {peer: llama.side(model)})

    yield from (attempt(case, partial(beside, case)) for case in settings.wanted)


def from_disk(settings: Settings) -> Iterator[Row]:
    """Both read the same safetensors files, and may keep as much in each memory."""
    llama, folder = Llama(settings.scale("offload-disk"), settings.device), settings.dir
    files: dict[str, str] = {}
    names = list(llama.weights)
    for start in range(0, len(names), 60):
        shard, file = names[start : start + 60], f"model-{start}.safetensors"
        save_file({name: llama.weights.pop(name).cpu() for name in shard}, folder / file)
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    chill = partial(drop_from_cache, *folder.iterdir())
    ours = llama.ours(
        llama.skeleton(),
        llama.device_budget,
        chill,
        checkpoint=folder,
        host_budget=llama.host_budget,
    )
    peer = f"disk offload of accelerate {accelerate.__version__}"
    theirs = llama.side(dispatched(llama, folder, files), chill)
    yield beside_the_fastest("offload-disk", 2 if settings.quick else 3, ours, {peer: theirs})


def dispatched(llama: Llama, folder: Path, files: dict[str, str]) -> Any:
    """As `from_pretrained(device_map="auto")` sets accelerate up for a safetensors checkpoint."""
    model = llama.skeleton()
    budgets: dict[int | str, int | str] = {0: llama.device_budget} if llama.device == "cuda" else {}
    budgets["cpu"] = llama.host_budget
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

    def __init__(self, llama: Llama) -> None:
        weights, device = llama.weights, llama.device
        self.queues = torch.get_device_module(device)
        self.model, self.stream = llama.skeleton(), self.queues.Stream()
        layers = [
            {name: it for name, it in weights.items() if name.startswith(f"model.layers.{number}.")}
            for number in range(LAYERS)
        ]
        length = packed_size(layers[0])
        outside = size_of(weights) - sum(map(size_of, layers))
        resident = max(0, (llama.device_budget - outside) // length - 2)
        self.blocks = torch.empty(2, length, dtype=torch.uint8, device=device)
        self.pinned = pinned((LAYERS - resident) * length, device).split(length)
        self.filled, self.used = ([self.queues.Event() for _ in range(2)] for _ in range(2))

        placed = dict(weights)
        for turn, layer in enumerate(layers[resident:]):
            copy_into(self.pinned[turn], layer)
            placed |= places_in(self.blocks[turn % 2], layer)
            module = self.model.model.layers[resident + turn]
            module.register_forward_pre_hook(partial(self.before, turn))
            module.register_forward_hook(partial(self.after, turn))
        self.model.load_state_dict(placed, assign=True)
        self.model.to(device).register_forward_pre_hook(self.begin)

    def load(self, turn: int) -> None:
        if turn < len(self.pinned):
            with self.queues.stream(self.stream):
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
