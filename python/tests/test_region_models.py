"""Adopting modules and optimizers, and running them between sleeps."""

import copy
import io
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch
from regions import same

import memlane
from memlane.torch import Region


def mlp():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


def test_adoption_keeps_identities_ties_views_and_gradients(device):
    model = mlp()
    flat = torch.arange(24.0)
    model.register_buffer("left", flat[2:14].view(3, 4).t())
    model.register_buffer("right", flat[10:])
    model.register_buffer("empty", torch.empty(0, 3))
    model.register_buffer("conjugate", torch.tensor([1 + 2j]).conj())
    with torch.inference_mode():
        model.register_buffer("inferred", torch.ones(2))
    model.view = flat[10:12]
    model(torch.randn(4, 8)).square().sum().backward()
    parameters = list(model.parameters())
    values = [it.clone() for it in (*parameters, *model.buffers(), *(p.grad for p in parameters))]

    region = Region(device)
    region.adopt(model)
    size = region.stats().size
    region.adopt(model)
    assert region.stats().size == size
    region.sleep()
    region.wake()

    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    tensors = [*parameters, *model.buffers(), *(it.grad for it in parameters)]
    assert same(tensors, values) and model[0].weight is model[2].weight
    assert all(it.device == device and (it in region or not it.numel()) for it in tensors)
    model.right[0] = -1
    assert model.left[0, 2] == model.view[0] == -1


def test_training_goes_on_through_adoption_and_sleep(device):
    def train(region):
        model = mlp().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        batch = torch.randn(4, 8).to(device)
        for step in range(4):
            optimizer.zero_grad(set_to_none=False)
            model(batch).square().sum().backward()
            optimizer.step()
            if region is not None and step > 0:
                region.adopt(model, optimizer)
                assert all(state["exp_avg"] in region for state in optimizer.state.values())
                region.sleep()
                region.wake()
        return list(model.parameters())

    assert same(train(Region(device)), train(None))


def test_what_cannot_be_adopted_is_refused_before_anything_moves(device):
    region, model = Region(device), mlp()
    for thing in [
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
        torch.nn.LazyLinear(2),
        3,
    ]:
        with pytest.raises(memlane.InvalidError):
            region.adopt(model, thing)
    assert region.stats().size == 0


def test_a_model_that_was_pickled_with_the_first_releases_hook_loads_and_runs():
    model, batch = mlp(), torch.ones(2, 8)
    expected = model(batch)
    model.register_forward_pre_hook(pickle.loads(b"cmemlane.torch._region\n_Guard\n)R."))
    assert torch.equal(model(batch), expected)


def test_using_a_sleeping_model_is_an_error(device):
    region, model = Region(device), mlp()
    region.adopt(model)
    batch, state = torch.ones(2, 8, device=device), copy.deepcopy(model.state_dict())
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    copies = copy.deepcopy(model), torch.load(saved, weights_only=False)
    region.sleep()
    for use in [
        lambda: model(batch),
        lambda: model[2](batch),
        model.state_dict,
        lambda: model.load_state_dict(state),
        lambda: region.adopt(torch.ones(1)),
    ]:
        with pytest.raises(memlane.InvalidError, match="asleep"):
            use()
    outputs = [it(batch) for it in copies]
    region.wake()
    assert same(outputs, [model(batch)] * 2)


def test_an_adopted_model_compiles_whole():
    region, model, batch = Region("cpu"), mlp().eval(), torch.ones(2, 8)
    region.adopt(model)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(batch), model(batch))


def test_a_llama_generates_the_same_after_each_sleep(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    prompt = torch.tensor([[1, 5, 9]], device=device)

    @torch.no_grad()
    def outputs(model):
        return model(prompt).logits, model.generate(prompt, max_new_tokens=4, do_sample=False)

    expected = outputs(copy.deepcopy(model).to(device))
    region = Region(device, spill_dir=tmp_path)
    region.adopt(model)
    for to in ["host", "disk"]:
        region.sleep(to)
        with pytest.raises(memlane.InvalidError, match="asleep"):
            outputs(model)
        region.wake()
        assert same(outputs(model), expected)


def test_entering_a_region_on_the_cpu_says_what_to_do():
    region = Region("cpu")
    for context in [region, region.capture()]:
        with pytest.raises(memlane.UnsupportedError, match="adopt"), context:
            pass


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_example_answers_the_same_in_every_round(
    device, on_disk, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("transformers")
    example = str(Path(__file__).parents[1] / "examples" / "serve_in_turn.py")
    options = ["--device", str(device), *(["--spill-dir", str(tmp_path)] if on_disk else [])]
    monkeypatch.setattr(sys, "argv", [example, *options])
    runpy.run_path(example, run_name="__main__")
    answers = [line.split(";")[0] for line in capsys.readouterr().out.splitlines()]
    assert answers[:3] == answers[3:] and len({it.split(":")[1] for it in answers}) == 3
