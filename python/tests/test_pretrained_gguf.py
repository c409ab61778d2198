"""GGUF models, against their libraries' own loaders."""

import pytest
import torch
from models import logits
from quantizers import denoised, flux, moved_in, need, same_bits, some
from transformers import AutoModelForCausalLM

from memlane.torch import from_pretrained, handle, offload

WIDTH, LAYERS = 128, 3


def write(path, architecture, tensors, block_type, describe=lambda _: None):
    gguf = need("gguf")
    writer = gguf.GGUFWriter(path, architecture)
    describe(writer)
    for name, tensor in tensors.items():
        is_matrix = tensor.dim() > 1 and tensor.shape[-1] % 32 == 0 and "gate_inp" not in name
        kind = gguf.GGMLQuantizationType[block_type if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def language_model(path, architecture, block_type):
    square, row, wide = (WIDTH, WIDTH), (WIDTH,), (4, WIDTH, WIDTH)
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), square)
    layer["attn_norm"] = layer["post_attention_norm" if "35" in architecture else "ffn_norm"] = row
    if architecture != "llama":
        layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (32,))
    if architecture == "qwen35":
        layer["attn_q"] = (2 * WIDTH, WIDTH)
    for name in ("gate", "up", "down"):
        layer |= {f"ffn_{name}_exps": wide} if "moe" in architecture else {f"ffn_{name}": square}
    if "moe" in architecture:
        layer["ffn_gate_inp"] = (4, WIDTH)
    shapes = {"token_embd": (500, WIDTH), "output": (500, WIDTH), "output_norm": row}
    shapes |= {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    torch.manual_seed(6)
    tensors = {
        f"{name}.weight": torch.randn(it) / 20 + (len(it) == 1) for name, it in shapes.items()
    }

    def describe(writer):
        numbers = {
            "block_count": LAYERS,
            "context_length": 64,
            "embedding_length": WIDTH,
            "feed_forward_length": WIDTH,
            "attention.head_count": 4,
            "attention.head_count_kv": 4,
            "attention.key_length": 32,
            "rope.dimension_count": 32,
            "vocab_size": 500,
        }
        if "moe" in architecture:
            numbers |= {
                "expert_count": 4,
                "expert_used_count": 2,
                "expert_feed_forward_length": WIDTH,
            }
        if architecture == "qwen35":
            state = {"conv_kernel": 4, "state_size": 32, "group_count": 2, "time_step_rank": 2}
            numbers |= {f"ssm.{name}": it for name, it in (state | {"inner_size": 64}).items()}
            numbers["full_attention_interval"] = 1
            writer.add_array("qwen35.rope.dimension_sections", [6, 5, 5, 0])
        for name, number in numbers.items():
            writer.add_uint32(f"{architecture}.{name}", number)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(1e4)
        writer.add_token_list([f"t{it}" for it in range(500)])

    return write(path, architecture, tensors, block_type, describe)


@pytest.mark.parametrize(
    "architecture", some(["llama", "qwen3moe", "qwen35"], "qwen3moe", "qwen35")
)
@pytest.mark.parametrize(
    ("block_type", "dtype"), [("Q8_0", torch.bfloat16), ("F16", torch.float16)]
)
def test_a_language_model_runs_as_in_transformers(
    architecture, block_type, dtype, device, tmp_path
):
    path = language_model(tmp_path / "model.gguf", architecture, block_type)
    # The library doesn't read the experts' size from the file.
    sizes = {"moe_intermediate_size": WIDTH} if "moe" in architecture else {}
    options = {"gguf_file": path.name, "dtype": dtype, **sizes}
    resident, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    size, budget = sum(it.nbytes for it in resident.parameters()), 300 << 10
    ours = {"device": device, "device_budget": budget, "host_budget": "64MiB", "coding": "never"}
    if block_type == "F16":
        model = from_pretrained(AutoModelForCausalLM, path, dtype=dtype, **sizes, **ours)
    else:
        model = from_pretrained(AutoModelForCausalLM, tmp_path, **options, **ours)
    stats = handle(model).stats()
    if block_type == "Q8_0":
        assert size - budget <= stats.plain["host"] <= size * 1.1
    elif architecture != "qwen3moe":
        # Only what the library reorders or converts has left the file.
        assert stats.plain["host"] < size / 4
    assert same_bits(logits(model, device), logits(resident.to(device), device))
    assert handle(model).stats().peak["device"] <= budget


def in_its_makers_layout(tensors):
    """Some of Flux's names before `diffusers`, whose conversion splits and swaps the blocks."""
    tensors = dict(tensors)
    for kind in ("weight", "bias"):
        for i in range(2):
            parts = [f"single_transformer_blocks.{i}.attn.to_{it}.{kind}" for it in "qkv"]
            tensors[f"single_blocks.{i}.qkv.{kind}"] = torch.cat([tensors.pop(it) for it in parts])
    return tensors


def to_diffusers(checkpoint, **_):
    tensors = dict(checkpoint)
    for name in [it for it in tensors if it.startswith("single_blocks")]:
        _, i, _, kind = name.split(".")
        first, second, third = torch.chunk(tensors.pop(name), 3)
        halves = second.chunk(2)
        for letter, part in zip(
            "qkv", (first, torch.cat([halves[1], halves[0]]), third), strict=True
        ):
            tensors[f"single_transformer_blocks.{i}.attn.to_{letter}.{kind}"] = torch.cat([part])
    return tensors


@pytest.mark.parametrize("block_type", some(["Q4_0", "Q8_0", "BF16"], "Q4_0"))
def test_a_diffusion_model_stays_packed_in_its_file(block_type, device, tmp_path, monkeypatch):
    diffusers, source, budget = need("diffusers"), flux(), 100 << 10
    loaders = need("diffusers.loaders.single_file_model").SINGLE_FILE_LOADABLE_CLASSES
    # Its own conversion knows only the sizes of the real model.
    monkeypatch.setitem(loaders["FluxTransformer2DModel"], "checkpoint_mapping_fn", to_diffusers)
    source.save_config(tmp_path)
    tensors = in_its_makers_layout(source.state_dict())
    path, kind = write(tmp_path / "flux.gguf", "flux", tensors, block_type), type(source)
    options = {"config": str(tmp_path), "torch_dtype": torch.bfloat16}
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
    resident = kind.from_single_file(str(path), quantization_config=settings, **options).to(device)
    expected, size = denoised(resident, device), sum(it.nbytes for it in resident.parameters())

    model = from_pretrained(
        kind, path, device=device, device_budget=budget, host_budget="64MiB", **options
    )
    # That is its biases and norms, which are cast, and take at least 512 bytes each.
    small = sum(-(-it.nbytes // 512) * 512 for it in resident.parameters() if it.dim() == 1)
    assert handle(model).stats().plain["host"] <= small
    offload(resident, budget, device=device)
    for subject in (model, resident):
        assert type(subject.x_embedder.weight).__name__ == "GGUFParameter"
        for _ in range(2):
            before = moved_in(handle(subject))
            assert same_bits(denoised(subject, device), expected)
        assert size - 2 * budget <= moved_in(handle(subject)) - before <= size + budget
        assert handle(subject).stats().peak["device"] <= budget
        handle(subject).undo(device)
        assert same_bits(denoised(subject, device), expected)
