"""The call that meets a damaged copy on the host raises, and gives no result."""

import ctypes

import pytest
import torch
from graph import Graph
from torch import nn

import memlane
from memlane.torch import offload
from memlane.torch._offload.settings import Settings

pytestmark = pytest.mark.usefixtures("no_grad")
HOST = 32 << 20


@pytest.fixture
def damage(monkeypatch):
    """A function that overwrites all that the next offload has on the host."""
    leases, make = [], Settings.store

    def store(*args):
        # The host's first buffer shows where its only slab starts, and its lease keeps that there.
        made = make(*args)
        leases.append(made.empty((512,), "uint8").write_host())
        return made

    monkeypatch.setattr(Settings, "store", store)
    yield lambda: ctypes.memset(torch.from_dlpack(leases[0]).data_ptr(), 0x55, HOST)
    for lease in leases:
        lease.release()


@pytest.mark.parametrize("way", ["eager", "compiled", "graph"])
@pytest.mark.parametrize("kind", ["layers", "rows"])
def test_the_call_that_meets_a_damaged_copy_raises(kind, way, device, damage):
    if way == "graph" and device.type != "cuda":
        pytest.skip("graphs need a GPU")
    if kind == "layers":
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(12)))
        x = torch.ones(4, 1024, device=device, dtype=torch.bfloat16)
    else:
        model, x = nn.Sequential(nn.Embedding(512, 1 << 14)), torch.arange(4, device=device)
    model = model.to(device, torch.bfloat16)
    offloaded = offload(model, "6MiB", host_budget=HOST, coding="always", device=device)
    torch.compiler.reset()
    ways = {"compiled": lambda: torch.compile(model, backend="aot_eager")}
    call = (ways | {"graph": lambda: Graph(model, x)}).get(way, lambda: model)()
    for _ in range(4):
        call(x)
    assert offloaded.stats().pinned == HOST
    if x.is_cuda:
        torch.cuda.synchronize()
    damage()
    if x.is_cuda:
        # So that the call's work is still queued as it is about to return.
        torch.cuda._sleep(1 << 28)
    for _ in range(2):
        with pytest.raises(memlane.DataError):
            call(x + 100)


def test_a_damaged_table_works_again_once_it_is_replaced(device, damage):
    model = nn.Sequential(nn.Embedding(512, 1 << 14)).to(device, torch.bfloat16)
    weight, x = model[0].weight.clone(), torch.arange(4, device=device)
    offload(model, "6MiB", host_budget=HOST, coding="always", device=device)
    model(x)
    if x.is_cuda:
        torch.cuda.synchronize()
    damage()
    with pytest.raises(memlane.DataError):
        model(x + 100)
    model[0].weight.data = weight.clone()
    assert torch.equal(model(x + 100), weight[100:104])


class Writer(nn.Linear):
    way = None

    def forward(self, x):
        if self.way == "address":
            self.kept = self.weight.data_ptr()
        elif self.way == "operation":
            undeclared_write(self.weight)
        return super().forward(x)


@torch.overrides.wrap_torch_function(lambda it: (it,))
def undeclared_write(weight):
    weight[0, 0] = 1


@pytest.mark.parametrize("way", ["address", "operation"])
def test_damaged_bytes_never_become_the_weight(way, device, damage):
    model = nn.Sequential(*(Writer(1024, 1024, bias=False) for _ in range(12)))
    x = torch.ones(4, 1024, device=device, dtype=torch.bfloat16)
    offload(model.to(x), "4MiB", host_budget=HOST, coding="always", device=device)
    for _ in range(4):
        model(x)
    if x.is_cuda:
        torch.cuda.synchronize()
    damage()
    for way_now in (way, None):
        model[6].way = way_now
        if x.is_cuda:
            torch.cuda._sleep(1 << 28)
        with pytest.raises(memlane.DataError):
            model[6](x)
