"""Gradients pass through offloaded weights, which the graph never keeps."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from models import loaded, size_of
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import half_of, language_loss, small_llama, trainable, with_lora

import memlane
from memlane.torch import offload

pytestmark = pytest.mark.usefixtures("deterministic")


class Stack(nn.Module):
    def __init__(self, count=12, checkpointed=False):
        super().__init__()
        torch.manual_seed(1)
        blocks = (nn.Sequential(*(nn.Linear(128, 128, False) for _ in "abc")) for _ in range(count))
        self.blocks, self.checkpointed = nn.ModuleList(blocks), checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return x


def gradients_of(model):
    return [None if it.grad is None else it.grad.to_dense().cpu() for it in model.parameters()]


def same(ours, theirs):
    return all(a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_frozen_weight_comes_once_in_each_pass_and_is_never_written_back(checkpointed, device):
    model = Stack(checkpointed=checkpointed).requires_grad_(False)
    resident, x = copy.deepcopy(model).to(device), torch.randn(4, 128, device=device)
    handle = offload(model, size_of(model) // 3, host_budget="8MiB", device=device, coding="never")

    def gradient(model):
        return torch.autograd.grad(model(given := x.clone().requires_grad_()).sum(), given)[0]

    for _ in range(6):
        moved, before = loaded(handle), handle.stats()
        assert torch.equal(gradient(model), gradient(resident))
    after = handle.stats()
    assert size_of(model) < loaded(handle) - moved <= 2 * size_of(model) * 7 // 8
    assert after.moved["device", "host"] == before.moved["device", "host"]
    assert after.used["file"] == 0


@pytest.mark.parametrize("autocast", [False, True])
def test_a_graph_keeps_no_weight_and_no_cast_of_one(autocast, device):
    model, x = Stack(), torch.randn(4, 128, device=device)
    handle = offload(model, half_of(model), device=device)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it),
        torch.autocast(device.type, torch.bfloat16, autocast),
    ):
        output = model(x)
    assert max(it.numel() for it in saved if type(it) in (torch.Tensor, nn.Parameter)) == x.numel()
    output.sum().backward()
    assert all(type(it.grad) is not torch.Tensor for it in model.parameters())
    assert sum(handle.stats().plain.values()) >= 2 * size_of(model)
    gone = weakref.ref(model.blocks[0][0].weight.grad._memlane_source)
    model.zero_grad()
    assert gone() is None


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("write", [lambda w: w.mul_(2), lambda w: w.detach()[3].zero_()])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_write_between_the_passes_is_an_error(is_frozen, write, autocast, device):
    model = Stack(4).requires_grad_(not is_frozen)
    offload(model, half_of(model), device=device)
    for index in range(4):
        with torch.autocast(device.type, torch.bfloat16, autocast):
            output = model(torch.randn(4, 128, device=device, requires_grad=True))
        with torch.no_grad():
            write(model.blocks[index][1].weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


@pytest.mark.parametrize("view", [lambda w: w.detach(), lambda w: w.T[:]])
def test_so_is_a_write_to_a_weight_whose_view_is_saved(view, device):
    model = Calls(each(lambda x, w: x @ view(w)), *many(nn.Linear, 32, 32)).requires_grad_(False)
    offload(model, half_of(model), device=device)
    output = model(torch.randn(4, 32, device=device, requires_grad=True))
    model.layers[1].weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


class ByAddress(torch.autograd.Function):
    """As a function with kernels of its own does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        (weight,) = ctx.saved_tensors
        assert weight.data_ptr()
        return gradient @ weight.T, None


class Marked(torch.Tensor):
    pass


class Calls(nn.Module):
    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(layers)

    def forward(self, x):
        return self.call(x, *self.layers)


def indices(x):
    return torch.arange(12, device=x.device).view(3, 4) * 7 % 5


def many(kind, *args, **options):
    return [kind(*args, **options) for _ in range(4)]


def in_turn(x, *layers):
    for layer in layers:
        x = layer(x)
        x = x[0] if isinstance(x, tuple) else x
    return x


def each(call):
    return lambda x, *layers: sum(call(x, it.weight) for it in layers)


MODELS = {
    "convolutions": lambda: Calls(in_turn, *many(nn.Conv1d, 32, 32, 3, padding=1)),
    "norms": lambda: Calls(in_turn, *many(nn.LayerNorm, (32, 32)), *many(nn.BatchNorm1d, 32)),
    "lstm": lambda: Calls(in_turn, *many(nn.LSTM, 32, 32)),
    "gru": lambda: Calls(in_turn, *many(nn.GRU, 32, 32)),
    "encoder": lambda: Calls(in_turn, *many(nn.TransformerEncoderLayer, 32, 4, 64, 0.0)),
    "views": lambda: Calls(
        each(lambda x, w: x @ w.T[::2].flip(0) + w[3, :32]), *many(nn.Linear, 64, 32)
    ),
    "own function": lambda: Calls(
        each(lambda x, w: ByAddress.apply(x, w) @ w), *many(nn.Linear, 32, 32)
    ),
    "subclass": lambda: Calls(
        each(lambda x, w: x.as_subclass(Marked) @ w), *many(nn.Linear, 32, 32)
    ),
    "assignment": lambda: Calls(
        each(lambda x, w: (x * 1).index_put_((indices(x)[0, :2] % 2,), w)), *many(nn.Linear, 32, 32)
    ),
    "sparse": lambda: Calls(
        lambda x, it: it(indices(x)).sum() * x, nn.Embedding(4000, 32, sparse=True)
    ),
    "large table": lambda: Calls(
        lambda x, it: it(indices(x)).square().sum() * x, nn.Embedding(4000, 32, 2)
    ),
    "large bags": lambda: Calls(
        lambda x, it: it(indices(x)).square().sum() * x, nn.EmbeddingBag(4000, 32, mode="max")
    ),
    "large rows": lambda: Calls(
        lambda x, it: it.weight[indices(x)].square().sum() * x, nn.Embedding(4000, 32)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_layer_gives_the_resident_gradients(name, device):
    torch.manual_seed(1)
    model, x = MODELS[name](), torch.randn(2, 32, 32, device=device)
    resident = copy.deepcopy(model).to(device)
    offload(model, min(half_of(model), 100_000), device=device)
    for _ in range(3):
        found = []
        for it in (model, resident):
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                it(given := x.clone().requires_grad_()).square().sum().backward()
            found.append([given.grad, *gradients_of(it)])
        assert same(*found)


INPUTS = {
    "matrix": lambda x: x[0],
    "batch": lambda x: x,
    "one row": lambda x: x[:1, :1],
    "vector": lambda x: x[0, 0],
    "transposed": lambda x: x.mT,
    "in fp32": lambda x: x.float() * 2,
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_frozen_linear_layer_gives_the_resident_gradients(name, device):
    def call(x, *layers):
        return sum(it(x).relu_().mT.flatten() if x.dim() > 1 else it(x) for it in layers)

    torch.manual_seed(1)
    layers = [*many(nn.Linear, 64, 96), *many(nn.Linear, 64, 96, bias=False)]
    model = Calls(call, *layers).bfloat16().requires_grad_(False)
    resident, x = copy.deepcopy(model).to(device), torch.randn(3, 64, 64).to(device, torch.bfloat16)
    offload(model, half_of(model), device=device)

    def derivatives(model, create_graph):
        given = x.clone().requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, name == "in fp32"):
            output = model(INPUTS[name](given))
        (first,) = torch.autograd.grad(output.square().sum(), given, create_graph=create_graph)
        return output, first, *(torch.autograd.grad(first.sum(), given) if create_graph else ())

    for create_graph in (False, True, False):
        assert same(derivatives(model, create_graph), derivatives(resident, create_graph))


def test_passes_of_inference_may_come_between_a_checkpointed_pass_and_its_backward_pass(device):
    model = Stack(4, checkpointed=True).requires_grad_(False)
    resident, x = copy.deepcopy(model).to(device), torch.randn(4, 128, device=device)
    offload(model, 2 * size_of(model), device=device)
    outputs = [it(x.requires_grad_()).sum() for it in (model, resident)]
    with torch.no_grad():
        model(x), model(x), model(x)
    assert same(*(torch.autograd.grad(it, x) for it in outputs))
    with torch.no_grad():
        model(x)
    assert type(model.blocks[0][0].weight) is nn.Parameter


def test_second_derivatives_and_two_forward_passes_to_one_backward(device):
    model, x = Stack(4), torch.randn(4, 128, device=device, requires_grad=True)
    resident = copy.deepcopy(model).to(device)
    offload(model, half_of(model), device=device)
    for _ in range(3):
        for it in (model, resident):
            weight = it.blocks[1][0].weight
            first = torch.autograd.grad(it(x).square().sum(), [x, weight], create_graph=True)
            (sum(one.square().sum() for one in first) + F.mse_loss(it(x), it(x * 2))).backward()
        assert same(gradients_of(model), gradients_of(resident))


def test_autograd_is_asked_for_a_weights_gradient_with_subclasses_on(device):
    model, seen = Stack(2), []
    offload(model, half_of(model), device=device)
    used, unused = (it[0].weight for it in model.blocks)
    output = model.blocks[0](torch.ones(128, device=device))
    output.register_hook(lambda it: seen.append(type(it.as_subclass(Marked) * 2)))
    found = torch.autograd.grad(output.sum(), [used, unused], materialize_grads=True)
    assert seen == [Marked] and found[0].any() and not found[1].any()
    used.T.backward(torch.ones(128, 128, device=device))
    assert used.grad.sum() == 128 * 128


def test_hooks_on_weights_last_whether_those_stay_or_stream(device):
    model, x, calls = Stack(4), torch.randn(4, 128, device=device), []
    offload(model, 2 * size_of(model), device=device)
    for weight in model.parameters():
        weight.register_hook(lambda _: calls.append("gradient"))
        weight.register_post_accumulate_grad_hook(lambda _: calls.append("added"))
    for _ in range(2):
        model.train()(x).sum().backward()
        with torch.no_grad():
            model(x), model(x)
        assert type(model.blocks[0][0].weight) is nn.Parameter
    assert calls == ["gradient", "added"] * 24


def test_gradients_their_type_and_hooks_outlast_an_offload_and_its_undo(device):
    models, x = (
        [Stack(4).to(device).bfloat16() for _ in "ab"],
        torch.randn(4, 128).to(device).bfloat16(),
    )
    for weight in (it for model in models for it in model.parameters()):
        weight.grad_dtype = torch.float32
        weight.register_hook(lambda it: it * 3)

    def step():
        for it in models:
            it(x).sum().backward()
        assert same(*map(gradients_of, models))

    step()
    with offload(models[0], half_of(models[0]), device=device):
        for _ in range(2):
            step()
            with torch.no_grad():
                [models[0](x) for _ in range(4)]
    step()
    assert all(type(it.grad) is torch.Tensor for it in models[0].parameters())


def test_an_optimizer_whose_weights_an_undo_has_replaced_is_refused(device):
    model, x = Stack(4), torch.randn(4, 128, device=device, requires_grad=True)
    with offload(model, half_of(model), device=device):
        optimizer, held = torch.optim.SGD(model.parameters()), model(x)
    with pytest.raises(memlane.InvalidError, match="as it was before `undo`"):
        optimizer.step()
    del held


def test_checkpointing_repeats_a_call_after_weights_have_left(device):
    def call(x, *layers):
        for layer in layers:
            x = checkpoint(lambda x, layer=layer: layer(x).sin(), x, use_reentrant=False)
        return x

    model = Calls(call, *many(nn.Linear, 64, 64)).requires_grad_(False)
    resident, x = copy.deepcopy(model).to(device), torch.randn(64, 64, device=device)
    handle = offload(model, device=device)
    outputs = [it(x.requires_grad_()).sum() for it in (model, resident)]
    handle._lender.residence.release()
    assert same(*(torch.autograd.grad(it, x) for it in outputs))


def test_a_transform_works_on_a_model_that_fits(device):
    model, x = Stack(2), torch.randn(4, 128, device=device)
    resident = copy.deepcopy(model).to(device)
    offload(model, device=device)
    assert torch.equal(torch.func.vmap(model)(x), torch.func.vmap(resident)(x))


def test_an_optimizer_from_before_the_offload_is_refused(device):
    model = Stack(4).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    handle = offload(model, half_of(model), device=device)
    model(torch.randn(4, 128, device=device)).sum().backward()
    with pytest.raises(memlane.InvalidError, match="make the optimizer after the offload"):
        optimizer.step()
    handle.undo()
    optimizer.step()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_in_a_backward_pass_leaves_no_lease(error, device):
    def fail(_):
        raise error

    model = small_llama()
    handle = offload(model, half_of(model), device=device)
    model = with_lora(model)
    hook = trainable(model)[8].register_hook(fail)
    with pytest.raises(error) as kept:
        language_loss(model, device, 0).backward()
    handle._lender.residence.release()
    assert handle._lender.measure_room() == handle._lender.budget and kept
    hook.remove()
    language_loss(model, device, 0).backward()


def test_a_model_that_has_trained_goes_with_its_last_reference(device):
    model = Stack(4)
    lender = weakref.ref(offload(model, half_of(model), device=device)._lender)
    optimizer = memlane.torch.offload_optimizer(torch.optim.AdamW(model.parameters()))
    gc.disable()
    try:
        for _ in range(3):
            with memlane.torch.offload_activations(model, min_size=1):
                model(torch.randn(4, 128, device=device)).sum().backward()
            optimizer.step()
        del model, optimizer
        assert lender() is None
    finally:
        gc.enable()
