"""`offload(checkpoint=)` with checkpoints that a library converts, fetches or quantizes."""

import json

import pytest
import torch
import transformers
from checkpoints import TINY, assert_refused, assert_same_tensors, rewrite
from models import downloaded, llama, logits, on_meta
from safetensors.torch import load_file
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


def describe(folder, settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings), encoding="utf-8")


@pytest.mark.parametrize("origin", ["meta", "cpu"])
def test_experts_are_merged_where_they_lie_and_saved_apart_again(origin, device, tmp_path):
    mixtral().save_pretrained(tmp_path / "in")
    with torch.device(origin):
        model = mixtral(seed=1)
    handle = offload(model, "96KiB", host_budget=0, checkpoint=tmp_path / "in", device=device)
    assert_as_loaded(model, tmp_path / "in", device)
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
    offload(model, "96KiB", host_budget="64KiB", checkpoint=tmp_path, keep="*.lora_*")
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
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    describe(folder, {"quantization_config": settings})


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
