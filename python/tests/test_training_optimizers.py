"""An offloaded optimizer does the arithmetic of its own class, and says if a step isn't whole."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn, optim
from training import differences, half_of

import memlane
from memlane.torch import handle, offload, offload_optimizer

pytestmark = [pytest.mark.usefixtures("deterministic"), pytest.mark.filterwarnings("ignore")]

CLASSES = [
    name
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
]


class ByHand(optim.Optimizer):
    """It counts in its groups, replaces tensors that others write to, and changes gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-2, "count": 0})
        self.steps = 0

    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["count"] += 1
            for it in group["params"]:
                before = self.state[it].get("sums", [0, it.data])[0]
                self.state[it]["sums"] = [before + it.grad.data.mul_(0.5), it.data]
                it.data = (
                    it.data - self.state[it]["sums"][0] * group["lr"] / group["count"] / self.steps
                )


OPTIMIZERS = {name: getattr(optim, name) for name in CLASSES} | {
    "fused": lambda it: optim.AdamW(it, fused=True),
    "foreach": lambda it: optim.AdamW(it, foreach=True, amsgrad=True),
    "nesterov": lambda it: optim.SGD(it, 1e-2, momentum=0.9, nesterov=True, foreach=True),
    "by hand": ByHand,
}


def stack():
    torch.manual_seed(1)
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))


def pair(device, make, offloads_weights=True):
    """An offloaded model with its optimizer, and resident ones."""
    models = stack().to(device), stack().to(device)
    if offloads_weights:
        offload(models[0], half_of(models[0]), host_budget="8MiB", device=device)
    halves = ([list(it[:5].parameters()), list(it[5:].parameters())] for it in models)
    ours, theirs = (make([{"params": a}, {"params": b, "lr": 3e-3}]) for a, b in halves)
    return (models[0], offload_optimizer(ours)), (models[1], theirs)


def backward(model, number=0):
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(number))
    loss = (model(x.to(model[0].weight.device) * 100) - 1).square().mean()
    loss.backward()
    return loss


def step(*pairs, count=1, zero=True):
    for model, optimizer in pairs:
        for number in range(count):
            backward(model, number)
            optimizer.step()
            if zero:
                optimizer.zero_grad()


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@pytest.mark.parametrize("offloads_weights", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_gives_its_own_bits(name, offloads_weights, device):
    ours, theirs = pair(device, OPTIMIZERS[name], offloads_weights)
    # What a step does to the gradients then shows in the next.
    step(ours, theirs, count=4, zero=False)
    assert not differences(ours[0], theirs[0]) and differences(ours[0], stack())
    assert saved(ours[1])["param_groups"] == saved(theirs[1])["param_groups"]
    torch.testing.assert_close(saved(ours[1])["state"], saved(theirs[1])["state"], rtol=0, atol=0)
    large = [it for it in ours[1].state[ours[0][3].weight].values() if getattr(it, "ndim", 0) == 2]
    assert all(type(it) is not torch.Tensor or it.numel() == 64 for it in large)


def test_sparse_gradients_have_dense_state_in_the_store(device):
    tables = [nn.Embedding.from_pretrained(torch.ones(500, 64), False, sparse=True) for _ in "ab"]
    optimizers = [optim.SparseAdam(it.to(device).parameters()) for it in tables]
    offload_optimizer(optimizers[0])
    for table, optimizer in [*zip(tables, optimizers, strict=True)] * 3:
        table(torch.tensor([1, 7], device=device)).square().sum().backward()
        optimizer.step()
    assert not differences(*tables) and sum(handle(optimizers[0]).stats().plain.values()) > 200_000


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers_hooks_closures_and_new_groups_work_as_before(scheduler_first, device, recwarn):
    found = []
    for is_offloaded in (True, False):
        model, calls = stack().to(device), []
        optimizer = optim.AdamW(model[:6].named_parameters())
        optimizer.register_step_pre_hook(lambda *_, calls=calls: calls.append("before"))
        if is_offloaded and not scheduler_first:
            offload_optimizer(optimizer)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if is_offloaded and scheduler_first:
            offload_optimizer(optimizer)
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append("after"))
        for number in range(3):
            calls.append(optimizer.step(lambda model=model: backward(model)).item())
            if number < 2:
                scheduler.step()
            if number == 1:
                optimizer.add_param_group({"params": model[6:].named_parameters(), "lr": 0.1})
        found.append((model, calls))
        assert isinstance(optimizer, optim.AdamW) and type(optimizer).__name__ == "AdamW"
    assert found[0][1] == found[1][1] and not differences(found[0][0], found[1][0])
    assert not [it for it in recwarn if "lr_scheduler" in str(it.message)]


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_unscales_and_skips(fused, device):
    ours, theirs = pair(device, lambda it: optim.AdamW(it, fused=fused))
    for model, optimizer in (ours, theirs):
        scaler = torch.amp.GradScaler(device.type, init_scale=256)
        for factor in (1, float("inf"), 1, 1):
            scaler.scale(model(torch.ones(2, 64, device=device)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 128
    assert not differences(ours[0], theirs[0])


def test_state_passes_between_offloaded_and_resident_optimizers(device):
    ours, theirs = pair(device, optim.AdamW)
    step(ours, theirs, count=2)
    state = saved(ours[1])
    ours[1].load_state_dict(saved(theirs[1]))
    theirs[1].load_state_dict(state)
    assert type(ours[1].state[ours[0][0].weight]["exp_avg"]) is not torch.Tensor
    step(ours, theirs)
    for copied in (copy.deepcopy(ours[1]), pickle.loads(pickle.dumps(ours[1]))):
        assert type(copied) is optim.AdamW
        torch.testing.assert_close(
            saved(copied)["state"], saved(theirs[1])["state"], rtol=0, atol=0
        )
    handle(ours[1]).undo()
    assert type(ours[1]) is optim.AdamW
    step(ours, theirs)
    assert not differences(ours[0], theirs[0])


def test_state_goes_through_a_shared_store_to_its_disk(device, tmp_path):
    store = memlane.Store(device, device_budget="128KiB", host_budget="64KiB", spill_dir=tmp_path)
    models = stack().to(device), stack().to(device)
    optimizers = [optim.Adam(it.parameters()) for it in models]
    offload_optimizer(optimizers[0], store)
    with memlane.torch.offload_activations(store, min_size=1):
        step((models[0], optimizers[0]), count=3)
    step((models[1], optimizers[1]), count=3)
    stats = store.stats()
    assert not differences(*models) and stats.used["file"] > 0 and stats.peak["device"] <= 128 << 10


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_step_that_fails_part_way_says_so_until_a_checkpoint_is_loaded(error, device, caplog):
    class Failing(optim.AdamW):
        left = [1 << 30]  # noqa: RUF012

        def step(self):
            self.left[0] -= len(self.param_groups[0]["params"])
            if self.left[0] < 0:
                raise error
            super().step()

    (model, optimizer), theirs = pair(device, Failing)
    step((model, optimizer), theirs)
    weights, state = copy.deepcopy(theirs[0].state_dict()), saved(optimizer)
    Failing.left[0] = 7
    expected = error if error is KeyboardInterrupt else memlane.IncompleteStepError
    with pytest.raises(expected) as kept:
        step((model, optimizer))
    assert "of 12 parameters" in (caplog.text if error is KeyboardInterrupt else str(kept.value))
    lender = handle(model)._lender
    lender.residence.release()
    assert lender.measure_room() == lender.budget

    Failing.left[0] = 1 << 30
    for call in (optimizer.step, optimizer.state_dict, lambda: copy.deepcopy(optimizer)):
        with pytest.raises(memlane.IncompleteStepError, match="load both from a checkpoint") as it:
            call()
        assert 0 < it.value.done <= 7 and it.value.total == 12
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    optimizer.zero_grad()
    step((model, optimizer), theirs)
    assert not differences(model, theirs[0])


def test_state_that_finds_no_room_is_not_lost(device):
    store, model = memlane.Store(device, device_budget="128KiB", host_budget="64KiB"), stack()
    optimizer = offload_optimizer(optim.Adam(model.to(device).parameters()), store)
    with pytest.raises(memlane.IncompleteStepError, match="NoRoomError") as caught:
        step((model, optimizer))
    assert len(optimizer.state) > caught.value.done > 0
    assert all(pickle.loads(pickle.dumps(it))["exp_avg"].any() for it in optimizer.state.values())


class Global(optim.SGD):
    def step(self):
        self.state["count"] = 1


class Summing(optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["sum"] = sum(it.grad.sum().item() for it in group["params"])


def test_what_cannot_stream_is_refused():
    model = stack()
    for kind in (Global, Summing):
        with pytest.raises(memlane.Error, match="doesn't work a parameter at a time"):
            step((model, offload_optimizer(kind(model.parameters()))))
    adam, wrapper = optim.Adam(model.parameters()), optim.SGD(model.parameters())
    wrapper.inner = adam
    for why, call in {
        "all parameters at once": lambda: offload_optimizer(optim.LBFGS(model.parameters())),
        "wraps another": lambda: offload_optimizer(wrapper),
        "not a Sequential": lambda: offload_optimizer(model),
        "Sequential isn't offloaded": lambda: offload_optimizer(adam, model),
        "Adam isn't offloaded": lambda: handle(adam),
        "`host_budget` is for a new": lambda: offload_optimizer(adam, model, host_budget=1),
        "offloaded already": lambda: offload_optimizer(offload_optimizer(adam)),
    }.items():
        with pytest.raises(memlane.InvalidError, match=why):
            call()
