"""`from_pretrained`, held against the libraries' own."""

import io
import os
import sys
import threading

import pytest
import torch
import transformers
from models import downloaded, llama, logits, size_of, tokens
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import memlane
from memlane.torch import from_pretrained, handle

BUDGET = "512KiB"


def mixtral(dtype=torch.float32):
    torch.manual_seed(3)
    config = transformers.MixtralConfig(
        vocab_size=500,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def compare(source, device, kind=AutoModelForCausalLM, ours=None, **options):
    model = from_pretrained(
        kind, source, **{"device_budget": BUDGET, "device": device} | (ours or {}), **options
    )
    resident = kind.from_pretrained(source, **options).to(device)
    assert torch.equal(logits(model, device), logits(resident, device))
    assert not model.training and model.device == resident.device
    return model, resident


def test_a_mixture_runs_from_its_shards_with_no_copy_anywhere(tmp_path, device):
    mixtral().save_pretrained(tmp_path, max_shard_size="100KB")
    model, resident = compare(tmp_path, device, ours={"host_budget": 0})
    stats = handle(model).stats()
    assert stats.moved["file", "device"] >= size_of(resident) - 500 * 64 * 4
    assert stats.peak["host"] == 0 == stats.moved["device", "file"] + stats.moved["host", "file"]


@pytest.mark.parametrize("host_budget", ["8MiB", 0])
def test_a_cast_is_done_once_and_its_result_goes_to_the_host_or_the_spill(
    tmp_path, device, host_budget
):
    mixtral().save_pretrained(tmp_path / "model")
    settings = {"host_budget": host_budget, "spill_dir": tmp_path, "device_budget": "256KiB"}
    model, resident = compare(tmp_path / "model", device, ours=settings, dtype=torch.bfloat16)
    # Nothing needs the file any more.
    (tmp_path / "model/model.safetensors").write_bytes(b"")
    assert torch.equal(logits(model, device), logits(resident, device))


def test_variants_subfolders_and_generation_settings_are_the_librarys(tmp_path, device):
    source = llama(torch.float16)
    source.generation_config.update(max_new_tokens=3, repetition_penalty=1.5)
    source.save_pretrained(tmp_path / "part", variant="fp16")
    model, resident = compare(tmp_path, device, subfolder="part", variant="fp16")
    assert torch.equal(model.generate(tokens(device)), resident.generate(tokens(device)))
    assert model.generation_config.repetition_penalty == 1.5


def test_a_bin_file_keeps_its_ties_and_strides(tmp_path, device):
    source = llama(tie_word_embeddings=True)
    source.config.save_pretrained(tmp_path)
    state = source.state_dict()
    key = "model.layers.0.mlp.up_proj.weight"
    state[key] = state[key].T.contiguous().T
    torch.save(state, tmp_path / "pytorch_model.bin")
    model, resident = compare(tmp_path, device, ours={"host_budget": 0})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.get_parameter(key).stride() == resident.get_parameter(key).stride()
    assert handle(model).stats().moved["host", "file"] == 0


def test_a_bin_file_from_before_zip_stays_in_its_file(tmp_path, device):
    source, path = llama(), tmp_path / "pytorch_model.bin"
    source.config.save_pretrained(tmp_path)
    torch.save(source.state_dict(), path, _use_new_zipfile_serialization=False)
    settings = {"device_budget": BUDGET, "host_budget": 0, "device": device}
    model = from_pretrained(AutoModelForCausalLM, tmp_path, **settings)
    assert torch.equal(logits(model, device), logits(source.to(device), device))
    assert handle(model).stats().used["file"] == 0


def test_a_file_that_only_the_library_reads_loads(tmp_path, device):
    llama().config.save_pretrained(tmp_path)
    state = llama().state_dict() | {"unused": torch.eye(3).to_sparse()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    compare(tmp_path, device)


def test_an_adapters_folder_brings_its_base(tmp_path, device):
    peft = pytest.importorskip("peft")
    llama().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    without = logits(base, "cpu")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(base, settings).save_pretrained(tmp_path / "adapter")
    for kind in (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        model, _ = compare(tmp_path / "adapter", device, kind)
        assert not torch.allclose(logits(model, device).cpu(), without, atol=1e-3)


def test_a_new_head_is_initialised_and_reported_as_by_the_library(tmp_path, device):
    llama(pad_token_id=0).save_pretrained(tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    torch.manual_seed(5)
    model, report = from_pretrained(kind, tmp_path, device=device, output_loading_info=True)
    torch.manual_seed(5)
    resident, expected = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert report == expected and set(report["missing_keys"]) == {"score.weight"}
    assert torch.equal(logits(model, device), logits(resident.to(device), device))


def test_undo_gives_an_ordinary_model(tmp_path, device):
    mixtral().save_pretrained(tmp_path)
    model, resident = compare(tmp_path, device)
    handle(model).undo(device)
    assert {type(it) for it in model.parameters()} == {torch.nn.Parameter}
    assert {type(it) for it in model.buffers()} == {torch.Tensor}
    assert torch.equal(logits(model, device), logits(resident, device))


def test_codes_whose_scales_the_loader_leaves_unused_are_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    tensors, key = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    tensors |= {key: (tensors[key] * 1000).to(torch.int8), f"{key}_scale": torch.tensor(0.001)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(memlane.DataError, match=f"{key} .*int8.* {key}_scale"):
        from_pretrained(AutoModelForCausalLM, tmp_path, device="cpu")


def test_bad_arguments_and_files_name_their_cause_and_leave_the_library_as_it_was(tmp_path):
    llama().save_pretrained(tmp_path)
    before = dict(vars(transformers.modeling_utils))
    with pytest.raises(memlane.InvalidError, match="class with `from_pretrained`"):
        from_pretrained(tmp_path, AutoModelForCausalLM)
    with pytest.raises(memlane.InvalidError, match="one device"):
        from_pretrained(
            AutoModelForCausalLM, tmp_path, device_map={"model": "cpu", "lm_head": "disk"}
        )
    os.truncate(tmp_path / "model.safetensors", 20_000)
    with pytest.raises(memlane.DataError, match=r"model\.safetensors"):
        from_pretrained(AutoModelForCausalLM, tmp_path, device_map="auto")
    assert all(getattr(transformers.modeling_utils, key) is it for key, it in before.items())


def test_another_thread_reads_real_tensors_meanwhile(tmp_path):
    llama().save_pretrained(tmp_path)
    found = []

    def read():
        found.extend(
            transformers.modeling_utils.load_state_dict(tmp_path / "model.safetensors").values()
        )

    class Meanwhile:
        def from_pretrained(name):
            thread = threading.Thread(target=read)
            thread.start()
            thread.join()
            return AutoModelForCausalLM.from_pretrained(name)

    with torch.inference_mode():
        model = from_pretrained(Meanwhile, tmp_path, device="cpu")
    assert {type(it) for it in found} == {torch.Tensor}
    assert torch.equal(logits(model, "cpu"), logits(llama(), "cpu"))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_a_bar_only_on_a_terminal(is_terminal, monkeypatch):
    from memlane.torch._offload import progress

    class Output(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(sys, "stderr", Output())
    memlane.torch.offload(llama(), BUDGET, device="cpu")
    assert ("Offloading" in sys.stderr.getvalue()) == is_terminal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, {"revision": "main"}),
        ("openai-community/gpt2", AutoModelForCausalLM, {"dtype": torch.bfloat16}),
        ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM, {}),
    ],
)
def test_real_models_load_by_name_and_generate_the_same_text(name, kind, options, device):
    downloaded(name)
    model = from_pretrained(kind, name, device_budget="96MiB", device=device, **options)
    resident = kind.from_pretrained(name, **options).to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "The capital of France is", return_tensors="pt"
    )
    settings = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, theirs = (it.generate(**prompt.to(device), **settings) for it in (model, resident))
    assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert handle(model).stats().evictions > 0
