"""The tensors that a loader gets, held against those that safetensors reads."""

import copy
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

import memlane
from memlane.torch._offload.loading.lazy import Lazy
from memlane.torch._offload.loading.load import Load


@pytest.fixture
def both(tmp_path):
    torch.manual_seed(0)
    save_file({name: torch.randn(4, 6, 32) for name in "abc"}, tmp_path / "a.safetensors")
    store = memlane.Store("cpu", host_budget="16MiB")
    lazy, _ = Load(store, torch.device("cpu")).open(tmp_path / "a.safetensors")
    return lazy, load_file(tmp_path / "a.safetensors")


def from_its_buffer(lazy):
    data = torch.empty(lazy.nbytes, dtype=torch.uint8)
    lazy.in_files().read_into(data)
    return data.view(lazy.dtype).as_strided(lazy.shape, torch.empty_like(lazy).stride())


IN_FILES = {
    "rows": lambda t: t["a"][1:3],
    "columns": lambda t: t["a"][:, 2:5, 8:24].contiguous(),
    "a box that is no copy": lambda t: t["a"][1:, :, 16:],
    "experts": lambda t: torch.cat([torch.stack(list(t[it])) for it in "ab"], 1),
    "side by side": lambda t: torch.cat([t["a"], t["b"][..., :8], t["c"]], -1),
    "a chunk of a join": lambda t: torch.stack(list(t.values()), 1).chunk(2, 2)[1].contiguous(),
    "a transposed view": lambda t: t["a"][2].T,
    "another type's view": lambda t: t["a"].view(torch.int16)[1],
}


@pytest.mark.parametrize("case", IN_FILES)
def test_what_is_stacked_or_split_stays_in_the_files(both, case):
    ours, theirs = (IN_FILES[case](it) for it in both)
    assert torch.equal(from_its_buffer(ours), theirs) and ours.stride() == theirs.stride()


def random_step(choose):
    dim, kind = choose.randrange(3), choose.choice([torch.bfloat16, torch.float16, torch.float32])
    start = choose.randrange(2)
    return choose.choice(
        [
            lambda x, t: x.transpose(0, dim),
            lambda x, t: x.narrow(dim, start * (x.shape[dim] // 2), max(x.shape[dim] // 2, 1)),
            lambda x, t: x[..., :: start + 1],
            lambda x, t: x.contiguous(),
            lambda x, t: x.to(kind),
            lambda x, t: torch.cat([x, x], dim),
            lambda x, t: torch.stack([x[0], x[-1]], dim),
            lambda x, t: x.reshape(x.shape[::-1]),
            lambda x, t: x.clone().mul_(3),
            lambda x, t: x + t["b"][0, 0, 0],
        ]
    )


def test_any_chain_of_operations_gives_the_values_and_strides_of_real_tensors(both):
    choose = random.Random(1)
    for _ in range(150):
        steps = [random_step(choose) for _ in range(5)]
        ours, theirs = (it["a"] for it in both)
        for step in steps:
            ours, theirs = step(ours, both[0]), step(theirs, both[1])
        assert torch.equal(ours, theirs) and ours.dtype == theirs.dtype
        assert all(
            a == b or n == 1
            for a, b, n in zip(ours.stride(), theirs.stride(), ours.shape, strict=True)
        )
        if isinstance(ours, Lazy) and not ours.stored.casts and ours.in_files() is not None:
            assert torch.equal(from_its_buffer(ours), theirs)


def test_a_write_shows_in_views_and_not_in_copies_or_the_file(both, tmp_path):
    def work(tensors):
        whole = torch.nn.Parameter(tensors["a"], requires_grad=False)
        view, clone, deep = whole[1], whole.clone(), copy.deepcopy(whole)
        whole.data[1, 2:4].zero_()
        torch.add(tensors["b"][0], 1, out=whole[3])
        other = torch.nn.Parameter(tensors["c"], requires_grad=False)
        other.data = torch.ones(3, dtype=torch.float16)
        tensors["b"].unsqueeze_(0)
        return whole, view, clone, deep, other, tensors["b"]

    before = (tmp_path / "a.safetensors").read_bytes()
    for ours, theirs in zip(work(both[0]), work(both[1]), strict=True):
        assert ours.tolist() == theirs.tolist()
    assert (tmp_path / "a.safetensors").read_bytes() == before


def test_calls_that_may_be_views_also_work_below_autograd(both):
    with torch._C._AutoDispatchBelowAutograd():
        ours, theirs = (it["a"].mT.reshape(4, -1).to("cpu", torch.float16) for it in both)
    assert torch.equal(ours, theirs)


def test_a_loader_that_wants_an_address_gets_an_error_and_no_null_pointer(both):
    with pytest.raises(memlane.InvalidError, match="address of a,"):
        both[0]["a"].data_ptr()


def test_an_ordinary_parameter_that_is_given_lazy_data_raises_at_its_use(both):
    parameter = torch.nn.Parameter(torch.zeros(1))
    parameter.data = both[0]["a"]
    with pytest.raises(RuntimeError, match="still in its file"):
        parameter.sum()
