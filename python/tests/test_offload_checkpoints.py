"""`offload(checkpoint=)` gives what the library's `from_pretrained` gives, or refuses."""

import pytest
import torch
import transformers
from checkpoints import TINY, assert_refused, assert_same_tensors, rewrite
from models import llama, logits, on_meta, tokens
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import memlane
from memlane.torch import offload


@pytest.mark.parametrize("origin", ["meta", "cpu"])
def test_a_parameter_or_a_saved_buffer_that_the_checkpoint_lacks_is_an_error(origin, tmp_path):
    for lacking in ("bias", "running_var"):
        state = torch.nn.BatchNorm1d(4).state_dict()
        del state[lacking]
        save_file(state, path := tmp_path / f"{lacking}.safetensors")
        assert_refused(torch.nn.BatchNorm1d(4, device=origin), path, f"lacks 1 tensor.*: {lacking}")


def test_one_shard_is_not_the_model(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="600KB")
    assert_refused(llama(), sorted(tmp_path.glob("*.safetensors"))[0], r"lacks \d+ tensors")


def test_a_new_head_that_is_named_keeps_its_values(device, tmp_path):
    llama().save_pretrained(tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    expected, model = kind.from_pretrained(tmp_path, pad_token_id=0), on_meta(tmp_path, kind)
    model.config.pad_token_id = 0
    for keep, words in [("score", "on the meta device"), ("scor", "no tensor or module")]:
        with pytest.raises(memlane.InvalidError, match=words):
            offload(model, "1MiB", checkpoint=tmp_path, keep=keep)
    model.score = torch.nn.Linear(128, 2, bias=False)
    model.score.load_state_dict(expected.score.state_dict())
    assert_refused(model, tmp_path, "lacks 1 tensor of the model's: score.weight")
    offload(model, "1MiB", checkpoint=tmp_path, keep="score", device=device)
    assert torch.equal(logits(model, device), logits(expected.to(device), device))


def test_an_adapter_is_kept_where_it_is_named_and_never_passed_over(device, tmp_path):
    peft = pytest.importorskip("peft")
    llama().save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), config).eval().to(device)
    expected = logits(model, device)
    for name, parameter in model.named_parameters():
        parameter.data.mul_("lora_" in name)
    assert_refused(model, tmp_path, "lacks 12 tensors.*lora_A")
    with offload(model, "1MiB", checkpoint=tmp_path, keep="*.lora_*", device=device):
        assert torch.equal(logits(model, device), expected)

    model.save_pretrained(tmp_path)
    assert_refused(on_meta(tmp_path), tmp_path, "has an adapter")
    base = on_meta(tmp_path)
    offload(base, "1MiB", checkpoint=tmp_path / "model.safetensors", device=device)
    assert torch.equal(logits(base, device), logits(llama().to(device), device))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.uint8, torch.int32])
def test_codes_are_never_cast_to_floats(dtype, tmp_path):
    llama().save_pretrained(tmp_path)
    key = "model.layers.0.mlp.up_proj.weight"
    rewrite(tmp_path, lambda it: it.update({key: (it[key] * 100).to(dtype)}))
    assert_refused(on_meta(tmp_path), tmp_path, f"{key} is {str(dtype).removeprefix('torch.')}")


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.embed_positions.weight",
        "lm_head.bias",
        "base_model.model.lm_head.lora_A.weight",
        "scales.lm_head",
    ],
)
def test_a_tensor_that_would_change_the_model_is_left_out_only_if_named(key, tmp_path):
    llama().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda it: it.update({key: torch.ones(1)}))
    model = on_meta(tmp_path)
    assert_refused(model, tmp_path, f"no place for: {key}")
    offload(model, "1MiB", checkpoint=tmp_path, ignore=key, device="cpu")
    assert torch.equal(logits(model, "cpu"), logits(llama(), "cpu"))


def test_a_plain_module_leaves_nothing_out(tmp_path):
    layers = [torch.nn.Linear(4, 4) for _ in range(2)]
    save_file(torch.nn.Sequential(*layers).state_dict(), path := tmp_path / "two.safetensors")
    assert_refused(torch.nn.Sequential(layers[0]), path, r"no place for: 1\.(bias|weight)")


@pytest.mark.parametrize(
    ("saved_as", "loaded_as"),
    [
        ("BertForPreTraining", "AutoModel"),
        ("BertForPreTraining", "AutoModelForMaskedLM"),
        ("LlamaForCausalLM", "AutoModel"),
        ("GPT2Model", "AutoModelForCausalLM"),
        ("T5ForConditionalGeneration", "AutoModelForTextEncoding"),
        ("BartModel", "AutoModelForSeq2SeqLM"),
    ],
)
def test_another_tasks_checkpoint_loads_as_in_transformers(saved_as, loaded_as, tmp_path):
    source, kind = getattr(transformers, saved_as), getattr(transformers, loaded_as)
    narrow = {"d_ff": 48, "decoder_layers": 1, "decoder_attention_heads": 4}
    source(source.config_class(**TINY, **narrow)).save_pretrained(tmp_path)
    model = on_meta(tmp_path, kind).train()
    offload(model, "4MiB", checkpoint=tmp_path)
    assert_same_tensors(model, kind.from_pretrained(tmp_path))


def test_a_base_model_with_fewer_parts_than_its_own_checkpoint_is_refused(tmp_path):
    llama().model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda it: it.update({"embed_positions.weight": torch.ones(1)}))
    assert_refused(on_meta(tmp_path, AutoModel), tmp_path, "no place for: embed_positions")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_what_a_class_keeps_in_fp32_stays_so(dtype, device, tmp_path):
    config = transformers.T5Config(**TINY, d_ff=48, decoder_start_token_id=0)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    expected = AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=dtype).to(device)
    model = on_meta(tmp_path, AutoModelForSeq2SeqLM, dtype=dtype)
    offload(model, "128KiB", checkpoint=tmp_path, device=device)
    assert_same_tensors(model, expected)
    assert (torch.float32 in {it.dtype for it in model.parameters()}) == (dtype == torch.float16)
    with torch.no_grad():
        ours, theirs = (it(tokens(device), labels=tokens(device)) for it in (model, expected))
    assert torch.equal(ours.logits, theirs.logits)


def test_a_diffusers_variant_loads_as_in_diffusers(tmp_path):
    kind = pytest.importorskip("diffusers").WanTransformer3DModel
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1, "ffn_dim": 32}
    for variant in (None, "ema"):
        source = kind(**sizes, text_dim=16, freq_dim=16, rope_max_seq_len=8)
        source.save_pretrained(tmp_path, variant=variant, max_shard_size="20KB")
    model = kind.from_config(source.config).to(torch.bfloat16)
    offload(model, "1MiB", checkpoint=tmp_path, variant="ema")
    expected = kind.from_pretrained(tmp_path, variant="ema", torch_dtype=torch.bfloat16)
    for (name, ours), theirs in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours.cpu(), theirs), name
    assert {it.dtype for it in model.parameters()} == {torch.float32, torch.bfloat16}


def test_the_folders_generation_settings_are_loaded_under_the_users_own(device, tmp_path):
    source, prompt = llama().to(device), tokens(device, batch=1)
    end = source.generate(prompt, max_new_tokens=3)[0, -1].item()
    source.generation_config.eos_token_id = [2, end]
    source.save_pretrained(tmp_path)
    model = on_meta(tmp_path)
    model.generation_config.max_new_tokens = 12
    offload(model, "1MiB", checkpoint=tmp_path, device=device)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    found = model.generate(prompt)
    assert torch.equal(found, expected.generate(prompt, max_new_tokens=12))
    assert found[0, -1] == end and model.generation_config.max_new_tokens == 12

    (tmp_path / "generation_config.json").write_text("{")
    assert_refused(on_meta(tmp_path), tmp_path, "generation_config.json")


def test_a_checkpoint_of_a_wider_type_is_cast_once_and_counts_as_it_is_used(device, tmp_path):
    llama().save_pretrained(tmp_path)
    model = on_meta(tmp_path, dtype=torch.bfloat16)
    offload(model, 200_000, checkpoint=tmp_path, device=device)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert torch.equal(logits(model, device), logits(expected, device))


def test_a_checkpoint_that_does_not_fit_the_model_is_named(tmp_path):
    llama().save_pretrained(tmp_path / "a")
    with pytest.raises(memlane.InvalidError, match=r"on the meta device.*pass `checkpoint`"):
        offload(on_meta(tmp_path / "a"), "1MiB")
    for changes, words in [
        ({"num_hidden_layers": 5}, "lacks 9 tensors of the model's: model.layers.5"),
        ({"num_hidden_layers": 7}, "9 tensors that the model has no place for: model.layers.6"),
        ({"intermediate_size": 64}, r"has the shape \(256, 128\), but .* has \(64, 128\)"),
    ]:
        llama(**changes).save_pretrained(tmp_path / "b")
        with pytest.raises(memlane.DataError, match=words):
            offload(on_meta(tmp_path / "a"), "1MiB", checkpoint=tmp_path / "b")


def tied_layers(count, device):
    layers = [torch.nn.Linear(300, 301, bias=False, device=device) for _ in range(count)]
    for layer in layers:
        layer.weight = layers[0].weight
    return torch.nn.ModuleList(layers)


@pytest.mark.parametrize("origin", ["meta", "cpu"])
def test_tied_weights_stay_tied_only_where_the_checkpoint_agrees(origin, device, tmp_path):
    one = torch.randn(301, 300)
    other = one.clone()
    other[-1, -1] += 1
    saved = {1: one, 2: other, 3: one, 4: other}
    path = tmp_path / "model.safetensors"
    save_file({f"{index}.weight": it.clone() for index, it in saved.items()}, path)
    model = tied_layers(5, origin)
    held = model[0].weight

    def check():
        for index, layer in enumerate(model):
            assert torch.equal(layer.weight.cpu(), saved.get(index, one))
        assert model[0].weight is model[1].weight is model[3].weight
        assert model[2].weight is model[4].weight

    handle = offload(model, "1MiB", checkpoint=path, device=device)
    check()
    handle.undo("cpu")
    check()
    assert (model[0].weight is held) == (origin == "cpu")


def test_a_shared_module_with_two_values_in_the_checkpoint_is_refused(tmp_path):
    model = tied_layers(1, "meta")
    model.append(model[0])
    path = tmp_path / "model.safetensors"
    save_file({f"{index}.weight": torch.randn(301, 300) for index in range(2)}, path)
    with pytest.raises(memlane.DataError, match=r"0\.weight and 1\.weight differ"):
        offload(model, "1MiB", checkpoint=path)
    assert model[0].weight.is_meta


def test_a_buffer_that_nothing_fills_is_an_error_and_a_saved_one_is_loaded(device, tmp_path):
    saved = torch.nn.BatchNorm1d(4)
    saved(torch.randn(8, 4))
    save_file(saved.state_dict(), tmp_path / "norm.safetensors")
    model, x = torch.nn.BatchNorm1d(4, device="meta").eval(), torch.randn(8, 4, device=device)
    options = {"checkpoint": tmp_path / "norm.safetensors", "device": device}
    with offload(model, "1MiB", **options), torch.no_grad():
        assert torch.equal(model(x), saved.eval().to(device)(x))

    model.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(memlane.InvalidError, match="table is on the meta device"):
        offload(model, "1MiB", **options)


def test_a_checkpoint_that_changes_is_an_error_and_not_other_weights(device, tmp_path):
    llama().save_pretrained(tmp_path)
    model = on_meta(tmp_path)
    offload(model, "1MiB", host_budget=0, checkpoint=tmp_path, device=device)
    logits(model, device)
    with open(tmp_path / "model.safetensors", "ab") as file:
        file.write(b" ")
    with pytest.raises(memlane.DataError, match="changed after it was opened"):
        logits(model, device)
