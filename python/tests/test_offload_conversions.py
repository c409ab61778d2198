"""`offload(checkpoint=)` with checkpoints that a library converts, fetches or quantizes."""

import json

import pytest
import torch
import transformers
from checkpoints import TINY, assert_refused, assert_same_tensors, rewrite
from models import downloaded, llama, logits, on_meta
from quantizers import KINDS, denoised, flux, need, same_bits, settings
from safetensors.torch import load_file
from test_pretrained_gguf import language_model
from transformers import AutoModelForCausalLM

import memlane
from memlane.torch import offload

EXPERT = "model.layers.1.block_sparse_moe.experts.{}.{}.weight"


def mixtral(seed=0):
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(**TINY, num_key_value_heads=4, num_local_experts=4)
    return AutoModelForCausalLM.from_config(config).eval()


def assert_as_loaded(model, folder, device, **options):
    expected = AutoModelForCausalLM.from_pretrained(folder, **options).to(device)
    assert_same_tensors(model, expected)
    assert torch.equal(logits(model, device), logits(expected, device))


def describe(folder, more):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | more), encoding="utf-8")


@pytest.mark.parametrize("origin", ["meta", "cpu"])
def test_experts_are_merged_where_they_lie_and_saved_apart_again(origin, device, tmp_path):
    mixtral().save_pretrained(tmp_path / "in")
    with torch.device(origin):
        model = mixtral(seed=1)
    handle = offload(model, "96KiB", host_budget=0, checkpoint=tmp_path / "in", device=device)
    assert_as_loaded(model, tmp_path / "in", device)
    assert handle.stats().used["file"] == 0
    handle.undo("cpu")
    model.save_pretrained(tmp_path / "out")
    assert EXPERT.format(3, "w1") in load_file(tmp_path / "out/model.safetensors")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda it: it.pop(EXPERT.format(3, "w2")), r"down_proj has the shape \(4, 32, 48\)"),
        (lambda it: it.pop(EXPERT.format(3, "w1")), "can't give 1 tensor: .*gate_up_proj"),
        (lambda it: it.update({EXPERT.format(0, "w4"): torch.ones(1)}), "no place for: .*w4"),
        (
            lambda it: it.update({EXPERT.format(0, "w2"): torch.ones(32, 48, dtype=torch.int8)}),
            "experts.0.w2.weight is int8",
        ),
        (
            lambda it: it.update({"model.layers.1.mlp.gate.weight": torch.ones(4, 32)}),
            "twice: .*block_sparse_moe.gate.weight and .*mlp.gate.weight",
        ),
        (
            lambda it: it.update({"model.layers.1.mlp.experts.down_proj": torch.ones(4, 32, 48)}),
            "twice: .*down_proj",
        ),
    ],
)
def test_a_mixture_is_accounted_for_in_full(change, words, tmp_path):
    mixtral().save_pretrained(tmp_path)
    rewrite(tmp_path, change)
    assert_refused(mixtral(), tmp_path, words)


def test_experts_that_are_kept_need_not_be_whole_in_the_checkpoint(tmp_path):
    mixtral().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda it: it.pop(EXPERT.format(3, "w1")))
    model, expected = mixtral(seed=1), mixtral()
    expected.model.layers[1].mlp.experts = mixtral(seed=1).model.layers[1].mlp.experts
    offload(model, "96KiB", checkpoint=tmp_path, keep="*.1.mlp.experts", device="cpu")
    assert_same_tensors(model, expected)


def test_a_mixture_loads_under_an_adapter(device, tmp_path):
    peft = pytest.importorskip("peft")
    mixtral().save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(mixtral(), config).eval().to(device)
    expected = logits(model, device)
    for name, parameter in model.named_parameters():
        parameter.data.mul_("lora_" in name)
    offload(
        model, "96KiB", host_budget="64KiB", checkpoint=tmp_path, keep="*.lora_*", device=device
    )
    assert torch.equal(logits(model, device), expected)


def test_a_conversion_that_keeps_name_and_shape_is_done(device, tmp_path):
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping as register
    from transformers.core_model_loading import Transpose, WeightConverter

    llama().save_pretrained(tmp_path)
    turn = WeightConverter("o_proj.weight", "o_proj.weight", operations=[Transpose(0, 1)])
    register("llama", [turn], overwrite=True)
    try:
        offload(model := on_meta(tmp_path), "1MiB", checkpoint=tmp_path, device=device)
        assert_as_loaded(model, tmp_path, device)
    finally:
        register("llama", [], overwrite=True)
    assert not torch.equal(logits(model, device), logits(llama().to(device), device))


def test_a_bin_file_keeps_its_ties_and_strides(device, tmp_path):
    source, key = llama(tie_word_embeddings=True), "model.layers.0.mlp.up_proj.weight"
    source.config.save_pretrained(tmp_path)
    state = source.state_dict()
    torch.save(state | {key: state[key].T.contiguous().T}, tmp_path / "pytorch_model.bin")
    model = on_meta(tmp_path)
    offload(model, "1MiB", host_budget=0, checkpoint=tmp_path, device=device)
    assert_as_loaded(model, tmp_path, device)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_plain_module_takes_slices_of_one_storage(device, tmp_path):
    whole = torch.randn(8, 40)
    torch.save({"weight": whole[:, 4:36], "bias": whole[:, 0]}, tmp_path / "layer.pt")
    model = torch.nn.Linear(32, 8, device="meta")
    offload(model, "2KiB", checkpoint=tmp_path / "layer.pt", device=device)
    assert torch.equal(model.weight.cpu(), whole[:, 4:36])
    assert torch.equal(model.bias.cpu(), whole[:, 0])


def save_in_fp8(folder):
    llama(num_hidden_layers=1).save_pretrained(folder)

    def quantize(tensors):
        for key in [it for it in tensors if it.endswith("proj.weight")]:
            scale = tensors[key].abs().max() / 448
            tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scale.expand([it // 128 for it in tensors[key].shape])
        tensors.update({key: it.contiguous() for key, it in tensors.items()})

    rewrite(folder, quantize)
    method = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    describe(folder, {"quantization_config": method})


@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_fp8_loads_with_its_scales(file, device, tmp_path):
    save_in_fp8(tmp_path)
    model = on_meta(tmp_path)
    offload(model, "512KiB", checkpoint=tmp_path / file, device=device)
    # With a GPU it stays in FP8, whose kernels would have to be downloaded.
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)
    assert_same_tensors(model, expected)
    if not torch.cuda.is_available():
        assert torch.equal(logits(model, device), logits(expected, device))


def save_quantized(folder, kind, device):
    llama(torch.bfloat16, num_hidden_layers=2).save_pretrained(folder / "plain")
    options = {"quantization_config": settings(kind), "device_map": {"": device}}
    AutoModelForCausalLM.from_pretrained(folder / "plain", **options).save_pretrained(folder)


@pytest.mark.parametrize(
    "kind", [pytest.param(it, marks=() if it == "fp4" else pytest.mark.slow) for it in KINDS]
)
def test_a_model_gets_the_quantized_layers_of_its_checkpoint(kind, device, tmp_path):
    save_quantized(tmp_path, kind, device)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device})
    model = on_meta(tmp_path)
    with offload(model, "168KiB", checkpoint=tmp_path, device=device):
        assert same_bits(logits(model, device), logits(expected, device))
        assert model.is_quantized and model.config.quantization_config.quant_method


def test_a_failure_takes_the_quantized_layers_out_again(tmp_path):
    save_quantized(tmp_path, "fp4", "cpu")
    model = on_meta(tmp_path / "plain")
    before = [*model.modules(), *model.parameters()]
    with pytest.raises(memlane.NoRoomError):
        offload(model, "1KiB", checkpoint=tmp_path, device="cpu")
    assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters()]))
    rewrite(tmp_path, lambda it: it.pop("model.norm.weight"))
    assert_refused(model, tmp_path, "model.norm.weight")
    assert not hasattr(model, "hf_quantizer") and not hasattr(model.config, "quantization_config")


def test_an_adapter_stays_around_a_layer_that_becomes_quantized(device, tmp_path):
    peft = need("peft")
    save_quantized(tmp_path, "fp4", device)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device})
    config = peft.LoraConfig(target_modules=["q_proj"])
    model = peft.get_peft_model(llama(torch.bfloat16, num_hidden_layers=2), config).eval()
    offload(model, "168KiB", checkpoint=tmp_path, keep="*.lora_*", device=device)
    # A new adapter adds nothing.
    assert same_bits(logits(model, device), logits(expected, device))


@pytest.mark.slow
def test_a_diffusion_model_gets_its_quantized_layers(device, tmp_path):
    kind = type(source := flux().to(torch.bfloat16))
    source.save_pretrained(tmp_path / "plain")
    options = {"torch_dtype": torch.bfloat16, "device_map": {"": device}}
    method = settings("ao-int8", "diffusers")
    quantized = kind.from_pretrained(tmp_path / "plain", quantization_config=method, **options)
    quantized.save_pretrained(tmp_path)
    expected = kind.from_pretrained(tmp_path, **options)
    offload(source, "168KiB", checkpoint=tmp_path, device=device)
    assert same_bits(denoised(source, device), denoised(expected, device))


@pytest.mark.parametrize("architecture", ["llama", pytest.param("qwen35", marks=pytest.mark.slow)])
def test_a_gguf_file_loads_as_in_transformers(architecture, device, tmp_path):
    path = language_model(tmp_path / "model.gguf", architecture, "Q8_0")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype="float32")
    config = transformers.AutoConfig.from_pretrained(tmp_path, gguf_file=path.name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    offload(model, "1MiB", checkpoint=path, device=device)
    assert same_bits(logits(model, device), logits(expected.to(device), device))


def test_a_quantized_checkpoint_is_accounted_for_in_full(tmp_path):
    save_in_fp8(tmp_path)
    rewrite(tmp_path, lambda it: it.update(more=it.pop("model.norm.weight"), scales=torch.ones(1)))
    assert_refused(on_meta(tmp_path), tmp_path, "model.norm.weight.*no place for: .*scales")


@pytest.mark.parametrize("within", [(), ("text_config",)])
def test_a_quantization_config_is_not_passed_over(within, tmp_path):
    llama().save_pretrained(tmp_path)
    model, addition = on_meta(tmp_path), {"quantization_config": {"quant_method": "unheard_of"}}
    describe(tmp_path, dict.fromkeys(within, addition) or addition)
    for checkpoint in (tmp_path, tmp_path / "model.safetensors"):
        assert_refused(model, checkpoint, "quantization_config")
    (tmp_path / "config.json").write_text("{")
    assert_refused(model, tmp_path, "config.json can't be read")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives the folder of `org/name` in a cache that stands in for the hub."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "models--org--name/refs").mkdir(parents=True)
    (tmp_path / "models--org--name/refs/main").write_text("a" * 40)
    return tmp_path / "models--org--name/snapshots" / ("a" * 40)


def test_a_hub_name_gives_its_variant_and_a_wrong_one_an_error(hub):
    mixtral().save_pretrained(hub, variant="ema", max_shard_size="100KB")
    model = on_meta(hub)
    for name in ("org/name", "org/other", "no.safetensors"):
        with pytest.raises(memlane.IoError, match=name):
            offload(model, "96KiB", checkpoint=name)
    offload(model, "96KiB", checkpoint="org/name", variant="ema", device="cpu")
    assert_as_loaded(model, hub, "cpu", variant="ema")


@pytest.mark.slow
def test_a_real_model_loads_by_its_name(device):
    folder = downloaded(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    offload(model := on_meta(name), "128MiB", checkpoint=name, device=device)
    assert_as_loaded(model, folder, device)
