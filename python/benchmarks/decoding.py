"""A token of a Llama and of a mixture, under budgets that hold most of them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import accelerate
import torch
from harness import Outcome, Row, Settings, Skipped, attempt, note, take_turns
from passes import narrow
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig, StaticCache
from weights import Tensors, draw, pinned, seconds_for, size_of

import memlane.torch

PROMPT, LONGEST = 16, 512
MIXTURE_BUDGET = 4 << 30
PAGER_SLOTS = 28
EMBEDDING_DEVIATION = 4


class Subject:
    """Random weights on the device, and the tokens that every side decodes."""

    def __init__(self, config: Any, settings: Settings) -> None:
        self.config, self.device = config, settings.device
        self.rounds, self.count = (3, 8) if settings.quick else (7, 16)
        # It plans anew for each length, which would triple every side's time.
        torch.backends.cuda.enable_cudnn_sdp(False)
        shapes = {name: it.shape for name, it in self.skeleton().state_dict().items()}
        self.weights = draw(shapes, self.device)
        # Otherwise the context outweighs each token, and a mixture's routing hardly changes.
        self.weights["model.embed_tokens.weight"].normal_(0, EMBEDDING_DEVIATION)
        self.size = size_of(self.weights)
        self.tokens = torch.randint(config.vocab_size, (LONGEST, 1, 1), device=self.device)
        self.resident = self.model_of(self.weights).to(self.device)
        self.link = self.link_speed()

    def skeleton(self) -> Any:
        with accelerate.init_empty_weights(include_buffers=False):
            return AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16).eval()

    def model_of(self, weights: Tensors) -> Any:
        model = self.skeleton()
        model.load_state_dict(weights, assign=True)
        return model

    def link_speed(self) -> float:
        """Bytes a millisecond, of one raw pinned copy."""
        source = pinned(min(self.size, 1 << 29), self.device)
        copy = partial(
            torch.empty_like(source, device=self.device).copy_, source, non_blocking=True
        )
        return source.nbytes / min(seconds_for(copy, self.device)[0] for _ in range(4)) / 1e3

    def race(self, *decoders: "Decoder") -> list[list[float]]:
        """Each one's milliseconds a token. All must give the logits of the last."""
        for decoder in decoders:
            decoder.timed()
        figures = take_turns(self.rounds, *(it.timed for it in decoders))
        if not all(all(map(torch.equal, it.logits, decoders[-1].logits)) for it in decoders):
            raise RuntimeError("the logits differ from the resident model's")
        return figures


class Decoder:
    """Feeds a model a prompt, and then a token at a time. It waits for each, as sampling would."""

    def __init__(self, subject: Subject, model: Any, as_graph: bool = False) -> None:
        self.subject, self.model, self.logits = subject, model, list[torch.Tensor]()
        self.tokens, self.count = iter(subject.tokens[PROMPT:]), subject.count
        self.cache = StaticCache(subject.config, max_cache_len=LONGEST) if as_graph else None
        self.cache = model(
            subject.tokens[:PROMPT].view(1, -1), past_key_values=self.cache
        ).past_key_values
        self.step: Callable[[torch.Tensor], torch.Tensor] = self.eager
        if as_graph:
            self.capture()

    def eager(self, token: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(token, past_key_values=self.cache).logits
        return logits

    def capture(self) -> None:
        token, device = self.subject.tokens[0].clone(), self.subject.device
        position, places = (
            torch.full((1, 1), PROMPT, device=device),
            torch.arange(LONGEST, device=device),
        )

        def step() -> Any:
            given = {"position_ids": position, "attention_mask": (places <= position)[None, None]}
            logits = self.model(token, past_key_values=self.cache, **given).logits
            position.add_(1)
            return logits

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(), step()
        with torch.cuda.graph(graph, stream=stream):
            logits = step()

        def replay(given: torch.Tensor) -> Any:
            token.copy_(given)
            graph.replay()
            return logits.clone()

        # The graph reads the tensors of `step` too.
        self.step, self.captured = replay, step

    def timed(self) -> float:
        def run() -> None:
            for _ in range(self.count):
                self.logits.append(self.step(next(self.tokens)))
                self.logits[-1].argmax().item()

        return seconds_for(run, self.subject.device)[0] * 1e3 / self.count


def beside_resident(
    subject: Subject, budget: int, as_graph: bool = False, *others: Decoder
) -> list[list[float]]:
    """Our figures under that budget, the others', and the resident model's."""
    model = subject.model_of(subject.weights)
    handle = memlane.torch.offload(model, budget, device=subject.device)
    ours, resident = (Decoder(subject, it, as_graph) for it in (model, subject.resident))
    before = handle.stats()
    figures = subject.race(ours, *others, resident)
    stats = handle.stats()
    then, now = (it.moved_stored["host", "device"] for it in (before, stats))
    moved = (now - then) // len(ours.logits)
    note(f"under {budget} bytes, a token of ours moves {moved}; {stats.rows - before.rows}")
    note(f"a token of the resident model takes {sorted(figures[-1])[len(figures[-1]) // 2]:.2f} ms")
    if stats.peak["device"] > budget:
        raise RuntimeError(f"the weights took {stats.peak['device']} bytes of the device")
    return figures


def llama_config(groups: int) -> Any:
    """With 8 groups of heads, it has 14.5 GB."""
    sizes = {"hidden_size": 512 * groups, "intermediate_size": 1792 * groups}
    heads = {"num_attention_heads": 4 * groups, "num_key_value_heads": groups}
    return LlamaConfig(num_hidden_layers=32, vocab_size=4000 * groups, **sizes, **heads)


def llama(settings: Settings) -> Iterator[Outcome]:
    groups, _ = narrow(8, max(map(settings.scale, settings.wanted)))
    subject = Subject(llama_config(groups), settings)

    def measure(case: str) -> Outcome:
        if case == "decode-fits":
            ours, resident = beside_resident(subject, subject.size * 101 // 100)
            return Row(case, "ms", ours, "the resident model", resident)
        if case == "decode-90":
            ours, resident = beside_resident(subject, subject.size * 9 // 10)
            bound = [max(it, subject.size / 10 / subject.link) for it in resident]
            return Row(
                case, "ms", ours, "the longer of the resident token and a tenth's copy", bound
            )
        if case == "decode-graph":
            ours, resident = beside_resident(subject, subject.size * 97 // 100, True)
            return Row(case, "ms", ours, "the resident model's graph", resident)
        return beside_accelerate(subject, case)

    yield from (unless_no_graphs(settings, case, measure) for case in settings.wanted)


def mixture(settings: Settings) -> Iterator[Outcome]:
    """At full scale it is Qwen3-30B-A3B cut to 12 layers, with 15 GB."""
    eighths, share = narrow(8, max(map(settings.scale, settings.wanted)))
    sizes = {"hidden_size": 256 * eighths, "moe_intermediate_size": 96 * eighths, "head_dim": 128}
    heads = {"num_attention_heads": 4 * eighths, "num_key_value_heads": 4}
    config = Qwen3MoeConfig(num_hidden_layers=12, vocab_size=4000 * eighths, **sizes, **heads)
    # Newer releases would choose by the tokens and the number of experts, which the pager changes.
    config._experts_implementation = "grouped_mm"
    subject, budget = Subject(config, settings), int(MIXTURE_BUDGET * share)
    pager = Pager(subject) if {"experts", "experts-graph"} & set(settings.wanted) else None

    def measure(case: str) -> Outcome:
        if pager is None or "/" in case:
            return beside_accelerate(subject, case)
        theirs = Decoder(subject, pager.model)
        if case == "experts":
            ours, paged, _ = beside_resident(subject, budget, False, theirs)
            return Row(case, "ms", ours, f"a pager of {PAGER_SLOTS} experts a layer", paged)
        theirs.timed()
        before = pager.moved
        theirs.timed()
        misses = (pager.moved - before) / subject.count / subject.link
        ours, resident = beside_resident(subject, budget, True)
        peer = "the resident model's graph, and the pager's misses"
        return Row(case, "ms", ours, peer, [it + misses for it in resident])

    yield from (unless_no_graphs(settings, case, measure) for case in settings.wanted)


def unless_no_graphs(settings: Settings, case: str, measure: Callable[[str], Outcome]) -> Outcome:
    if case.endswith("-graph") and settings.device != "cuda":
        return Skipped(case, "it needs a GPU")
    return attempt(case, partial(measure, case))


def beside_accelerate(subject: Subject, case: str) -> Row:
    """As `from_pretrained(device_map="auto")` divides the model between the GPU and the CPU."""
    budget = int(subject.size * 1.001) * int(case.rpartition("/")[2]) // 100
    model, is_gpu = subject.skeleton(), subject.device == "cuda"
    budgets: dict[int | str, int | str] = {0: budget} if is_gpu else {}
    budgets["cpu"] = 2 * subject.size
    places = accelerate.infer_auto_device_map(model, budgets, model._no_split_modules)

    def placed(name: str) -> torch.Tensor:
        place = next(places[it] for it in places if not it or f"{name}.".startswith(f"{it}."))
        return subject.weights[name].to(place)

    model = subject.model_of({name: placed(name) for name in subject.weights})
    model = accelerate.dispatch_model(model, places, main_device=subject.device)
    peer = Decoder(subject, model)
    # Its token takes up to seconds.
    peer.count = subject.count if budget >= subject.size else 1
    ours, theirs, _ = beside_resident(subject, budget, False, peer)
    return Row(case, "ms", ours, f"accelerate {accelerate.__version__}", theirs)


class Pager:
    """What one would write by hand for this model.

    Each layer's experts lie in pinned memory, and its last ones in slots on the device. The
    router's choices are renumbered to slots. A prompt goes through a token at a time.
    """

    def __init__(self, subject: Subject) -> None:
        self.model, self.moved = subject.model_of(subject.weights).to(subject.device), 0
        for layer in self.model.model.layers:
            experts = layer.mlp.experts
            tables = {}
            for name, weight in list(experts.named_parameters()):
                memory = pinned(weight.nbytes, subject.device).view(weight.dtype).view(weight.shape)
                tables[name] = memory.copy_(weight)
                setattr(experts, name, torch.nn.Parameter(torch.empty_like(weight[:PAGER_SLOTS])))
            experts.num_experts = PAGER_SLOTS
            experts.forward = partial(self.run, experts, experts.forward, tables, OrderedDict())

    def run(
        self,
        experts: Any,
        forward: Any,
        tables: Tensors,
        slots: OrderedDict[int, int],
        *inputs: torch.Tensor,
    ) -> Any:
        hidden, choices, shares = inputs
        if len(hidden) > 1:
            tokens = zip(*(it.split(1) for it in inputs), strict=True)
            return torch.cat([self.run(experts, forward, tables, slots, *it) for it in tokens])
        chosen = choices[0].tolist()
        for expert in (it for it in chosen if it in slots):
            slots.move_to_end(expert)
        for expert in [it for it in chosen if it not in slots]:
            slots[expert] = len(slots) if len(slots) < PAGER_SLOTS else slots.popitem(last=False)[1]
            for name, table in tables.items():
                getattr(experts, name)[slots[expert]].copy_(table[expert], non_blocking=True)
                self.moved += table[expert].nbytes
        return forward(hidden, choices.new_tensor([[slots[it] for it in chosen]]), shares)
