"""Quantized checkpoints, and quantization while loading."""

import json

import pytest
import torch
import transformers
from models import llama, logits
from quantizers import (
    KINDS,
    QUICK,
    denoised,
    flux,
    mixture,
    moved_in,
    need,
    same_bits,
    settings,
    some,
    stored_sizes,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import memlane
from memlane.torch import from_pretrained, handle, offload
from memlane.torch._offload.loading.lazy import Lazy
from memlane.torch._offload.quantized.state import parts_of


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    makers = {
        "llama": lambda: llama(torch.bfloat16, num_hidden_layers=3, tie_word_embeddings=True),
        "mixture": mixture,
        "flux": lambda: flux().to(torch.bfloat16),
    }

    def folder(name):
        path = tmp_path_factory.getbasetemp() / f"to-quantize-{name}"
        if not path.exists():
            makers[name]().save_pretrained(path)
        return path

    return folder


@pytest.fixture
def in_memory(monkeypatch):
    """The bytes of ordinary tensors that each model had when its loader returned."""
    sizes, postprocess = [], {}
    bases = [transformers.quantizers.HfQuantizer, need("diffusers").quantizers.DiffusersQuantizer]

    for base in bases:
        postprocess[base] = base.postprocess_model

        def measure(quantizer, model, base=base, **options):
            parts = [it for module in model.modules() for it in parts_of(module).values()]
            sizes.append(sum(it.nbytes for it in parts if not isinstance(it, Lazy)))
            return postprocess[base](quantizer, model, **options)

        monkeypatch.setattr(base, "postprocess_model", measure)
    return sizes


def assert_streams(model, resident, run, device, budget):
    sizes = stored_sizes(resident)
    for _ in range(2):
        before = moved_in(handle(model))
        assert same_bits(run(model, device), run(resident, device))
    assert 0 < moved_in(handle(model)) - before <= sum(sizes) + budget
    assert handle(model).stats().peak["device"] <= budget


def written(model):
    """The bytes that the store holds apart from the checkpoint's files."""
    return handle(model).stats().plain["host"]


CASES = [f"{name} {kind}" for name in ("llama", "mixture", "flux") for kind in KINDS]


@pytest.mark.parametrize("case", some(CASES, "llama int8", "llama ao-int8", "flux nf4-nested"))
def test_a_model_is_quantized_as_it_loads_or_read_as_it_was_saved(
    case, folders, device, tmp_path, in_memory, monkeypatch
):
    name, kind = case.split()
    library, run = ("diffusers", denoised) if name == "flux" else ("transformers", logits)
    loader = need(library).FluxTransformer2DModel if name == "flux" else AutoModelForCausalLM
    options = {"torch_dtype" if name == "flux" else "dtype": torch.bfloat16}
    there, budget = {"device_map": {"": device}}, 400 << 10 if name == "mixture" else 168 << 10
    ours = {"device": device, "device_budget": budget, "host_budget": "64MiB", "coding": "never"}

    if name == "flux" and device.type == "cpu":
        # `diffusers` asks for a GPU, which bitsandbytes can do without.
        bnb = need("diffusers.quantizers.bitsandbytes")
        for it in (bnb.BnB4BitDiffusersQuantizer, bnb.BnB8BitDiffusersQuantizer):
            monkeypatch.setattr(it, "validate_environment", lambda *_, **__: None)
            monkeypatch.setattr(it, "update_device_map", lambda _, given: given or {"": "cpu"})

    def quantizing():
        return options | {"quantization_config": settings(kind, library)}

    resident = loader.from_pretrained(folders(name), **quantizing(), **there)
    size = sum(stored_sizes(resident))
    resident.save_pretrained(tmp_path)
    model = from_pretrained(loader, folders(name), **quantizing(), **ours)
    assert in_memory[-1] < size / 5 and in_memory[0] > size / 2
    assert 0 < written(model) <= size * 1.1
    assert_streams(model, resident, run, device, budget)

    resident = loader.from_pretrained(tmp_path, **options, **there)
    model = from_pretrained(loader, tmp_path, **options, **ours)
    assert in_memory[-1] < size / 5 and written(model) < size / 20
    assert_streams(model, resident, run, device, budget)
    handle(model).undo(device)
    assert same_bits(run(model, device), run(resident, device))


@pytest.mark.parametrize("kind", some(QUICK, "nf4-nested"))
def test_a_quantized_model_takes_an_adapter_and_is_saved(kind, folders, device, tmp_path):
    peft, there = need("peft"), {"device_map": {"": device}}
    resident = AutoModelForCausalLM.from_pretrained(
        folders("llama"), quantization_config=settings(kind), **there
    )
    model = from_pretrained(
        AutoModelForCausalLM,
        folders("llama"),
        quantization_config=settings(kind),
        device=device,
        device_budget=168 << 10,
    )
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path, **there)
    assert same_bits(logits(saved, device), plain := logits(resident, device))

    def with_adapter(subject):
        torch.manual_seed(7)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        return logits(peft.get_peft_model(subject, config).eval(), device)

    assert same_bits(with_adapter(model), adapted := with_adapter(resident))
    assert not same_bits(adapted, plain)


def test_a_pickle_of_torchao_tensors_loads(folders, device, tmp_path, in_memory):
    resident = AutoModelForCausalLM.from_pretrained(
        folders("llama"), quantization_config=settings("ao-int8"), device_map={"": device}
    )
    resident.config.save_pretrained(tmp_path)
    torch.save(resident.state_dict(), tmp_path / "pytorch_model.bin")
    model = from_pretrained(AutoModelForCausalLM, tmp_path, device=device, device_budget=168 << 10)
    assert in_memory[-1] < in_memory[0] / 5
    assert_streams(model, resident, logits, device, 168 << 10)


def save_as_fp8(model, path):
    model.save_pretrained(path)
    tensors = load_file(path / "model.safetensors")
    for name in [it for it in tensors if it.endswith("proj.weight")]:
        blocks = tensors[name].float().unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scale).to(torch.float8_e4m3fn).reshape(tensors[name].shape)
        tensors[f"{name}_scale_inv"] = scale[:, 0, :, 0].contiguous()
    save_file({key: it.clone() for key, it in tensors.items()}, path / "new", {"format": "pt"})
    (path / "new").replace(path / "model.safetensors")
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))


FP8_MODELS = {"llama": lambda: llama(torch.bfloat16, num_hidden_layers=3), "mixture": mixture}


@pytest.mark.parametrize("name", some(FP8_MODELS, "mixture"))
def test_an_fp8_checkpoint_is_dequantized_where_its_library_does_that(name, device, tmp_path):
    save_as_fp8(FP8_MODELS[name](), tmp_path)

    def options():
        return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}

    resident = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device}, **options())
    model = from_pretrained(
        AutoModelForCausalLM, tmp_path, device=device, device_budget=400 << 10, **options()
    )
    assert_streams(model, resident, logits, device, 400 << 10)


def by_address(x, weight, scales, block_size=None, bias=None, *_, **__):
    """In place of the hub's kernel. Like that, it needs its tensors' addresses."""
    assert weight.data_ptr() and scales.data_ptr() and weight.dtype == torch.float8_e4m3fn
    scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return torch.nn.functional.linear(x, (weight.float() * scales).to(x.dtype), bias)


@pytest.mark.parametrize("kernel", ["ours", "hub"])
@pytest.mark.parametrize("name", some(FP8_MODELS, "mixture"))
def test_fp8_weights_stream_as_they_are_stored(name, kernel, device, tmp_path, monkeypatch):
    save_as_fp8(FP8_MODELS[name](), tmp_path / "fp8")
    FP8_MODELS[name]().save_pretrained(tmp_path / "bf16")
    options = {"experts_implementation": "eager"} if kernel == "ours" else {}
    if kernel == "ours":
        fp8 = need("transformers.integrations.finegrained_fp8")
        quantizer = need("transformers.quantizers.quantizer_finegrained_fp8")
        monkeypatch.setattr(fp8, "fp8_linear", by_address)
        monkeypatch.setattr(
            quantizer.FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None
        )
    elif device.type == "cpu":
        pytest.skip("the hub's FP8 kernels need a GPU")

    for folder in (tmp_path / "fp8", tmp_path / "bf16"):
        if folder.name == "bf16":
            options["quantization_config"] = transformers.FineGrainedFP8Config()
        try:
            resident = AutoModelForCausalLM.from_pretrained(
                folder, device_map={"": device}, **options
            )
            expected = logits(resident, device)
        except Exception as error:
            if kernel == "ours":
                raise
            pytest.skip(f"the hub's FP8 kernel isn't to be had: {error}")
        assert any(it.dtype == torch.float8_e4m3fn for it in resident.parameters())
        room = {"device_budget": 224 << 10, "host_budget": "64MiB"}
        model = from_pretrained(AutoModelForCausalLM, folder, device=device, **room, **options)
        # Only an expert's scales are too short to be joined where they lie.
        assert (written(model) < 4096) == (folder.name == "fp8")
        assert_streams(model, resident, logits, device, 224 << 10)
        with offload(resident, 224 << 10, device=device):
            assert same_bits(logits(resident, device), expected)


def test_a_load_that_fails_leaves_pytorch_as_it_was(tmp_path):
    with pytest.raises((OSError, ValueError, memlane.Error)):
        from_pretrained(AutoModelForCausalLM, tmp_path / "none.gguf")
    assert "_make_subclass" not in vars(torch.Tensor)
