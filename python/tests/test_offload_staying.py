"""A weight that stays on the device is an ordinary tensor, and the others stream around it."""

import copy
import ctypes
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from models import llama, loaded, logits, on_meta, size_of
from torch import nn

import memlane
from memlane.torch import handle, offload
from memlane.torch._offload import calling

WIDTH = 128
LAYER = WIDTH * WIDTH * 4

pytestmark = pytest.mark.usefixtures("no_grad")


def stack(layers):
    torch.manual_seed(layers)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))).eval()


def is_ordinary(tensor):
    return type(tensor) is nn.Parameter and tensor.data_ptr() != 0


def run(model, device, passes=3):
    return [model(torch.ones(WIDTH, device=device)) for _ in range(passes)][-1]


def test_a_model_that_fits_has_ordinary_weights_and_takes_no_lease(device):
    model = llama(tie_word_embeddings=True)
    expected = logits(copy.deepcopy(model).to(device), device)
    offloaded = offload(model, size_of(model) * 2, device=device)
    before = offloaded.stats()
    assert all(
        is_ordinary(it) and it.device == device and not vars(it) for it in model.parameters()
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(logits(model, device), expected)
    after = offloaded.stats()
    assert (after.hits, after.misses, after.pinned) == (before.hits, before.misses, 0)
    assert handle(model.model.layers[0]) is offloaded
    assert torch.equal(logits(pickle.loads(pickle.dumps(model)), device), expected)


@pytest.mark.parametrize("share", [0.9, 0.5])
def test_the_weights_that_stream_are_few_and_spread_over_the_pass(share, device):
    model = stack(80)
    expected, budget = run(copy.deepcopy(model).to(device), device), int(80 * share)
    offloaded = offload(model, budget * LAYER, device=device)
    assert torch.equal(run(model, device), expected)
    streams = [not is_ordinary(it) for it in model.parameters()]
    assert sum(streams) == 80 - budget + 4
    assert all(abs(sum(streams[at : at + 20]) - sum(streams) / 4) <= 1 for at in range(0, 80, 20))
    assert offloaded.stats().peak["device"] <= budget * LAYER


@pytest.mark.parametrize("percent", [10, 15, 25, 50, 90])
def test_no_pass_moves_a_weight_twice(percent, device):
    model = llama(num_hidden_layers=8)
    offloaded = offload(model, size_of(model) * percent // 100, device=device)
    for _ in range(4):
        logits(model, device)
    streamed, before = (
        sum(it.nbytes for it in model.parameters() if not is_ordinary(it)),
        loaded(offloaded),
    )
    for _ in range(4):
        logits(model, device)
    assert loaded(offloaded) - before <= 4 * streamed + 2 * size_of(model.lm_head)


def test_a_part_that_no_pass_takes_leaves_its_room_to_the_others(device):
    model = stack(30)
    model[0].unused = nn.ModuleList([stack(30)])
    offloaded = offload(model, 32 * LAYER, device=device)
    run(model, device)
    assert all(is_ordinary(it.weight) for it in model)
    before = loaded(offloaded)
    run(model, device)
    assert loaded(offloaded) == before
    assert torch.equal(run(model[0].unused[0], device), run(stack(30).to(device), device))


WRITES = {
    "in place": lambda it: it.mul_(2),
    "through data": lambda it: it.data.mul_(2),
    "new data": lambda it: setattr(it, "data", it.data * 2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("home", ["memory", "checkpoint"])
def test_a_write_lasts_when_another_model_takes_the_budget(write, home, device, tmp_path):
    resident = llama(num_hidden_layers=2)
    resident.save_pretrained(tmp_path)
    model = copy.deepcopy(resident) if home == "memory" else on_meta(tmp_path)
    checkpoint = None if home == "memory" else tmp_path
    offloaded = offload(model, size_of(resident) * 2, device=device, checkpoint=checkpoint)
    for it in (model, resident.to(device)):
        assert is_ordinary(it.lm_head.weight)
        WRITES[write](it.lm_head.weight)
    assert torch.equal(logits(model, device), logits(resident, device))

    offloaded._lender.residence.release()
    budget = offloaded.stats().budget["device"]
    offloaded._store.set_device_budget(0)
    assert offloaded.stats().used["device"] == 0
    offloaded._store.set_device_budget(budget)
    assert torch.equal(logits(model, device), logits(resident, device))
    offloaded.undo()
    assert torch.equal(model.lm_head.weight, resident.lm_head.weight.cpu())


def test_a_view_keeps_its_weight_in_place_while_others_take_turns(device):
    first, second = stack(24), stack(32)
    expected = [run(copy.deepcopy(it).to(device), device) for it in (first, second)]
    value = first[5].weight.clone().to(device)
    offloaded = offload([first, second], 32 * LAYER, device=device)
    run(first, device)
    view, other = first[5].weight[3], first[6].weight
    assert is_ordinary(other) and torch.equal(run(second, device, 4), expected[1])
    assert not is_ordinary(other) and torch.equal(view, value[3])
    assert torch.equal(run(first, device), expected[0]) and is_ordinary(other)
    view.zero_()
    run(second, device)
    assert not first[5].weight[3].any()
    offloaded.undo()
    assert not view.any() and not first[5].weight[3].any()
    assert offloaded.stats().peak["device"] <= 32 * LAYER


def test_a_budget_that_falls_in_mid_pass_takes_only_weights_that_nothing_uses(device):
    model = stack(8)
    expected = run(copy.deepcopy(model).to(device), device)
    offloaded, held, found = offload(model, device=device), model[6].weight, []

    def fall(*_):
        offloaded._lender.limit.set_range(4 * LAYER, 4 * LAYER)
        found.extend(map(is_ordinary, model.parameters()))

    hook = model[2].register_forward_pre_hook(fall)
    assert torch.equal(run(model, device, 1), expected) and is_ordinary(held)
    assert found == [it in (2, 6) for it in range(8)]
    hook.remove()
    assert torch.equal(run(model, device), expected)


def test_only_weights_whose_use_would_not_show_are_named_before_a_capture():
    model = stack(8)
    torch.compiler.reset()
    residence, view = offload(model, device="cpu")._lender.residence, model[5].weight[1]
    assert [it.name for it in residence.before_capture()] == ["5.weight"] and view.any()
    assert not is_ordinary(model[0].weight)
    torch.compile(torch.nn.Tanh(), backend="eager")(view)
    assert len(residence.before_capture()) == 8
    torch.compiler.reset()


class ByAddress(nn.Module):
    """Its kernel is a `memmove`."""

    def __init__(self, value):
        super().__init__()
        self.weight = nn.Parameter(torch.full((WIDTH, WIDTH), float(value)), requires_grad=False)

    def address(self):
        return self.weight[1].data_ptr()

    def forward(self, x):
        row = torch.empty(WIDTH)
        ctypes.memmove(row.data_ptr(), self.address(), row.nbytes)
        return x + row


class Writer(ByAddress):
    def forward(self, x):
        x = super().forward(x)
        ctypes.memset(self.address(), 0, 4)
        return x


class Changer(ByAddress):
    def forward(self, x):
        x = super().forward(x)
        self.weight.add_(1)
        return x


class Mixer(ByAddress):
    """Each way of reading must see what each way of writing has just written."""

    def forward(self, x):
        early = self.address()
        self.weight.add_(1)
        x = super().forward(x)
        x = x + ctypes.c_float.from_address(early).value
        ctypes.memset(early, 0, 8)
        x = x + self.weight[1] + nn.functional.linear(x, self.weight) / 1000
        self.weight.mul_(0.5)
        return super().forward(x)


class Nested(ByAddress):
    """Its child takes the same weight's address, and returns before the last write."""

    def __init__(self, value):
        super().__init__(value)
        self.child = Writer(value)
        self.child.weight = self.weight

    def forward(self, x):
        early = self.address()
        x = self.child(x)
        ctypes.memset(early + 4, 0, 4)
        return x + self.weight[1]


def test_two_threads_write_through_one_weights_address():
    model, both = nn.Sequential(*map(ByAddress, range(1, 13))), threading.Barrier(2, timeout=30)
    offload(model, LAYER, device="cpu")

    def forward(column):
        address = model[3].address()
        both.wait()
        if column:
            threads[0].join()
        ctypes.memset(address + 4 * column, 0, 4)

    model[3].forward = forward
    threads = [threading.Thread(target=model[3], args=(it,)) for it in (0, 1)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert not is_ordinary(model[3].weight) and model[3].weight[1, :3].tolist() == [0, 0, 4]


@pytest.mark.parametrize("error", [memlane.NoRoomError("no room", "NoRoom"), KeyboardInterrupt()])
def test_a_write_through_an_address_lasts_even_if_storing_it_fails(monkeypatch, caplog, error):
    def refuse(*_):
        raise error

    model, resident = (nn.Sequential(*map(Writer, range(1, 5))) for _ in range(2))
    offload(model, LAYER, device="cpu")
    monkeypatch.setattr("memlane.torch._offload.addresses.replace_buffer", refuse)
    assert torch.equal(run(model, "cpu"), run(resident, "cpu"))
    assert "keeping a kernel's write" in caplog.text


class Keeper(ByAddress):
    def address(self):
        return vars(self).setdefault("kept", self.weight[1].data_ptr())


@pytest.mark.parametrize("kind", [ByAddress, Writer, Changer, Mixer, Nested, Keeper])
def test_a_kernel_that_takes_a_raw_pointer_works_on_a_streamed_weight(kind):
    model, resident = (nn.Sequential(*map(kind, range(1, 13))) for _ in range(2))
    offload(model, 2 * LAYER, device="cpu")
    for _ in range(4):
        assert torch.equal(run(model, "cpu", 1), run(resident, "cpu", 1))
    if kind is not Keeper:
        with pytest.raises(memlane.InvalidError, match="only while a module is being called"):
            model[0].weight.data_ptr()


def test_exposing_weights_leaves_a_busy_thread_no_long_turn(device):
    """PyTorch's calls give up the GIL, and would then wait for that long to have it back."""
    intervals = set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            intervals.add(sys.getswitchinterval())
            return func(*args, **kwargs or {})

    model = stack(2)
    with Watch():
        offload(model, 4 * LAYER, device=device)
    assert is_ordinary(model[0].weight) and intervals == {sys.getswitchinterval()}


def test_weights_that_another_thread_is_using_are_left_as_they_are(device):
    model = stack(4)
    offload(model, 8 * LAYER, device=device)
    is_in, may_go = threading.Event(), threading.Event()
    model[2].register_forward_pre_hook(lambda *_: is_in.set() or (may_go.wait(10) and None))
    thread = threading.Thread(target=run, args=(model, device, 1))
    thread.start()
    assert is_in.wait(10)
    model.to(device)
    is_left = is_ordinary(model[2].weight)
    may_go.set()
    thread.join()
    assert is_left


def test_a_pass_that_takes_new_data_and_a_write_do_not_wait_for_each_other(device):
    model = stack(4)
    lender = offload(model, 8 * LAYER, device=device)._lender
    model[0].weight.data = model[0].weight * 2
    thread = threading.Thread(target=run, args=(model, device, 1))
    # A write has this lock when it asks the weights that stay to make room.
    with lender.writing:
        thread.start()
        thread.join(0.2)
        if is_free := lender.residence._lock.acquire(blocking=False):
            lender.residence._lock.release()
    thread.join()
    assert is_free


@pytest.mark.parametrize("room", [16, 24])
def test_weights_take_each_others_data(room, device):
    model, resident = stack(20), stack(20).to(device)
    offloaded = offload(model, room * LAYER, device=device)
    run(model, device)
    for weights in (list(it.parameters()) for it in (model, resident)):
        values = [it.data for it in weights]
        for weight, value in zip(weights, values[1:] + values[:1], strict=True):
            weight.data = value
    assert torch.equal(run(model, device), run(resident, device))
    offloaded.undo(device)
    assert torch.equal(run(model, device), run(resident, device))


def test_new_data_is_offloaded_once_no_graph_holds_its_weight(device):
    model = stack(4)
    offloaded = offload(model, 8 * LAYER, device=device)
    with torch.enable_grad():
        output = run(model, device, 1)
    model[0].weight.data = model[0].weight * 2
    run(model, device)
    del output
    run(model, device, 1)
    offloaded._lender.residence.conceal()
    assert not is_ordinary(model[0].weight)


@pytest.mark.parametrize("write", WRITES)
def test_an_undo_keeps_a_write_while_the_weights_are_held(write, device, tmp_path):
    resident = llama(num_hidden_layers=1)
    resident.save_pretrained(tmp_path)
    model = on_meta(tmp_path)
    offloaded = offload(model, size_of(resident) * 2, device=device, checkpoint=tmp_path)
    held = model.state_dict()
    WRITES[write](model.lm_head.weight)
    offloaded.undo()
    assert held and torch.equal(model.lm_head.weight, resident.lm_head.weight * 2)


def test_a_weights_version_never_goes_back(device):
    model = stack(2)
    offload(model, 4 * LAYER, device=device)
    for writes in (1, 2):
        model[0].weight.mul_(2)
        model.to(device)
        assert is_ordinary(model[0].weight) and model[0].weight._version == writes


def test_an_address_that_a_module_took_of_an_ordinary_weight_lasts():
    first, resident = (nn.Sequential(*map(Keeper, range(1, 5))) for _ in range(2))
    second = stack(12)
    offload([first, second], 14 * LAYER, device="cpu")
    # It takes no address until its weights are ordinary.
    first.forward = lambda x: sum(it.weight.sum() for it in first) + x
    run(first, "cpu")
    del first.forward
    assert is_ordinary(first[0].weight)
    for model in (first, second):
        run(model, "cpu")
    assert torch.equal(run(first, "cpu", 1), run(resident, "cpu", 1))


def test_a_weight_is_not_exposed_under_another_threads_operation(device):
    model = stack(4)
    expected = model[0].weight.to(device) * 2
    residence = offload(model, 8 * LAYER, device=device)._lender.residence
    residence.conceal()
    theirs = calling.leased

    def after_a_pass(sources):
        with mock.patch.object(calling, "leased", theirs), ThreadPoolExecutor(1) as pool:
            pool.submit(run, model, device, 1).result()
        return theirs(sources)

    with mock.patch.object(calling, "leased", after_a_pass):
        assert torch.equal(model[0].weight * 2, expected) and is_ordinary(model[1].weight)
