"""Every family of mixture, and quantized mixtures, give their resident bits when paged."""

import contextlib
import copy
import gc

import pytest
import torch
import transformers
from architectures import NAMES, build, is_mixture, outputs_of
from models import mixture, size_of
from quantizers import need, same_bits, settings, some, stored_sizes
from test_architectures import budget_for, differences
from test_pretrained_quantized import by_address, save_as_fp8
from transformers import AutoModelForCausalLM

from memlane.torch import from_pretrained, handle, offload

pytestmark = [
    pytest.mark.usefixtures("no_grad", "deterministic"),
    pytest.mark.filterwarnings("ignore"),
]
# These have the library's common layer of experts, one with biases, and one of their own.
SAMPLE = ["mixtral", "gpt_oss", "llama4_text"]


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def pytest_generate_tests(metafunc):
    """Finding all of the mixtures takes seconds, which only a slow run spends."""
    if "name" in metafunc.fixturenames:
        names = filter(is_mixture, NAMES) if metafunc.config.getoption("--slow") else SAMPLE
        metafunc.parametrize("name", list(names))


def implementations_of(model):
    """Gives the model each one that it supports in turn, from its default on."""
    default = model.config._experts_implementation
    yield default
    for name in sorted({"eager", "batched_mm", "grouped_mm"} - {default}):
        with contextlib.suppress(ValueError):
            model.get_correct_experts_implementation("grouped_mm")
            model.set_experts_implementation(name)
            yield name


def test_a_mixture_gives_its_resident_bits_under_half_its_size(name, device, tmp_path):
    resident, inputs = build(name, tmp_path)
    if inputs.keys() <= {"input_ids", "decoder_input_ids", "attention_mask"}:
        inputs = {key: it[:, :3] for key, it in inputs.items()}
    compared = 0
    for implementation in implementations_of(resident.to(device)):
        try:
            expected = outputs_of(resident, inputs, device, torch.float32)
        except (RuntimeError, ValueError):
            # The library lacks a kernel for its own resident model.
            continue
        model = copy.deepcopy(resident)
        budget = max(size_of(model) // 2, budget_for(model))
        with offload(model, budget, device=device, coding="never") as offloaded:
            for _ in range(4):
                found = differences(outputs_of(model, inputs, device, torch.float32), expected)
                assert not found, f"{implementation}: {found}"
        stats, compared = offloaded.stats(), compared + 1
        assert stats.peak["device"] <= budget
        assert stats.rows.misses or name not in SAMPLE, f"{implementation}: nothing is paged"
    assert compared


@pytest.mark.parametrize("kind", some(["fp8", "ao-int8", "ao-fp8"], "fp8", "ao-int8"))
def test_quantized_experts_are_paged(kind, device, tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
    plain = mixture(torch.bfloat16, num_hidden_layers=2, num_experts=16, **sizes)
    options = {"experts_implementation": "eager", "dtype": torch.bfloat16}
    if kind == "fp8":
        save_as_fp8(plain, tmp_path)
        quantizer = need("transformers.quantizers.quantizer_finegrained_fp8")
        monkeypatch.setattr(
            quantizer.FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None
        )
        fp8 = need("transformers.integrations.finegrained_fp8")
        monkeypatch.setattr(fp8, "fp8_linear", by_address)
    else:
        plain.save_pretrained(tmp_path)
        names = dict.fromkeys([r"re:.*experts\.(gate_up|down)_proj"], settings(kind).quant_type)
        by_name = need("torchao.quantization").FqnToConfig(names)
        options["quantization_config"] = transformers.TorchAoConfig(by_name)
    resident = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device}, **options)
    stored = sum(stored_sizes(resident.model.layers[0].mlp.experts))
    assert stored < 0.6 * size_of(plain.model.layers[0].mlp.experts)
    budget = int(sum(stored_sizes(resident)) * 0.7)
    model = from_pretrained(
        AutoModelForCausalLM,
        tmp_path,
        device=device,
        device_budget=budget,
        coding="never",
        **options,
    )
    for tokens in ([1, 2, 3], [4], [5], range(1, 60), [6, 7], [8], [8]):
        before, ids = handle(model).stats().rows, torch.tensor([list(tokens)], device=device)
        assert same_bits(model(ids).logits, resident(ids).logits), tokens
    stats = handle(model).stats()
    # Two layers have two tables or more each, and the token takes two experts.
    assert (stats.rows - before).hits >= 8 and stats.rows.misses > 0
    assert stats.peak["device"] <= budget
