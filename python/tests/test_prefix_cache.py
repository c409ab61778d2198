"""The prefix cache for `generate`."""

import copy
import gc
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from models import downloaded, llama, mixture, size_of
from transformers import AutoModelForCausalLM, DynamicCache

import memlane
from memlane.torch import cache_prefixes, offload
from memlane.torch._prefix.identity import _of_stored
from memlane.torch._prefix.pages import Pages

PAGE = 8
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def opened(folder, device):
    return memlane.Cache(folder, disk_budget="64MiB", host_budget="32MiB", device=device)


@pytest.fixture
def cache(tmp_path, device):
    with opened(tmp_path, device) as cache:
        yield cache


def small(device, dtype=torch.float32, **changes):
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    return llama(dtype, **sizes | changes).to(device)


def prompts(device, shared=27, own=10):
    """Two that start alike."""
    tokens = torch.randint(3, 500, (2, shared + own), generator=torch.Generator().manual_seed(3))
    tokens[1, :shared] = tokens[0, :shared]
    return tokens.to(device).split(1)


def generate(model, prompt, **options):
    given = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 2, "pad_token_id": 0}
    given |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(prompt, **given | options)


def logits(model, prompt, **options):
    return torch.stack(generate(model, prompt, **options).logits)


def cache_name(output):
    return "cache" if hasattr(output, "cache") else "past_key_values"


def after_memory(model, first, second, tokens, **options):
    """The logits of `second`, from that many tokens of the KV cache that `first` has left."""
    output = generate(model, first, max_new_tokens=1)
    name = cache_name(output)
    past = getattr(output, name)
    past.crop(tokens - first.shape[1])
    past.batch_repeat_interleave(options.get("num_beams", 1))
    return logits(model, second, **{name: past}, **options)


def restored_by(handle, model, prompt):
    before = handle.stats().restored_tokens
    generate(model, prompt, max_new_tokens=1)
    assert handle.stats().reasons == ()
    return handle.stats().restored_tokens - before


def gpt2(device):
    config = transformers.GPT2Config(vocab_size=500, n_embd=32, n_layer=2, n_head=2)
    return AutoModelForCausalLM.from_config(config).eval().to(device)


MODELS = {
    "float32": small,
    "bfloat16": lambda device: small(device, torch.bfloat16),
    "seven layers": lambda device: small(device, num_hidden_layers=7, num_key_value_heads=1),
    "mixture": lambda device: mixture(torch.bfloat16, "eager", num_experts=4).to(device),
    "gpt2": gpt2,
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_restored_prefix_gives_the_bits_of_one_in_memory(tmp_path, device, deterministic, kind):
    model, (first, second) = MODELS[kind](device), prompts(device)
    whole, expected = logits(model, first), after_memory(model, first, second, 24)
    with opened(tmp_path, device) as cache, cache_prefixes(model, cache, page_tokens=PAGE):
        assert torch.equal(logits(model, first), whole)
    # Another copy of the model, on a cache that has only the directory.
    model, lengths = copy.deepcopy(model), []
    model.get_input_embeddings().register_forward_hook(lambda *it: lengths.append(it[2].shape[1]))
    with opened(tmp_path, device) as cache:
        handle = cache_prefixes(model, cache, page_tokens=PAGE, ignore_hooks=True)
        assert torch.equal(logits(model, second), expected)
        assert handle.stats() == memlane.torch.PrefixStats(restored_tokens=24, computed_tokens=13)
        assert lengths[-2:] == [13, 1]


def test_a_prompt_that_is_all_cached_computes_its_last_token(cache, device):
    model, (prompt, _) = small(device), prompts(device, 30, 2)
    expected = after_memory(model, prompt, prompt, 31)
    handle = cache_prefixes(model, cache, page_tokens=PAGE)
    generate(model, prompt)
    assert torch.equal(logits(model, prompt), expected)
    assert handle.stats().restored_tokens == 31


@pytest.mark.parametrize("is_first_in_chunks", [False, True])
def test_a_prompt_in_chunks_goes_on_from_its_prefix(cache, device, is_first_in_chunks):
    model, (first, second) = small(device), prompts(device)
    expected, lengths = logits(model, second), []
    handle = cache_prefixes(model, cache, page_tokens=PAGE, ignore_hooks=True)
    generate(model, first, prefill_chunk_size=5 if is_first_in_chunks else None)
    model.get_input_embeddings().register_forward_hook(lambda *it: lengths.append(it[2].shape[1]))
    found = logits(model, second, prefill_chunk_size=5)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert (handle.stats().restored_tokens, lengths) == (24, [5, 5, 3, 1])


def test_a_compiled_model_goes_on_from_a_prefix(cache, device):
    model, (first, second) = small(device), prompts(device)
    expected = after_memory(model, first, second, 24, max_new_tokens=1)
    handle = cache_prefixes(model, cache, page_tokens=PAGE)
    generate(model, first)
    model.model.layers[1].compile(backend="eager", fullgraph=True)
    assert torch.equal(logits(model, second, max_new_tokens=1), expected)
    assert handle.stats().restored_tokens == 24


def test_equal_pages_after_different_ones_are_not_shared(cache, device):
    model, (prompt, _) = small(device), prompts(device)
    handle, other = cache_prefixes(model, cache, page_tokens=PAGE), prompt.clone()
    other[0, 9] += 1
    assert [restored_by(handle, model, it) for it in (prompt, other, other)] == [0, 8, 32]
    expected = logits(copy.deepcopy(model), other)
    torch.testing.assert_close(logits(model, other), expected, rtol=1e-3, atol=1e-3)


def test_beams_and_batches_restore_what_every_row_has(cache, device):
    model, (first, second) = small(device), prompts(device)
    beams, batch = after_memory(model, first, second, 24, num_beams=2), torch.cat([second, first])
    batch[0, 17] += 1
    whole = logits(model, batch)
    handle = cache_prefixes(model, cache, page_tokens=PAGE)
    generate(model, first)
    assert torch.equal(logits(model, second, num_beams=2), beams)
    torch.testing.assert_close(logits(model, batch), whole, rtol=1e-3, atol=1e-3)
    assert handle.stats().restored_tokens == 2 * 24 + 2 * 16
    assert restored_by(handle, model, batch[:1]) == 32


def test_a_damaged_page_ends_the_prefix_and_is_put_again(tmp_path, device):
    model, (prompt, _) = small(device), prompts(device)
    expected = after_memory(model, prompt, prompt, 16)
    cache = memlane.Cache(tmp_path, disk_budget="4MiB", device=device, coding="never")
    with cache, cache_prefixes(model, cache, page_tokens=PAGE):
        output = generate(model, prompt)
    past = getattr(output, cache_name(output))
    in_third_page = past.layers[1].keys[0, 0, 17].cpu().numpy().tobytes()
    for file in (it for it in tmp_path.rglob("*") if it.is_file()):
        if (at := file.read_bytes().find(in_third_page)) >= 0:
            with file.open("r+b") as damaged:
                damaged.seek(at)
                damaged.write(bytes(8))
    with memlane.Cache(tmp_path, device=device) as cache:
        handle = cache_prefixes(model, cache, page_tokens=PAGE)
        assert torch.equal(logits(model, prompt), expected)
        assert (handle.stats().restored_tokens, cache.stats().damaged) == (16, 1)
        assert restored_by(handle, model, prompt) == 32


def test_a_load_that_fails_during_the_pass_costs_only_time(cache, device, monkeypatch):
    model, (prompt, _) = small(device), prompts(device)
    expected, handle = logits(model, prompt), cache_prefixes(model, cache, page_tokens=PAGE)
    generate(model, prompt)
    start = Pages.start_load

    def start_load(*args):
        loads = start(*args)
        loads[-1].calls = [mock.Mock(wait=mock.Mock(side_effect=memlane.IoError("no", "Io")))]
        return loads

    monkeypatch.setattr(Pages, "start_load", start_load)
    assert torch.equal(logits(model, prompt), expected)
    assert (handle.stats().restored_tokens, handle.stats().bypassed) == (0, 1)


def test_a_model_on_a_gpu_may_have_a_cache_on_the_cpu(tmp_path, gpu):
    model, (first, second) = small(gpu), prompts(gpu)
    expected = after_memory(model, first, second, 24)
    with opened(tmp_path, "cpu") as cache:
        handle = cache_prefixes(model, cache, page_tokens=PAGE)
        generate(model, first)
        assert torch.equal(logits(model, second), expected)
        assert handle.stats().restored_tokens == 24


def write(model):
    # This moves no version counter.
    model.model.layers[0].mlp.down_proj.weight.data[3, 5] += 1


@pytest.mark.parametrize(
    "change",
    [
        write,
        lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
        lambda model: model.to(torch.bfloat16),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
        lambda model: setattr(model.config, "rms_norm_eps", 0.1),
    ],
    ids=["weight", "buffer", "dtype", "attribute", "config"],
)
def test_a_model_that_has_changed_gets_none_of_its_old_pages(cache, device, change):
    model, (prompt, _) = small(device), prompts(device)
    handle = cache_prefixes(model, cache, page_tokens=PAGE)
    assert [restored_by(handle, model, prompt) for _ in range(2)] == [0, 32]
    change(model)
    assert [restored_by(handle, model, prompt) for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("share", [0.4, 2])
def test_an_offloaded_model_shares_the_resident_ones_pages_until_a_write(cache, device, share):
    resident, model, (first, second) = small(device), small("cpu"), prompts(device)
    expected = after_memory(resident, first, second, 24)
    with cache_prefixes(resident, cache, page_tokens=PAGE):
        generate(resident, first)
    with offload(model, int(size_of(model) * share), device=device):
        handle = cache_prefixes(model, cache, page_tokens=PAGE)
        assert torch.equal(logits(model, second), expected)
        assert (handle.stats().restored_tokens, restored_by(handle, model, second)) == (24, 32)
        write(model)
        assert [restored_by(handle, model, second) for _ in range(2)] == [0, 32]


def test_a_write_to_a_weight_whose_stay_fails_to_end_changes_its_fingerprint(device):
    class Failing:
        def __init__(self, stay):
            self.stay = stay

        def __getattr__(self, name):
            return getattr(self.stay, name)

        def end(self):
            self.stay.end()
            raise memlane.NoRoomError("no room", "NoRoom")

    model = torch.nn.Linear(64, 64, bias=False)
    residence = offload(model, "1MiB", device=device)._lender.residence
    (source,) = residence._sources()
    before = _of_stored(source)
    model.weight.data[3, 5] += 1
    source.stay = Failing(source.stay)
    residence._conceal(may_be_in_use=False)
    with pytest.raises(memlane.NoRoomError):
        residence._let_go()
    assert _of_stored(source) != before


def test_each_state_of_the_adapters_has_its_own_pages(cache, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, (prompt, _) = peft.get_peft_model(small(device), config), prompts(device)
    model.add_adapter("other", copy.deepcopy(config))
    handle = cache_prefixes(model.eval(), cache, page_tokens=PAGE)

    def restored():
        before = handle.stats().restored_tokens
        model.generate(input_ids=prompt, max_new_tokens=1, pad_token_id=0)
        return handle.stats().restored_tokens - before

    assert [restored(), restored()] == [0, 32]
    with model.disable_adapter():
        assert restored() == 0
    model.set_adapter("other")
    assert restored() == 0
    model.set_adapter("default")
    assert restored() == 32
    model.merge_adapter()
    assert restored() == 0


def padded(model, prompt):
    return {"attention_mask": (torch.arange(prompt.shape[1]) > 2).long().to(prompt.device)[None]}


def steered(model, prompt):
    model.model.layers[0].mlp.register_forward_hook(lambda *it: it[2] + 1)
    return {}


CALLS = {
    "padded or masked": padded,
    "positions": lambda _, it: {"position_ids": 2 * torch.ones_like(it).cumsum(1)},
    "inputs_embeds": lambda model, it: {"inputs_embeds": model.model.embed_tokens(it.flip(1))},
    "of its own": lambda model, it: {cache_name(generate(model, it[:, :1])): DynamicCache()},
    "cache_implementation": lambda *_: {"cache_implementation": "static", "disable_compile": True},
    "no KV cache": lambda *_: {"use_cache": False},
    "hidden": lambda *_: {"output_hidden_states": True},
    "training": lambda model, _: model.train() and {},
    "hook": steered,
}


@pytest.mark.parametrize("reason", CALLS)
def test_a_call_that_a_prefix_would_get_wrong_goes_without(cache, device, caplog, no_grad, reason):
    model, (prompt, _) = small(device), prompts(device)
    plain, handle = copy.deepcopy(model), cache_prefixes(model, cache, page_tokens=PAGE)
    generate(model, prompt)
    expected = logits(plain, prompt, **CALLS[reason](plain, prompt))
    assert torch.equal(logits(model, prompt, **CALLS[reason](model, prompt)), expected)
    assert (handle.stats().restored_tokens, handle.stats().bypassed) == (0, 1)
    assert any(reason in line for line in caplog.messages)


def sliding(device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 500}
    config = transformers.MistralConfig(
        num_attention_heads=2, num_key_value_heads=2, sliding_window=12, **sizes
    )
    return AutoModelForCausalLM.from_config(config).eval().to(device)


class LooksAhead(torch.nn.Module):
    """Mixes tokens in a way that no setting gives away."""

    def forward(self, hidden):
        return hidden.flip(1)


def looks_ahead(device):
    model = small(device)
    model.model.layers[0].mlp = LooksAhead().eval()
    return model


DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
UNFIT = {
    "sliding-window": sliding,
    "rotary scaling": lambda it: small(it, rope_parameters=DYNAMIC, max_position_embeddings=16),
    "other results after a prefix": looks_ahead,
}


@pytest.mark.parametrize("reason", UNFIT)
def test_a_model_that_cannot_go_on_from_a_prefix_goes_without(cache, device, reason):
    model, (first, second) = UNFIT[reason](device), prompts(device)
    plain, handle = copy.deepcopy(model), cache_prefixes(model, cache, page_tokens=PAGE)
    for prompt in (first, second):
        assert torch.equal(logits(model, prompt), logits(plain, prompt))
    (found,) = handle.stats().reasons
    assert reason in found and handle.stats().restored_tokens == 0


def test_a_cache_that_fails_costs_only_time(cache, device):
    model, (prompt, _) = small(device), prompts(device)
    expected, handle = logits(model, prompt), cache_prefixes(model, cache, page_tokens=PAGE)
    generate(model, prompt)
    cache.close()
    assert torch.equal(logits(model, prompt), expected)
    assert handle.stats().reasons == ("the cache failed with Invalid",)


def test_copies_and_a_detached_model_go_without_and_no_model_is_kept_alive(cache, device):
    model, (prompt, _) = small(device), prompts(device)
    handle = cache_prefixes(model, cache, page_tokens=PAGE)
    with pytest.raises(memlane.InvalidError, match="already"):
        cache_prefixes(model, cache)
    with pytest.raises(memlane.InvalidError, match="can generate"):
        cache_prefixes(model.model, cache)
    other = copy.deepcopy(model)
    write(other)
    assert not torch.equal(logits(other, prompt), logits(model, prompt))
    handle.detach()
    generate(model, prompt)
    assert handle.stats() == memlane.torch.PrefixStats(computed_tokens=37)
    handle, alive = cache_prefixes(model, cache, page_tokens=PAGE), weakref.ref(model)
    assert restored_by(handle, model, prompt) == 32
    del model
    gc.collect()
    assert alive() is None


def smol(device):
    """The model, and two conversations with the same long start."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    facts = " ".join(f"Room {it} has {it * it} chairs." for it in range(14))
    texts = (f"{facts} {it}" for it in ("How many chairs has room 3?", "Which room is empty?"))
    return model, *(tokenizer(it, return_tensors="pt").input_ids.to(device) for it in texts)


def fill_with_smol(folder, device):
    model, first, _ = smol(device)
    cache_prefixes(model, opened(folder, device))
    generate(model, first)


@pytest.mark.slow
def test_smollm_restores_the_bits_that_another_process_has_computed(tmp_path, device):
    downloaded(SMOL)
    code = f"import test_prefix_cache as it; it.fill_with_smol({str(tmp_path)!r}, '{device}')"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True, timeout=280)
    model, first, second = smol(device)
    expected = after_memory(model, first, second, 128, max_new_tokens=4)
    with opened(tmp_path, device) as cache, cache_prefixes(model, cache) as handle:
        for restored in (128, 256):
            assert torch.equal(logits(model, second, max_new_tokens=4), expected)
            assert (handle.stats().restored_tokens, handle.stats().reasons) == (restored, ())
