"""Models that were quantized in memory, and then offloaded."""

import copy
import ctypes
import mmap
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import llama, logits, tokens
from quantizers import KINDS, QUICK, moved_in, need, same_bits, settings, some, stored_sizes
from torch import nn
from transformers import AutoModelForCausalLM

import memlane
from memlane.torch import offload


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    llama(torch.bfloat16, num_hidden_layers=3).save_pretrained(path)
    return path


def quantized(folder, kind, device):
    options = {"quantization_config": settings(kind), "device_map": {"": device}}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("kind", some(KINDS, *QUICK))
def test_a_quantized_model_streams_at_its_stored_size(kind, folder, device, tmp_path):
    resident, model = quantized(folder, kind, device), quantized(folder, kind, device)
    classes = [type(it) for it in model.parameters()]
    sizes, budget = stored_sizes(model), 200_000
    # Tables of up to 1 KiB stay on the device.
    least, most = sum(it for it in sizes if it > 1024), sum(sizes)
    assert budget < least / 2

    handle = offload(
        model, budget, host_budget=0, spill_dir=tmp_path, coding="never", device=device
    )
    for kind_before, parameter in zip(classes, model.parameters(), strict=True):
        assert isinstance(parameter, kind_before)
    for _ in range(2):
        before = moved_in(handle)
        assert same_bits(logits(model, device), logits(resident, device))
    assert least - 2 * budget <= moved_in(handle) - before <= most + budget
    assert handle.stats().peak["device"] <= budget
    with torch.inference_mode():
        one = tokens(device)[:1, :1]
        assert same_bits(model(one).logits, resident(one).logits)

    handle.undo()
    assert [type(it) for it in model.parameters()] == classes
    assert stored_sizes(model) == stored_sizes(resident)
    assert not any("forward" in vars(it) for it in model.modules())
    assert same_bits(logits(model, device), logits(resident, device))


@pytest.mark.parametrize("kind", some(QUICK, "ao-int8"))
def test_a_quantized_model_counts_in_full_and_goes_to_another_device(
    kind, folder, device, tmp_path
):
    model = quantized(folder, kind, "cpu")
    model.save_pretrained(tmp_path)
    resident = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device})
    sizes = stored_sizes(model)
    handle = offload(model, "1GiB", device=device)
    used = handle.stats().used["device"]
    assert sum(it for it in sizes if it > 1024) <= used <= sum(-(-it // 512) * 512 for it in sizes)
    assert {it.device for it in model.parameters()} == {device}
    assert same_bits(logits(model, device), logits(resident, device))
    with pytest.raises(memlane.InvalidError, match="offloaded already"):
        offload(model.model.layers[0].mlp, "1GiB")
    handle.undo("meta" if device.type == "cpu" else None)
    assert {it.device.type for it in model.parameters()} == {
        "meta" if device.type == "cpu" else "cpu"
    }


@pytest.mark.parametrize("kind", some(QUICK, "nf4-nested"))
def test_graphs_threads_and_copies_hold_no_lease(kind, folder, device):
    resident, model = quantized(folder, kind, device), quantized(folder, kind, device)
    handle = offload(model, 200_000, device=device)
    output = model(tokens(device)).logits
    theirs = resident(tokens(device)).logits
    assert same_bits(output, theirs)
    tables = (it.get_input_embeddings().weight for it in (model, resident))
    losses = (it.float().square().sum() for it in (output, theirs))
    assert same_bits(*(torch.autograd.grad(*it)[0] for it in zip(losses, tables, strict=True)))

    expected = logits(resident, device)
    with ThreadPoolExecutor(3) as pool:
        assert all(same_bits(it, expected) for it in pool.map(logits, [model] * 3, [device] * 3))

    x = torch.randn(3, 128, dtype=torch.bfloat16, device=device)
    twin = copy.deepcopy(model.model.layers[0].mlp)
    handle.undo("meta")
    with torch.no_grad():
        assert same_bits(twin(x), resident.model.layers[0].mlp(x))


def test_a_quantized_weight_can_be_read_outside_its_module(folder, device):
    bnb = need("bitsandbytes")
    for kind, read in [
        ("nf4-nested", lambda it: bnb.functional.dequantize_4bit(it.data, it.quant_state)),
        ("ao-int8", lambda it: it.dequantize()),
    ]:
        model = quantized(folder, kind, device)
        layer = model.model.layers[1].mlp.up_proj
        expected = read(layer.weight)
        offload(model, 200_000, device=device)
        assert same_bits(read(layer.weight), expected)


def test_the_budget_must_hold_a_weight_with_its_scales(folder, device):
    model = quantized(folder, "fp4", device)
    mlp, expected = model.model.layers[0].mlp, logits(quantized(folder, "fp4", device), device)
    with pytest.raises(memlane.NoRoomError, match=r"gate_proj.weight.quant_state.absmax"):
        offload(mlp, 128 * 256 // 2 + 2048)
    with pytest.raises(memlane.NoRoomError, match="host"):
        offload(model, 200_000, host_budget=300_000)
    assert same_bits(logits(model, device), expected)


def test_weights_that_bitsandbytes_repacks_for_a_cpu_stay_offloaded(folder, monkeypatch):
    def product(x, packed, out, state):
        """In place of the kernel that only some CPUs have. It depends on every byte too."""
        scales = state.absmax.T.repeat_interleave(state.blocksize, 1)
        return x @ ((packed.repeat_interleave(2, 1) - 128.0) / 128 * scales).to(x.dtype).T

    monkeypatch.setattr(need("bitsandbytes").functional, "gemv_4bit", product)
    resident, model = (quantized(folder, "nf4-nested", "cpu") for _ in range(2))
    for layer in (*resident.modules(), *model.modules()):
        layer.support_avx512bf16_for_cpu = True
    handle = offload(model, 200_000, device="cpu")
    for _ in range(2):
        assert same_bits(logits(model, "cpu"), logits(resident, "cpu"))
    weight = model.model.layers[2].mlp.up_proj.weight
    assert weight.shape == (256, 64) and "Offloaded" in repr(weight)
    handle.undo()
    assert same_bits(logits(model, "cpu"), logits(resident, "cpu"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Int4WeightOnlyConfig", {"int4_packing_format": "tile_packed_to_4d"}),
        ("Float8DynamicActivationFloat8WeightConfig", {}),
    ],
)
def test_the_layouts_that_torchao_has_only_for_gpus_stream(name, options, gpu):
    torchao = need("torchao.quantization")
    torch.manual_seed(8)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).to(gpu, torch.bfloat16)
    x = torch.randn(16, 1024, device=gpu, dtype=torch.bfloat16)
    torchao.quantize_(model, getattr(torchao, name)(**options))
    with torch.no_grad():
        expected, size = model(x), sum(stored_sizes(model))
        with offload(model, size // 3) as handle:
            assert same_bits(model(x), expected) and same_bits(model(x), expected)
            assert moved_in(handle) > size and handle.stats().peak["device"] <= size // 3
        assert same_bits(model(x), expected)


class Packed(nn.Module):
    """A layer of a quantizer that we know nothing of, with buffers and a state object."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-100, 100, (64, 64), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(64, 8) / 100)
        self.state = {"zeros": [torch.randn(64, 8)], "alias": self.codes}

    def step(self):
        pass

    def forward(self, x):
        self.step()
        assert self.state["alias"].data_ptr() == self.codes.data_ptr() != 0
        groups = self.codes.reshape(64, 8, 8) - self.state["zeros"][0][..., None]
        return x @ (groups * self.scales[..., None]).reshape(64, 64)


class WritesInPlace(Packed):
    def step(self):
        self.scales.data.mul_(1.5)


class WritesByAddress(Packed):
    def step(self):
        if not self.codes.is_cuda:
            ctypes.c_int8.from_address(self.codes.data_ptr()).value += 1


class Repacks(Packed):
    def step(self):
        self.codes = self.state["alias"] = self.codes.flip(0).reshape(-1, 32)
        self.state["zeros"] = [self.state["zeros"][0].roll(1).half().float()]


class TrustedWrites(Packed):
    def forward(self, x):
        self.scales.mul_(1.5)
        return super().forward(x)

    forward.__module__ = "bitsandbytes"


def stack(kind, device):
    torch.manual_seed(3)
    with device:
        return nn.Sequential(*(kind() for _ in range(6))), torch.randn(2, 64)


@pytest.mark.parametrize("kind", [Packed, WritesInPlace, WritesByAddress, Repacks, TrustedWrites])
def test_an_unknown_quantizer_gets_addresses_and_keeps_its_writes(kind, device, tmp_path):
    (resident, x), (model, _) = stack(kind, device), stack(kind, device)
    handle = offload(model, 16384, host_budget=0, spill_dir=tmp_path, device=device)
    for _ in range(3):
        before = moved_in(handle)
        assert same_bits(model(x), resident(x))
    assert moved_in(handle) - before >= 4 * 8192
    assert "Offloaded" in repr(model[5].codes) and "Offloaded" in repr(model[5].state["zeros"])
    twin = copy.deepcopy(model[0])
    handle.undo()
    assert same_bits(twin.scales, resident[0].scales)
    assert same_bits(model(x), resident(x))


def test_what_a_module_has_replaced_frees_its_room(device):
    (resident, x), (model, _) = stack(Repacks, device), stack(Repacks, device)
    offload(model, 8192, host_budget=6 * 8192, coding="never", device=device)
    assert same_bits(model(x), resident(x))
    assert all("Offloaded" in repr(it.codes) for it in model)


def test_a_forward_that_raises_gives_its_tensors_back(device):
    model, x = stack(Packed, device)
    expected = model(x)
    offload(model, 8192, device=device)

    def interrupt():
        raise KeyboardInterrupt

    model[2].step = interrupt
    with pytest.raises(KeyboardInterrupt):
        model(x)
    del model[2].step
    assert same_bits(model(x), expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has MAP_32BIT")
def test_a_kept_address_that_is_as_small_as_a_size_is_refused_and_a_size_is_not():
    model, x = stack(Packed, torch.device("cpu"))
    low = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | 0x40)
    codes = torch.frombuffer(low, dtype=torch.int8).view(64, 64)
    model[1].codes = model[1].state["alias"] = codes
    model[1].handle, model[1].size, expected = codes.data_ptr(), 11008 * 4096, model(x)
    with pytest.raises(memlane.UnsupportedError, match=r"1\.handle looks like an address"):
        offload(model, 16384, device="cpu")
    del model[1].handle
    offload(model, 16384, device="cpu")
    assert all(same_bits(model(x), expected) for _ in range(3))


def test_a_kernel_that_keeps_an_address_is_refused(device):
    model, x = stack(Packed, device)
    model[1].handle = model[1].codes.data_ptr()
    with pytest.raises(memlane.UnsupportedError, match=r"1\.handle looks like an address"):
        offload(model, 16384, device=device)
    del model[1].handle
    model[3].step = lambda: setattr(model[3], "handle", ctypes.c_void_p(model[3].codes.data_ptr()))
    offload(model, 16384, device=device)
    model(x)
    with pytest.raises(memlane.UnsupportedError, match=r"3\.handle"):
        model(x)


class Halved(nn.Parameter):
    """Its class alone says that it stands for half of what it stores."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result / 2 if func is nn.functional.linear else result


def test_a_class_keeps_its_meaning_outside_its_module(device):
    layer, x = nn.Linear(64, 64, device=device), torch.randn(2, 64, device=device)
    layer.weight = torch.Tensor._make_subclass(Halved, layer.weight.data)
    expected = nn.functional.linear(x, layer.weight), layer(x)
    offload(layer, "1MiB", device=device)
    assert same_bits(nn.functional.linear(x, layer.weight), expected[0])
    assert same_bits(layer(x), expected[1])
