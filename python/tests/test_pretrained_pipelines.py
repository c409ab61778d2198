"""Whole pipelines with a LoRA, held against the resident ones."""

import pytest
import torch

import memlane.torch
from memlane.torch import from_pretrained, handle

diffusers = pytest.importorskip("diffusers")
import pipelines  # noqa: E402

BUDGET = "128KiB"
SLOW = pytest.mark.slow


@pytest.fixture(scope="module", params=pipelines.BUILDERS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    pipelines.save(request.param, folder)
    return folder


def load(way, folder, dtype, device):
    kind, options = diffusers.DiffusionPipeline, {"torch_dtype": dtype}
    if way == "files":
        return from_pretrained(kind, folder, device_budget=BUDGET, device=device, **options)
    pipe = kind.from_pretrained(folder, **options)
    if way == "resident":
        return pipe.to(device)
    memlane.torch.offload(pipe, BUDGET, device=device)
    return pipe


@pytest.mark.parametrize(
    ("way", "dtype"),
    [
        ("files", torch.bfloat16),
        pytest.param("files", torch.float32, marks=SLOW),
        pytest.param("files", torch.float16, marks=SLOW),
        pytest.param("memory", torch.float32, marks=SLOW),
        pytest.param("memory", torch.bfloat16, marks=SLOW),
        pytest.param("memory", torch.float16, marks=SLOW),
    ],
)
def test_a_pipeline_draws_the_resident_bits_plain_and_with_a_lora(folder, way, dtype, device):
    both = [load(it, folder / "pipe", dtype, device) for it in (way, "resident")]

    def after(step):
        ours, theirs = ((step(pipe), pipelines.draw(pipe))[1] for pipe in both)
        assert torch.equal(ours, theirs)
        return ours

    plain = after(lambda _: None)
    stats = handle(both[0]).stats()
    assert stats.evictions > 0 and stats.peak["device"] <= 128 << 10
    assert {handle(it) for it in pipelines.models_of(both[0]).values()} == {handle(both[0])}
    if (way, dtype) == ("files", torch.float32):
        assert stats.moved["file", "device"] > 0 == stats.moved["device", "host"]

    lora = {"weight_name": "pytorch_lora_weights.safetensors"}
    assert not torch.equal(plain, after(lambda it: it.load_lora_weights(folder / "lora", **lora)))
    fused = after(lambda it: (it.fuse_lora(lora_scale=0.7), it.unload_lora_weights()))
    assert not torch.equal(plain, fused)


def test_a_part_that_was_loaded_on_its_own_joins_a_pipeline(folder, device):
    resident = load("resident", folder / "pipe", torch.float32, device)
    name = "unet" if hasattr(resident, "unet") else "transformer"
    settings = {"device_budget": BUDGET, "device": device}
    part = from_pretrained(
        type(getattr(resident, name)), folder / "pipe", subfolder=name, **settings
    )
    pipe = from_pretrained(diffusers.DiffusionPipeline, folder / "pipe", **{name: part}, **settings)
    assert torch.equal(pipelines.draw(pipe), pipelines.draw(resident))
