"""The first token after a long prefix that the cache has on the host, beside computing it again."""

from collections.abc import Iterator
from typing import Any

import torch
from decoding import Subject, llama_config
from harness import Outcome, Row, Settings, attempt, note, take_turns
from passes import narrow
from weights import seconds_for

import memlane
import memlane.torch

CASE = "prefix-restore"
PREFIX, QUESTION, PAGE_TOKENS = 8192, 16, 64


def cases(settings: Settings) -> Iterator[Outcome]:
    yield attempt(CASE, lambda: measure(settings))


def first_token(model: Any, prompt: torch.Tensor, **options: Any) -> Any:
    options |= {"max_new_tokens": 1, "do_sample": False, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def measure(settings: Settings) -> Row:
    scale, device = settings.scale(CASE), settings.device
    groups, _ = narrow(8, scale)
    length = max(int(PREFIX * scale) // PAGE_TOKENS, 1) * PAGE_TOKENS
    config = llama_config(groups)
    config.max_position_embeddings = 2 * PREFIX
    subject = Subject(config, settings)
    # The lengths here never change, so computing the prefix may have its fastest attention.
    torch.backends.cuda.enable_cudnn_sdp(True)
    plain, ours = subject.resident, subject.model_of(subject.weights).to(device)
    prefix = torch.randint(config.vocab_size, (1, length), device=device)
    asked: list[tuple[torch.Tensor, torch.Tensor]] = []

    def timed(model: Any) -> float:
        question = torch.randint(config.vocab_size, (1, QUESTION), device=device)
        prompt = torch.cat([prefix, question], dim=1)
        seconds, logits = seconds_for(lambda: first_token(model, prompt).logits[0], device)
        if model is ours:
            asked.append((prompt, logits))
        return seconds * 1e3

    room = 2 * length * config.num_hidden_layers * 2 * groups * config.head_dim * 2 + (64 << 20)
    with memlane.Cache(
        settings.dir / "cache", disk_budget=room, host_budget=room, device=device
    ) as cache:
        handle = memlane.torch.cache_prefixes(ours, cache, page_tokens=PAGE_TOKENS)
        in_memory = first_token(ours, prefix)
        cache.flush()
        take_turns(2, lambda: timed(ours), lambda: timed(plain))
        before = cache.stats()
        restoring, computing = take_turns(subject.rounds, lambda: timed(ours), lambda: timed(plain))
        if handle.stats().restored_tokens != len(asked) * length:
            raise RuntimeError(f"the prefix wasn't restored each time: {handle.stats()}")
        if from_disk := cache.stats().disk_hits - before.disk_hits:
            raise RuntimeError(f"{from_disk} pages came from disk")
        note(f"the prefix has {before.written} bytes, and {before.written_stored} as stored")

    name = "cache" if hasattr(in_memory, "cache") else "past_key_values"
    prompt, logits = asked[-1]
    expected = first_token(plain, prompt, **{name: getattr(in_memory, name)}).logits[0]
    if not torch.equal(logits, expected):
        raise RuntimeError("the logits differ from those after the same prefix kept in memory")
    return Row(CASE, "ms", restoring, "computing the prefix again", computing)
