"""The libraries change an offloaded model as they do a resident one, and it stays offloaded."""

import copy
import gc

import pytest
import torch
import transformers
from models import llama, logits, on_meta, size_of, tokens
from torch import nn

from memlane.torch import offload
from memlane.torch._offload.staying.exposure import source_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied)")


def resident_names(model):
    return [name for name, it in model.named_parameters() if source_of(it) is None]


def pair(device, folder, build=llama, **changes):
    """A model that is served from its files, its resident twin, and its handle."""
    resident = build(num_hidden_layers=2, **changes)
    resident.save_pretrained(folder)
    model = on_meta(folder)
    options = {"checkpoint": folder, "host_budget": "16MiB", "device": device}
    return model, resident.to(device), offload(model, "400KiB", **options)


def assert_same(model, resident, device):
    assert torch.equal(logits(model, device), logits(resident, device))
    found, expected = model.state_dict(), resident.state_dict()
    assert list(found) == list(expected)
    assert all(torch.equal(found[key], it) for key, it in expected.items())


def is_tied(model):
    return model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_state_dict_is_loaded(assign, tied, device, tmp_path):
    model, resident, handle = pair(device, tmp_path, tie_word_embeddings=tied)
    other = copy.deepcopy(resident).requires_grad_(False)
    torch._foreach_mul_(list(other.parameters()), 1.5)
    for subject in (model, resident):
        subject.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        # A tie sees it, also where `assign` has made two parameters of it.
        subject.lm_head.weight.data[:50].zero_()
    assert_same(model, resident, device)
    assert resident_names(model) == []
    handle.undo()
    assert_same(model.to(device), resident, device)
    assert is_tied(model) == is_tied(resident)


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_are_resized_and_tied(tied, device, tmp_path):
    model, resident, handle = pair(device, tmp_path, tie_word_embeddings=tied)
    for size in (520, 900, 510):
        for subject in (model, resident):
            torch.manual_seed(size)
            subject.resize_token_embeddings(size, mean_resizing=size == 520)
        assert_same(model, resident, device)
        assert resident_names(model) == [] and is_tied(model) == tied
    for subject in (model, resident):
        subject.config.tie_word_embeddings = True
        subject.tie_weights()
    gc.collect()
    assert_same(model, resident, device)
    assert is_tied(model) and handle.stats().plain["host"] <= size_of(model)
    handle.undo(device)
    assert_same(model, resident, device)
    assert is_tied(model)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_an_adapter_is_merged_and_unmerged(options, device, tmp_path):
    peft = pytest.importorskip("peft")
    *bases, handle = pair(device, tmp_path)
    targets = ["q_proj", "down_proj", "embed_tokens"]
    models = []
    for base in bases:
        torch.manual_seed(3)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
        models.append(peft.get_peft_model(base, config).eval())
    assert all("lora_" in it for it in resident_names(models[0]))
    for step in ("merge_adapter", "unmerge_adapter"):
        for model in models:
            getattr(model, step)()
        assert_same(*models, device)
    merged = [it.merge_and_unload(safe_merge=not options) for it in models]
    assert_same(*merged, device)
    assert resident_names(merged[0]) == []
    handle.undo(device)
    assert_same(*merged, device)


def test_undo_finds_what_was_added_replaced_and_removed(device):
    def change(model):
        torch.manual_seed(4)
        model[0] = nn.Sequential(model[0], nn.Linear(8, 8, device=device))
        model[1].weight = nn.Parameter(torch.randn(8, 8, device=device))
        model[1].bias = None
        del model[2].running_mean
        model[2].register_buffer("running_mean", torch.ones(8, device=device))
        model[3] = nn.Linear(8, 8, device=device)
        model[4].weight = model[3].weight
        model[4].bias.data = model[3].bias.data
        del model[5]

    kinds = [nn.Linear, nn.Linear, nn.BatchNorm1d, nn.Linear, nn.Linear, nn.Linear]
    model = nn.Sequential(*(it(8, 8) for it in kinds)).eval()
    resident, x = copy.deepcopy(model).to(device), torch.randn(3, 8, device=device)
    handle = offload(model, "1MiB", host_budget="1MiB", device=device)
    change(model), change(resident)
    assert resident_names(model) == ["0.1.weight", "0.1.bias"]
    assigned = model[1].weight
    with torch.no_grad():
        assigned.mul_(2), resident[1].weight.mul_(2)
        assert torch.equal(model(x), resident(x))
    handle.undo()
    assert all(type(it) is nn.Parameter and it.is_cpu for it in model.parameters())
    assert model[1].weight is assigned and model[4].weight is model[3].weight
    assert model[4].bias.data_ptr() == model[3].bias.data_ptr()
    assert torch.equal(model.to(device)(x), resident(x))


def test_a_module_that_is_removed_gives_its_room_back(device):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    handle = offload(model, "16KiB", host_budget="1MiB", device=device)
    del model[1:]
    gc.collect()
    assert handle.stats().used["host"] <= 16 << 10


def rwkv():
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "rescale_every": 1}
    return transformers.RwkvForCausalLM(transformers.RwkvConfig(vocab_size=500, **sizes))


def switch():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 2, "num_experts": 2}
    layers = {"num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    config = transformers.SwitchTransformersConfig(vocab_size=500, **sizes, **layers, **sparse)
    return transformers.SwitchTransformersForConditionalGeneration(config)


@pytest.mark.parametrize("build", [rwkv, switch])
@torch.no_grad()
def test_a_model_rescales_or_converts_its_own_weights(build, device):
    torch.manual_seed(5)
    model = build().bfloat16().eval()
    resident, ids = copy.deepcopy(model).to(device), tokens(device)
    offload(model, "40KiB", host_budget="1MiB", device=device)
    for _ in range(2):
        assert torch.equal(model(ids, labels=ids).logits, resident(ids, labels=ids).logits)
    assert all(map(torch.equal, model.parameters(), resident.parameters()))
    assert resident_names(model) == []


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_lora_is_fused_into_a_diffusion_model_and_taken_out_again(device):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    torch.manual_seed(6)
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "in_channels": 4}
    model = diffusers.FluxTransformer2DModel(
        num_attention_heads=2, joint_attention_dim=32, axes_dims_rope=(4, 4, 8), **sizes
    ).bfloat16()
    donor, resident = copy.deepcopy(model), copy.deepcopy(model).to(device)
    donor.add_adapter(peft.LoraConfig(target_modules=["to_q", "proj_out"], init_lora_weights=False))
    lora = {f"transformer.{key}": it for key, it in peft.get_peft_model_state_dict(donor).items()}
    offload(model, "64KiB", device=device)
    before = model.proj_out.weight.clone()
    pipes = [diffusers.FluxPipeline(*[None] * 6, transformer=it) for it in (model, resident)]
    for step in (
        lambda pipe: pipe.load_lora_weights(dict(lora)),
        lambda pipe: pipe.fuse_lora(lora_scale=0.7),
        lambda pipe: pipe.unfuse_lora(),
        lambda pipe: (pipe.fuse_lora(safe_fusing=True), pipe.unload_lora_weights()),
    ):
        step(pipes[0]), step(pipes[1])
        assert all(map(torch.equal, model.parameters(), resident.parameters()))
    assert resident_names(model) == [] and not torch.equal(model.proj_out.weight, before)
