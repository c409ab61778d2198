"""A write to an offloaded weight does what it does to a resident one, and lasts."""

import copy
import io
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import memlane
from memlane.torch import offload
from memlane.torch._offload.staying.exposure import source_of

WIDTH = 64
LAYER = WIDTH * WIDTH * 4
HOMES = ["device", "host", "spill", "checkpoint", "another type"]

LIBRARY = torch.library.Library("memlane_writes", "FRAGMENT")
LIBRARY.define("undeclared(Tensor x) -> Tensor")
LIBRARY.impl("undeclared", lambda x: x.data.add_(1).sum(), "CompositeExplicitAutograd")


def stack(layers=6, width=WIDTH):
    torch.manual_seed(1)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    return model.bfloat16().float()


def pair(home, device, folder):
    """An offloaded model, its resident twin and its handle. Two layers fit the budget."""
    resident, model = stack().to(device), stack()
    options = {"device": device, "device_budget": 2 * LAYER, "host_budget": 8 * LAYER}
    if home == "device":
        options["device_budget"] = 6 * LAYER
    elif home == "spill":
        options |= {"spill_dir": folder, "host_budget": 0}
    elif home != "host":
        saved = stack().bfloat16() if home == "another type" else model
        save_file(saved.state_dict(), folder / "model.safetensors")
        options |= {"checkpoint": folder / "model.safetensors"}
    return model, resident, offload(model, **options)


def is_offloaded(tensor):
    return source_of(tensor) is not None


def assert_same(model, resident):
    """Reading them all evicts each."""
    for _ in range(2):
        for found, expected in zip(model.parameters(), resident.parameters(), strict=True):
            assert is_offloaded(found)
            assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
            assert torch.equal(found, expected)


def ones(weight, *shape):
    return torch.ones(shape or weight.shape, device=weight.device)


def assign(weight, data):
    weight.data = data


def add_to_data(weight, other):
    weight.data += other


def unannounced(tensor):
    if torch.overrides.has_torch_function_unary(tensor):
        return torch.overrides.handle_torch_function(unannounced, (tensor,), tensor)
    return tensor.add_(1)


unannounced.__module__ = "torch.functional"
WRITES = {
    "method": lambda w, m: w.mul_(1.1),
    "operator": lambda w, m: w.__isub__(0.3),
    "data": lambda w, m: w.data.add_(1),
    "data +=": lambda w, m: add_to_data(w, ones(w).requires_grad_()),
    "detached": lambda w, m: w.detach().neg_(),
    "row": lambda w, m: w[3].zero_(),
    "row by tensor": lambda w, m: w[torch.tensor(4)].zero_(),
    "transposed": lambda w, m: w.T[1:9:2].fill_(2),
    "reinterpreted": lambda w, m: w.detach().view(torch.int16)[0].fill_(16256),
    "conjugate": lambda w, m: w.view(torch.complex64).conj().mul_(1j),
    "imaginary": lambda w, m: w.view(torch.complex64).imag.add_(1),
    "elements": lambda w, m: w.__setitem__((slice(2), [1, 5]), 7),
    "mask": lambda w, m: w.__setitem__(w > 0.1, 0),
    "copy of a part": lambda w, m: w.T.reshape(-1).zero_(),
    "another weight": lambda w, m: w.addmm_(m[1].weight, m[2].weight),
    "itself": lambda w, m: w[0].copy_(w[1]),
    "out": lambda w, m: torch.tanh(m[1].weight, out=w),
    "two outs": lambda w, m: torch.aminmax(m[2].weight, dim=0, out=(w[0], m[1].weight[0])),
    "operator's out": lambda w, m: torch.ops.aten.neg.out(ones(w, WIDTH), out=w[0]),
    "init": lambda w, m: nn.init.kaiming_uniform_(w),
    "init in steps": lambda w, m: nn.init.trunc_normal_(w),
    "orthogonal": lambda w, m: nn.init.orthogonal_(w),
    "foreach": lambda w, m: torch._foreach_mul_(list(m.parameters()), [1, 2, 3, 1, 0.5, 1]),
    "foreach of both": lambda w, m: torch._foreach_add_([w, ones(w)], [m[1].weight, w]),
    "max_norm": lambda w, m: F.embedding(ones(w, 2).long(), w, max_norm=0.1),
    "statistics": lambda w, m: F.batch_norm(m[1].weight + 1, w[0], w[1], training=True),
    "undeclared": lambda w, m: torch.ops.memlane_writes.undeclared(w),
    "module_load": lambda w, m: w.module_load(w + 1),
    "with no sign": lambda w, m: unannounced(w.detach()),
    "t_": lambda w, m: w.t_(),
    "new data": lambda w, m: assign(w, (w * 2).T),
    "set_": lambda w, m: w.set_(w + 1),
    "tied data": lambda w, m: (assign(w, m[1].weight.data), w.add_(1)),
    "other shape and type": lambda w, m: assign(w, w[:5].half()),
    "resize_": lambda w, m: w.requires_grad_(False).resize_(9, WIDTH)[5:].zero_(),
    "no data": lambda w, m: assign(w, w.new_empty(0)),
}


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_kind_of_write_lasts_and_leaves_the_file_alone(home, mode, device, tmp_path, caplog):
    model, resident, handle = pair(home, device, tmp_path)
    files = {it: it.read_bytes() for it in tmp_path.iterdir()}
    views = [it[0].weight.detach()[2:] for it in (model, resident)]
    for name, write in WRITES.items():
        moved = []
        for subject in (model, resident):
            torch.manual_seed(2)
            weight, version = subject[0].weight, subject[0].weight._version
            # A resident parameter doesn't survive new data that is an inference tensor.
            with torch.no_grad() if "data" in name or "type" in name else mode():
                write(weight, subject)
            moved.append(weight._version > version)
        assert moved[0] >= moved[1] and (moved[0] == moved[1] or "data" not in name), name
        assert_same(model, resident)
        assert torch.equal(*views), name
    assert all(it.read_bytes() == before for it, before in files.items())
    stats = handle.stats()
    assert all(stats.peak[it] <= stats.budget[it] for it in ("device", "host"))
    handle.undo(device)
    assert all(map(torch.equal, model.parameters(), resident.parameters()))


def test_a_write_that_autograd_forbids_raises_and_holds_no_lease(device, tmp_path):
    model, resident, _ = pair("host", device, tmp_path)
    with pytest.raises(RuntimeError, match="leaf Variable") as forbidden:
        model[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="size of tensor") as misshapen, torch.no_grad():
        model[0].weight.add_(torch.ones(3, device=device))
    assert forbidden.value and misshapen.value
    assert_same(model, resident)
    for subject in (model, resident):
        torch.manual_seed(2)
        nn.init.normal_(subject[0].weight)
    assert_same(model, resident)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_steps_on_given_gradients(options, device, tmp_path, caplog):
    model, resident, _ = pair("checkpoint", device, tmp_path)
    for subject in (model, resident):
        optimizer = torch.optim.AdamW(subject.parameters(), lr=0.1, **options)
        for weight in subject.parameters():
            weight.grad = weight.detach().sin()
        optimizer.step()
    assert_same(model, resident)
    assert "outside the budget" not in caplog.text


@pytest.mark.parametrize("home", HOMES)
@torch.no_grad()
def test_a_model_is_converted_and_stays_offloaded(home, device, tmp_path):
    model, resident, handle = pair(home, device, tmp_path)
    held, leases = model[0].weight, handle.stats().hits + handle.stats().misses
    assert (
        model.to(device).float() is model and handle.stats().hits + handle.stats().misses == leases
    )
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        x = torch.ones(3, WIDTH, dtype=dtype, device=device)
        assert torch.equal(model.to(dtype)(x), resident.to(dtype)(x))
        assert_same(model, resident)
    assert model[0].weight is held


@pytest.mark.parametrize("budgets", [(2, 6), (6, 0)])
@torch.no_grad()
def test_a_new_value_takes_the_room_of_the_old_where_there_is_no_other(budgets, device):
    model, resident = stack(), stack().to(device)
    offload(model, budgets[0] * LAYER, host_budget=budgets[1] * LAYER, device=device)
    for subject in (model, resident):
        subject[0].weight.add_(1)
        subject.half().float()
    assert_same(model, resident)


def test_a_move_to_another_device_is_refused_with_the_way_to_do_it(gpu, tmp_path):
    model, resident, _ = pair("host", gpu, tmp_path)
    with pytest.raises(memlane.InvalidError, match=r"undo\(device\)"):
        model.cpu()
    assert_same(model, resident)


@torch.no_grad()
def test_a_write_that_finds_no_room_loses_nothing(device, tmp_path, monkeypatch):
    monkeypatch.setattr("memlane.torch._offload.settings.default_spill_dir", lambda: None)
    resident, model = stack().to(device), stack()
    save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    offload(model, 2 * LAYER, checkpoint=path, host_budget=2 * LAYER, device=device)
    for subject in (model, resident):
        for index in (0, 1, 0):
            subject[index].weight.add_(1)
    for write in (
        lambda: model[2].weight.add_(1),
        lambda: assign(model[2].weight, ones(model[2].weight)),
        lambda: assign(model[0].weight, ones(model[0].weight, 100, WIDTH)),
    ):
        assert_same(model, resident)
        with pytest.raises(memlane.NoRoomError, match=r"new value of \d.weight.*`host_budget`"):
            write()
    assert model[2].weight._version == 0
    assert_same(model, resident)


def test_a_disk_that_fills_up_loses_no_write(tmp_path):
    script = """
import resource, signal, sys, torch, memlane.torch
from safetensors.torch import save_file
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(20)))
expected, x = [it.detach().clone() for it in model.parameters()], torch.ones(512)
save_file(model.state_dict(), path := sys.argv[1] + "/model.safetensors")
resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
options = {"host_budget": 0, "spill_dir": sys.argv[1], "checkpoint": path, "coding": "never"}
memlane.torch.offload(model, "4MiB", device="cpu", **options)
try:
    for found, other in zip(model.parameters(), expected):
        found.data.add_(1), other.add_(1)
except (memlane.NoRoomError, memlane.IoError):
    model(x)
    print(all(map(torch.equal, model.parameters(), expected)))
"""
    ran = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert ran.stdout == "True\n", ran.stderr


@pytest.mark.parametrize("home", ["host", "another type"])
def test_threads_that_write_to_one_weight_lose_no_write(home, device, tmp_path):
    model, resident, _ = pair(home, device, tmp_path)

    def work(subject, row):
        for layer in (*subject, *subject):
            layer.weight.data[row].add_(1)
            assert subject[0].weight.detach().isfinite().all()

    threads = [threading.Thread(target=work, args=(model, row)) for row in range(4)]
    for row, thread in enumerate(threads):
        thread.start()
        work(resident, row)
    for thread in threads:
        thread.join()
    assert_same(model, resident)


def test_an_ordinary_tensor_that_takes_a_weight_as_data_raises(device, tmp_path):
    model, _, _ = pair("host", device, tmp_path)
    other = nn.Parameter(torch.zeros(2, device=device))
    other.data = model[0].weight.data
    with pytest.raises(RuntimeError, match="given an offloaded weight as its"):
        other + 1


def test_a_pickle_sees_a_write_while_an_earlier_one_is_still_held(device):
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    residence = offload(model, 4 * LAYER, device=device)._lender.residence
    # The traceback of a failed save holds its data in this way.
    held, alias = [], model.weight.data
    residence._conceal(may_be_in_use=False)
    for value in (1, 2):
        alias.fill_(value)
        held.append(model.weight.__reduce_ex__(2))
        torch.save(model.state_dict(), saved := io.BytesIO())
        assert torch.load(io.BytesIO(saved.getvalue()))["weight"].eq(value).all()


def test_a_pickle_keeps_ties_and_sees_writes(device, tmp_path):
    model, resident, _ = pair("another type", device, tmp_path)
    for _ in range(2):
        for subject in (model, resident):
            subject[1].weight = subject[0].weight
            copy.copy(subject[0].weight).data.add_(1)
        torch.save(model.state_dict(), saved := io.BytesIO())
        found = torch.load(io.BytesIO(saved.getvalue()))
        assert all(torch.equal(found[key], it.cpu()) for key, it in resident.state_dict().items())
        assert found["0.weight"].data_ptr() == found["1.weight"].data_ptr()
