"""A region loses no write, and a model in one gives its old answers or an error."""

import copy
import ctypes
import gc
import weakref

import pytest
import torch
from torch import nn

import memlane
from memlane.torch import Region
from memlane.torch._region import seal as sealing

MIB = 1 << 20


class Rotary(nn.Module):
    """It has one of each kind of tensor that a `state_dict` lacks."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)
        self.register_buffer("frequencies", torch.rand(16)[::2], persistent=False)
        self.register_buffer("cache", torch.rand(8))
        self.scale, self.tables = torch.rand(8), {"shift": [torch.rand(8)]}

    def forward(self, x):
        x = self.norm(self.first(x)) * self.frequencies * self.scale
        return self.last(x + self.tables["shift"][0] + self.cache)


def adopted(region):
    model = Rotary()
    region.adopt(model, model.scale, model.tables["shift"][0])
    return model, torch.rand(2, 8, device=region.device)


def cycle(region, *ways):
    for to in ways:
        region.sleep(to)
    region.wake()


def write_raw(tensor):
    if tensor.is_cuda:
        torch.from_dlpack(tensor.detach()).fill_(0)
    else:
        ctypes.memset(tensor.data_ptr(), 0, 4)


WRITES = {
    "load": lambda it: it.load_state_dict({k: v + 1 for k, v in it.state_dict().items()}),
    "data": lambda it: it.weight.data[3, 3].neg_(),
    "rows": lambda it: it.weight.data.copy_(it.weight.flip(0)),
    "raw": lambda it: write_raw(it.bias),
}


@pytest.mark.parametrize("to", ["host", "disk"])
def test_every_write_to_a_frozen_region_lasts_and_only_its_slab_is_saved(device, tmp_path, to):
    region, model = Region(device, spill_dir=tmp_path, frozen=True), nn.Linear(8, 8)
    large = torch.ones(32 * MIB, dtype=torch.uint8)
    region.adopt(model, large)
    cycle(region, to)
    for name, write in WRITES.items():
        write(model)
        expected, before = copy.deepcopy(model.state_dict()), region.stats()
        cycle(region, to)
        assert all(torch.equal(it, expected[key]) for key, it in model.state_dict().items()), name
        assert 0 < region.stats().saved - before.saved <= before.size - 32 * MIB
    assert large.all()


def test_a_write_outdates_the_copy_in_the_other_tier_too(device, tmp_path):
    region, tensor = Region(device, spill_dir=tmp_path, frozen=True), torch.zeros(4)
    region.adopt(tensor)
    for count, ways in enumerate([["disk"], ["host"], ["host", "disk"], ["disk"], ["host"]], 1):
        tensor += 1
        cycle(region, *ways)
        assert tensor.eq(count).all()


def test_a_graphs_writes_to_a_frozen_region_last(gpu):
    region, count = Region(gpu, frozen=True), torch.zeros(4)
    region.adopt(count)
    count += 1
    with region.capture() as graph:
        count += 1
    for expected in (2, 3, 4):
        graph.replay()
        cycle(region, "host")
        assert count.eq(expected).all()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "before", [[], ["host"], ["disk"], ["discard"], ["disk", "discard", "disk"]]
)
def test_a_reload_after_a_discard_gives_the_old_outputs(device, tmp_path, before, frozen):
    region = Region(device, spill_dir=tmp_path, frozen=frozen)
    model, batch = adopted(region)
    model.row = model.first.weight.detach()[1]
    expected, state = model(batch), copy.deepcopy(model.state_dict())
    for _ in range(2):
        cycle(region, *before, "discard")
        assert not any(it.any() for it in model.state_dict().values())
        assert (region.stats().host, region.stats().disk) == (0, 0)
        model.load_state_dict(state)
        assert torch.equal(model(batch), expected)
        cycle(region, "host")
        assert torch.equal(model(batch), expected)


def test_a_llama_keeps_its_rotary_frequencies_through_a_discard(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model, region = transformers.LlamaForCausalLM(config).eval().to(device), Region(device)
    tokens = torch.arange(16, device=device)[None]
    expected, state = model(tokens).logits, copy.deepcopy(model.state_dict())
    region.adopt(model)
    cycle(region, "discard")
    model.load_state_dict(state)
    assert torch.equal(model(tokens).logits, expected)


@pytest.mark.parametrize("adopts", [False, True])
def test_a_model_that_was_built_in_the_region_is_cared_for(device, adopts):
    region = Region(device)
    if device.type == "cuda":
        with region, device:
            model = Rotary()
    else:
        # What `with region:` leaves behind: tensors in the region, of which it was told nothing.
        model = Rotary()
        for it in (*model.parameters(), *model.buffers(), model.scale, model.tables["shift"][0]):
            it.data = region._allocate(it.nbytes).view(it.dtype).view(it.shape).copy_(it.data)
        region._tracker.contents.may_have_grown = True
    if adopts:
        region.adopt(model)
    batch = torch.rand(2, 8, device=device)
    expected, state = model(batch), copy.deepcopy(model.state_dict())
    region.sleep("discard")
    with pytest.raises(memlane.InvalidError, match="asleep"):
        model(batch)
    region.wake()
    with pytest.raises(memlane.InvalidError, match="discarded"):
        model(batch)
    model.load_state_dict(state)
    assert torch.equal(model(batch), expected)


@pytest.mark.parametrize("before", [[], ["host"]])
def test_a_model_refuses_to_run_until_its_weights_are_back(device, before):
    region = Region(device)
    model, batch = adopted(region)
    expected, state = model(batch), copy.deepcopy(model.state_dict())
    cycle(region, *before, "discard")
    for ways in (["host"], ["discard"], []):
        with pytest.raises(memlane.InvalidError, match=r"zeros for first\.weight"):
            model(batch)
        cycle(region, *ways)
    model.load_state_dict({k: v for k, v in state.items() if "last" not in k}, strict=False)
    with pytest.raises(memlane.InvalidError, match=r"zeros for (last\.)?weight, (last\.)?bias;"):
        model(batch)
    model.load_state_dict(state)
    assert torch.equal(model(batch), expected)


@pytest.mark.parametrize("before", [[], ["host"]])
def test_weights_may_come_back_unseen_by_autograd_with_their_zeros(device, before):
    region = Region(device)
    model, batch = adopted(region)
    expected, state = model(batch), copy.deepcopy(model.state_dict())
    assert not model.norm.bias.any()
    cycle(region, *before, "discard")
    for name, tensor in model.state_dict().items():
        tensor.data.copy_(state[name])
    assert torch.equal(model(batch), expected)


@torch.no_grad()
def test_an_encoder_keeps_its_fast_path_and_so_its_bits(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, region = nn.TransformerEncoder(layer, 2).eval().to(device), Region(device)
    batch = torch.randn(2, 5, 16, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)

    def outputs():
        return torch.cat(
            [it(batch, src_key_padding_mask=padding) for it in (model, model.layers[0])]
        )

    expected, state = outputs(), copy.deepcopy(model.state_dict())
    region.adopt(model)
    for ways in ([], ["host"], ["discard"]):
        cycle(region, *ways)
        model.load_state_dict(state)
        assert torch.equal(outputs(), expected)
        assert not any(it._forward_pre_hooks for it in model.modules())


@pytest.fixture(params=["storages", "stand-ins"])
def seal(request, monkeypatch):
    if sealing._forbid is None:
        pytest.skip("this PyTorch can't make a storage raise")
    if request.param == "stand-ins":
        monkeypatch.setattr(sealing, "_allow", None)
    elif sealing._allow is None:
        pytest.skip("this PyTorch can't lift a storage's error")


def test_touching_a_sleeping_tensor_is_an_error(device, seal):
    region, other = Region(device), Region(device)
    model, batch = adopted(region)
    optimizer = torch.optim.Adam(model.parameters())
    model(batch).sum().backward()
    optimizer.step()
    with torch.inference_mode():
        inferred = torch.ones(3)
    conjugate = torch.tensor([1 + 2j]).conj()
    region.adopt(model, optimizer, inferred, conjugate)
    weight = model.first.weight
    tensors = [weight, weight.grad, optimizer.state[weight]["exp_avg"], model.frequencies]
    tensors += [model.scale, inferred, conjugate]
    expected, loss = [(it.clone(), it.data_ptr()) for it in tensors], model(batch).sum()
    region.sleep()
    for tensor in tensors:
        assert tensor in region and tensor not in other
        for touch in (torch.sum, torch.clone, repr, lambda it: it[:1].tolist()):
            with pytest.raises(RuntimeError, match="asleep"):
                touch(tensor)
    with pytest.raises(RuntimeError, match="asleep"):
        optimizer.step()
    region.wake()
    for tensor, (values, address) in zip(tensors, expected, strict=True):
        assert torch.equal(tensor, values) and tensor.data_ptr() == address
    loss.backward()


def test_a_tensor_that_was_given_other_data_keeps_it(device, seal):
    region, early, late = Region(device), torch.zeros(4), torch.zeros(4)
    region.adopt(early, late)
    early.data = torch.ones(4, device=device)
    region.sleep()
    late.data = early + 1
    region.wake()
    assert early.eq(1).all() and late.eq(2).all()


def test_a_sleeping_region_keeps_no_model_alive(seal):
    region = Region("cpu")
    model, _ = adopted(region)
    region.sleep()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None and region.stats().size == 0


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    region, tensor = Region("cpu", spill_dir="~/spill"), torch.ones(4)
    region.adopt(tensor)
    cycle(region, "disk")
    assert [it.name for it in tmp_path.iterdir()] == ["spill"] and tensor.eq(1).all()


def test_a_region_works_on_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    region = Region("cuda:1", frozen=True)
    model, batch = adopted(region)
    expected = model(batch)
    with torch.no_grad(), region.capture() as graph:
        output = model(batch)
    cycle(region, "host")
    graph.replay()
    assert torch.cuda.current_device() == 0 and output in region
    torch.testing.assert_close(output, expected)
