"""Each kind of quantization, and what the tests ask of a quantized model."""

import importlib

import pytest
import torch
import transformers

BITSANDBYTES = {
    "int8": {"load_in_8bit": True},
    "fp4": {"load_in_4bit": True},
    "nf4-nested": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": torch.bfloat16,
    },
}
TORCHAO = {
    "ao-int8": "Int8WeightOnlyConfig",
    "ao-int8-dynamic": "Int8DynamicActivationInt8WeightConfig",
    "ao-fp8": "Float8WeightOnlyConfig",
    "ao-intx": "IntxWeightOnlyConfig",
}
KINDS = [*BITSANDBYTES, *TORCHAO]
QUICK = ["int8", "nf4-nested", "ao-int8"]


def some(cases, *always):
    """The others are slow."""
    return [pytest.param(it, marks=() if it in always else pytest.mark.slow) for it in cases]


def need(name):
    return pytest.importorskip(name, reason=f"needs {name}", exc_type=ImportError)


def settings(kind, library="transformers"):
    """The `quantization_config` of that kind."""
    library = need(library)
    if kind in BITSANDBYTES:
        need("bitsandbytes")
        return library.BitsAndBytesConfig(**BITSANDBYTES[kind])
    need("torchao")
    config = getattr(importlib.import_module("torchao.quantization"), TORCHAO[kind])
    return library.TorchAoConfig(config(version=2))


def stored_sizes(model):
    """The bytes of each tensor that the model would save, with wrappers taken apart."""

    def sizes(tensor):
        if not hasattr(tensor, "__tensor_flatten__"):
            return [tensor.nbytes]
        return [n for it in tensor.__tensor_flatten__()[0] for n in sizes(getattr(tensor, it))]

    return [size for tensor in model.state_dict().values() for size in sizes(tensor)]


def same_bits(ours, theirs):
    assert theirs.isfinite().all()
    assert theirs.std() > 0
    return ours.dtype == theirs.dtype and torch.equal(ours, theirs)


def moved_in(handle):
    return sum(size for (_, to), size in handle.stats().moved.items() if to == "device")


def scramble(model):
    """Gives every parameter values of its own, so that none can pass for another."""
    torch.manual_seed(4)
    for parameter in model.parameters():
        parameter.data.normal_(1 if parameter.dim() == 1 else 0, 0.05)
    return model


def mixture(dtype=torch.bfloat16):
    config = transformers.Qwen3MoeConfig(
        vocab_size=500,
        hidden_size=128,
        intermediate_size=128,
        moe_intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
    )
    return scramble(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval())


def flux():
    kind = need("diffusers").FluxTransformer2DModel
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
    inputs = {"in_channels": 64, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    return scramble(kind(num_layers=2, num_single_layers=2, **sizes, **inputs).eval())


@torch.no_grad()
def denoised(model, device):
    random = torch.Generator().manual_seed(5)
    shapes = {
        "hidden_states": (1, 32, 64),
        "encoder_hidden_states": (1, 32, 64),
        "pooled_projections": (1, 64),
        "timestep": (1,),
        "img_ids": (32, 3),
        "txt_ids": (32, 3),
    }
    inputs = {name: torch.rand(shape, generator=random) for name, shape in shapes.items()}
    return model(**{name: it.to(device, torch.bfloat16) for name, it in inputs.items()}).sample
