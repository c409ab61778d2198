"""What is saved for the backward pass leaves the device once, and comes back as it was."""

import time
import weakref

import pytest
import torch
from torch import nn

import memlane
from memlane.torch import offload_activations

SIDE = 512
SIZE = SIDE * SIDE * 4


@pytest.fixture
def x(device):
    torch.manual_seed(1)
    return torch.randn(SIDE, SIDE, device=device, requires_grad=True)


@pytest.fixture
def saving(device):
    saving = offload_activations(device=device, device_budget="1MiB", host_budget="64MiB")
    yield saving
    saving.close()


def settled(saving, has_come=lambda _: True):
    """The statistics, once nothing is on its way. A busy host may start a move late."""
    before, now, deadline = None, saving.stats(), time.time() + 30
    while before != now or (not has_come(now) and time.time() < deadline):
        time.sleep(0.05)
        before, now = now, saving.stats()
    return now


def test_saved_tensors_are_freed_and_so_are_their_copies(x, saving):
    storages, y = [], x
    with saving:
        for _ in range(8):
            storages.append(weakref.ref((y := y.tanh()).untyped_storage()))
        loss = y.sum()
        del y
    stats = settled(saving, lambda it: it.plain["host"] == 7 * SIZE and not it.used["device"])
    assert [it() is None for it in storages] == [True] * 7 + [False]
    assert stats.plain["host"] == 7 * SIZE and stats.used["device"] == 0
    expected = x
    for _ in range(8):
        expected = expected.tanh()
    (expected,) = torch.autograd.grad(expected.sum(), x)
    for retain_graph in (True, False):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=retain_graph)[0], expected)
    assert sum(settled(saving, lambda it: not any(it.used.values())).used.values()) == 0


def test_weights_small_tensors_and_views_of_one_storage_are_not_copied(x, saving):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.mask = nn.Linear(SIDE, SIDE), nn.Buffer(torch.ones(SIDE, SIDE))

        def forward(self, x):
            # Only `y` needs a copy.
            y = self.layer(x) @ self.layer.weight.detach() * self.mask
            first, second = y.chunk(2, dim=1)
            return (first * second).sum() + y.T.norm() + y[7].sin().cos().sum() + x.square().sum()

    model = Model().to(x.device)
    with saving:
        loss = model(x) + (x + 1).norm()
    stats = settled(saving, lambda it: it.moved["device", "host"])
    assert stats.moved["device", "host"] == SIZE
    expected = torch.autograd.grad(model(x) + (x + 1).norm(), x)[0]
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)
    assert settled(saving).moved["host", "device"] <= SIZE


VIEWS = {
    "transposed": lambda y: y.T,
    "a small part": lambda y: y.view(-1)[70_001:140_003],
    "every other": lambda y: y[1::2, 3:],
    "expanded": lambda y: y.expand(3, SIDE, SIDE),
    "conjugate": lambda y: torch.view_as_complex(y.view(-1, 2)).conj(),
    "halves": lambda y: y.bfloat16().view(-1)[1:],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_comes_back_with_its_layout_and_its_alignment(name, x, saving):
    with saving:
        results = VIEWS[name](x * 2).sin(), x.exp()
    assert any(settled(saving, lambda it: any(it.plain.values())).plain.values())
    back, view = results[0].grad_fn._saved_self, VIEWS[name](x * 2)
    assert torch.equal(back, view)
    assert back.stride() == view.stride() and back.data_ptr() % 64 == view.data_ptr() % 64


class Overwriting(torch.autograd.Function):
    """As a fused loss does, it writes to its input in a way that moves no version."""

    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        y.data.mul_(3)
        return y * y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


WRITERS = {
    "noise": lambda y: nn.functional.rrelu(y, training=True).exp(),
    "data": lambda y: y.sin().exp().exp() + y.data.round_().sum() + y.cos(),
    "kernel": lambda y: y.sin().exp().exp() + Overwriting.apply(y),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_that_autograd_does_not_see_reaches_the_backward_pass(name, x, saving):
    found = []
    for context in (saving, torch.enable_grad()):
        torch.manual_seed(2)
        with context:
            loss = WRITERS[name](x / 2).tanh().tanh().sum()
        found.append(torch.autograd.grad(loss, x)[0])
    assert torch.equal(*found) and saving.stats().peak["device"] > 0


def test_a_write_that_it_sees_is_an_error(x, saving):
    for y in (x * 2, x[0] * 2):
        with saving:
            result = y.sin()
            y.add_(1).exp()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@pytest.mark.parametrize("budgets", [("1MiB", "1MiB"), ("1MiB", 0), (0, "1MiB")])
def test_they_go_coded_through_the_host_to_disk(budgets, x, tmp_path):
    def tanhs(y):
        for _ in range(12):
            y = y.tanh() * 1.5
        return y.sum()

    settings = dict(zip(("device_budget", "host_budget"), budgets, strict=True))
    saving = offload_activations(device=x.device, spill_dir=tmp_path, coding="always", **settings)
    loss = saving(tanhs)(x.bfloat16())
    stats = settled(saving, lambda it: it.used["file"])
    assert stats.used["file"] > 0 and stats.peak["host"] <= 1 << 20
    assert not budgets[0] or stats.used["file"] < 0.8 * stats.plain["file"]
    saving.close()
    assert torch.equal(*(torch.autograd.grad(it, x)[0] for it in (loss, tanhs(x.bfloat16()))))


def test_no_room_is_an_error_of_the_forward_pass(x):
    store = memlane.Store(x.device, device_budget="1MiB", host_budget="1MiB")
    with pytest.raises(memlane.NoRoomError), offload_activations(store):
        y = x
        for _ in range(8):
            y = y.tanh()
    with pytest.raises(memlane.InvalidError, match="`coding` is for a new store"):
        offload_activations(store, coding="never")


def test_later_steps_find_the_same_store_until_it_is_closed(x):
    first = offload_activations(device=x.device, host_budget="8MiB")
    with first:
        x.tanh().tanh().tanh().sum().backward()
    again = offload_activations(device=x.device, host_budget="8MiB")
    assert again.stats().peak["device"] > 0
    again.close()
    with pytest.raises(memlane.InvalidError, match="closed"), again:
        pass
    fresh = offload_activations(device=x.device, host_budget="8MiB")
    assert fresh.stats().peak["device"] == 0
    fresh.close()
