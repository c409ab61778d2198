"""No write under a read lease is lost, and no tensor outlives its lease in silence."""

import copy
import io
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.dlpack import to_dlpack

import memlane
from memlane.torch import read, write

WAS_WRITTEN = "written to under a read lease"
VALUES = torch.arange(16.0).view(4, 4)


@pytest.fixture
def store(device):
    return memlane.Store(device, device_budget="1MiB", host_budget="1MiB", lease_timeout=0.2)


@pytest.fixture
def buffer(store):
    return store.put(VALUES)


def contents(buffer, **where):
    with read(buffer, **where) as tensor:
        return tensor.to("cpu", copy=True)


WRITES = {
    "method": lambda t: t.add_(1),
    "operator": lambda t: t.__imul__(2),
    "item": lambda t: t.__setitem__(0, 5),
    "out": lambda t: torch.neg(t, out=t),
    "view": lambda t: t.T[1:].unbind()[0].zero_(),
    "data": lambda t: t.data.zero_(),
    "option": lambda t: F.dropout(t, inplace=True),
    "list": lambda t: torch._foreach_add_([t], 1),
    "statistics": lambda t: F.batch_norm(t + 1, t[0], t[1], training=True),
    "parameter": lambda t: torch.nn.init.ones_(torch.nn.Parameter(t)),
    "shallow copy": lambda t: copy.copy(t).zero_(),
    "base": lambda t: t[0]._base.zero_(),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_under_a_read_lease_raises_before_it_happens(buffer, name):
    with read(buffer) as tensor, pytest.raises(memlane.InvalidError, match="would write"):
        WRITES[name](tensor)
    assert contents(buffer).equal(VALUES)


def test_dropout_in_place_is_no_write_outside_training(buffer):
    with read(buffer) as tensor:
        assert torch.nn.Dropout(inplace=True).eval()(tensor).cpu().equal(VALUES)
        with pytest.raises(memlane.InvalidError, match="would write"):
            torch.nn.RReLU(inplace=True).eval()(tensor)


def test_arrays_over_a_read_lease_are_not_writeable_and_copies_are(buffer):
    with read(buffer, host=True) as tensor:
        for array in (tensor.numpy(), np.asarray(tensor), tensor[1].numpy(force=True)):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = -1
        np.asarray(tensor, dtype="f8")[0] = -1
        tensor.clone().numpy()[0] = -1
    assert contents(buffer).equal(VALUES)


def test_a_read_tensor_is_otherwise_an_ordinary_one(buffer, device):
    want = VALUES.to(device)
    with read(buffer) as tensor, buffer.read() as lease:
        assert tensor.data_ptr() == torch.from_dlpack(lease).data_ptr()
        assert (repr(tensor), f"{tensor[1, 1]:.2f}") == (repr(want), "5.00")
        assert F.linear(want.T, tensor).equal(F.linear(want.T, want))
        assert tensor.max(0).indices.tolist() == [3] * 4
        assert tensor.to_sparse().to_dense().equal(want)
        assert torch.vmap(torch.dot)(tensor, tensor).equal((want * want).sum(1))
        assert tensor[0].unsqueeze_(0).shape == (1, 4)
        saved = io.BytesIO()
        torch.save(tensor, saved)
        copies = [tensor + 0, tensor.clone(), tensor.T.contiguous().T, copy.deepcopy(tensor)]
        copies += [pickle.loads(pickle.dumps(tensor)), torch.load(io.BytesIO(saved.getvalue()))]
    for found in copies:
        assert type(found) is torch.Tensor and found.add_(1).equal(want + 1)
    assert contents(buffer).equal(VALUES)


def test_a_read_tensor_can_be_a_parameter(buffer, device):
    layer = torch.nn.Linear(4, 4, bias=False, device=device)
    with read(buffer) as tensor:
        layer.weight = torch.nn.Parameter(tensor)
    layer(torch.ones(4, device=device)).sum().backward()
    assert layer.weight.grad.equal(torch.ones(4, 4, device=device))
    assert type(copy.deepcopy(layer).weight) is torch.nn.Parameter
    with pytest.raises(memlane.InvalidError, match="would write"):
        torch.optim.SGD(layer.parameters()).step()

    # A conversion gives it memory of its own.
    torch.optim.SGD(layer.double().parameters(), lr=1).step()
    assert layer.weight.cpu().equal(VALUES.double() - 1)
    assert contents(buffer).equal(VALUES)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_takes_its_fused_path_for_a_read_tensor(store, device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device)
    encoder, batch = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    padding = (torch.arange(5) >= torch.tensor([[3], [5]])).to(device)
    with torch.no_grad(), read(store.put(batch)) as tensor:
        for model in (encoder, encoder.layers[0]):
            want = model(batch.to(device), src_key_padding_mask=padding)
            assert model(tensor, src_key_padding_mask=padding).equal(want)


def test_another_subclass_keeps_its_turn(buffer, device):
    class Tagged(torch.Tensor):
        pass

    with read(buffer) as tensor:
        total = tensor + torch.ones(4, device=device).as_subclass(Tagged)
    assert type(total) is Tagged and total.tolist() == (VALUES + 1).tolist()


def as_data_of_another(tensor):
    other = tensor.new_empty(0)
    other.data = tensor
    return other


SEEN = {
    "storage": lambda t: t.new_empty(0).set_(t.untyped_storage()),
    "protocol": torch.from_dlpack,
}
UNSEEN = {
    "capsule": lambda t: torch.from_dlpack(to_dlpack(t)),
    "cast": lambda t: t.as_subclass(torch.Tensor),
    "data": as_data_of_another,
}


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("name", SEEN | UNSEEN)
def test_a_write_that_gets_past_the_tensor_is_found(buffer, device, name, host):
    def attempt():
        with read(buffer, host=host) as tensor:
            (SEEN | UNSEEN)[name](tensor).view(-1)[-1] += 1

    if name in UNSEEN and device.type == "cuda" and not host:
        attempt()
    else:
        with pytest.raises(memlane.InvalidError, match=WAS_WRITTEN):
            attempt()
    with pytest.raises(memlane.InvalidError, match=WAS_WRITTEN):
        buffer.read(check=False)


@pytest.mark.parametrize("mend", ["write", "discard"])
def test_a_changed_buffer_is_unreadable_until_it_is_written_anew(buffer, mend):
    with pytest.raises(memlane.InvalidError, match=WAS_WRITTEN), buffer.read() as lease:
        torch.from_dlpack(lease).add_(1)
    for lease in (buffer.read, buffer.read_host, buffer.as_bytes().read):
        with pytest.raises(memlane.InvalidError, match=WAS_WRITTEN):
            lease()
    if mend == "discard":
        buffer.discard()
        with pytest.raises(memlane.InvalidError, match="holds no data"):
            buffer.read()
    with write(buffer) as tensor:
        tensor.fill_(3)
    assert (contents(buffer) == 3).all() and (contents(buffer, host=True) == 3).all()


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_write_after_the_with_fails_the_next_read(buffer, host, is_kept):
    with buffer.read_host() if host else buffer.read() as lease:
        tensor = torch.from_dlpack(lease)
    assert contents(buffer).equal(VALUES)
    tensor.add_(1)
    if not is_kept:
        del tensor
    with pytest.raises(memlane.InvalidError, match=WAS_WRITTEN):
        contents(buffer, host=not host)


def test_a_writer_is_told_once_of_a_change_that_nobody_has_heard_of(buffer):
    torch.from_dlpack(buffer.read()).add_(1)
    with pytest.raises(memlane.InvalidError, match=WAS_WRITTEN):
        buffer.write()
    with write(buffer) as tensor:
        tensor.zero_()
    assert not contents(buffer).any()


def test_an_unchecked_read_is_not_fingerprinted(buffer):
    with read(buffer, check=False) as tensor:
        tensor.as_subclass(torch.Tensor).add_(1)
    assert contents(buffer).equal(VALUES + 1)


def summed_from_cpp(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.sum()


@pytest.mark.parametrize("lease", [read, write])
def test_a_tensor_past_its_with_raises_and_holds_no_lease(buffer, lease):
    with lease(buffer, host=True) as tensor:
        kept = tensor.cpu().float().contiguous()
    assert (kept.shape, repr(kept)) == ((4, 4), "Expired(shape=(4, 4), dtype=torch.float32)")
    uses = [torch.sum, np.asarray, pickle.dumps, copy.deepcopy, torch.nn.Parameter, list]
    uses += [torch.tensor, torch.Tensor, torch.from_dlpack, buffer_of, lambda it: it.data_ptr()]
    uses += [
        lambda it: torch.ones(4, 4).copy_(it),
        lambda it: F.linear(VALUES, it),
        summed_from_cpp,
    ]
    for use in uses:
        with warnings.catch_warnings(), pytest.raises(memlane.InvalidError, match="lease ended"):
            warnings.simplefilter("ignore")
            use(kept)
    for use in (to_dlpack, lambda it: setattr(torch.ones(1), "data", it)):
        with pytest.raises((RuntimeError, BufferError)):
            use(kept)
    buffer.write().release()


def buffer_of(tensor):
    return memlane.Store("cpu", device_budget="1MiB").put(tensor)


@pytest.mark.parametrize("lease", [read, write])
def test_a_tensor_that_autograd_saved_stays_right_until_the_backward_pass(buffer, device, lease):
    scale = torch.ones(4, 4, device=device, requires_grad=True)
    with lease(buffer) as tensor:
        loss = (tensor * scale).sum()
    with pytest.raises(memlane.DeadlineError):
        buffer.write()
    loss.backward()
    assert scale.grad.cpu().equal(VALUES)
    buffer.write().release()


def test_leases_work_in_inference_mode(buffer):
    with torch.inference_mode(), read(buffer) as tensor:
        row = tensor[1]
        with pytest.raises(memlane.InvalidError, match="would write"):
            row.zero_()
    assert row.tolist() == [4, 5, 6, 7]


def test_a_refused_thread_is_an_error_of_ours():
    script = """
import memlane
try:
    memlane.Store("cpu")
except memlane.Error as error:
    print(error.call)
"""
    # No thread gets a stack of this size.
    command = ["env", f"RUST_MIN_STACK={1 << 60}", sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True) == "pthread_create\n"
