"""A mixture's experts are paged: a token moves only the missing ones that it has chosen."""

import copy
import sys
import threading
from unittest import mock

import pytest
import torch
from models import loaded, mixture, on_meta, size_of

from memlane.torch import offload
from memlane.torch._offload import writing

pytestmark = pytest.mark.usefixtures("no_grad", "deterministic")
KINDS = ["eager", "batched_mm", "grouped_mm"]
OPTIONS = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
OPTIONS |= {"output_logits": True, "return_dict_in_generate": True}


def prompt(device, *shape):
    return torch.randint(1, 500, shape, generator=torch.Generator().manual_seed(3)).to(device)


def experts_of(model):
    return [it.mlp.experts for it in model.model.layers]


def dense_size(model):
    return size_of(model) - sum(map(size_of, experts_of(model)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("room", ["few slots", "half", "most", "disk"])
def test_prompts_batches_and_beams_give_the_resident_bits(kind, room, device, tmp_path):
    model = mixture(torch.bfloat16, kind)
    resident, options = copy.deepcopy(model).to(device), {}
    budget = int(size_of(model) * {"few slots": 0.21, "most": 0.9}.get(room, 0.5))
    if room == "disk":
        model.save_pretrained(tmp_path)
        model = on_meta(tmp_path, dtype=torch.bfloat16, experts_implementation=kind)
        options = {"checkpoint": tmp_path, "host_budget": 0}
    offloaded = offload(model, budget, device=device, **options)
    for shape, beams in [((1, 3), 1), ((1, 100), 1), ((7, 4), 1), ((2, 5), 4), ((1, 100), 1)]:
        ours, theirs = (
            torch.stack(it.generate(prompt(device, *shape), num_beams=beams, **OPTIONS).logits)
            for it in (model, resident)
        )
        assert torch.equal(ours, theirs), (shape, beams)
    stats = offloaded.stats()
    assert stats.peak["device"] <= budget and stats.rows.misses > 0 and stats.rows.hits > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_moves_no_more_than_its_missed_experts(kind, device):
    model = mixture(torch.bfloat16, kind, tie_word_embeddings=True)
    expert, chosen = size_of(experts_of(model)[0]) // 32, []
    offloaded = offload(model, dense_size(model) + 3 * 13 * expert, device=device, coding="never")
    model(prompt(device, 1, 100))
    for token in (1, 2, 3):
        model(torch.tensor([[token]], device=device))
    for experts in experts_of(model):
        experts.register_forward_pre_hook(lambda _, args: chosen.extend(args[1].flatten().tolist()))

    def token(number):
        moved, before = loaded(offloaded), offloaded.stats().rows
        model(torch.tensor([[number]], device=device))
        return loaded(offloaded) - moved, offloaded.stats().rows - before

    moved, rows = token(7)
    # Each expert is a row of two tables.
    assert (rows.passes, rows.hits + rows.misses) == (1, 2 * len(chosen))
    assert 0 < moved == rows.bytes_per_token <= len(chosen) * expert
    moved, rows = token(7)
    assert (moved, rows.misses, rows.hits_per_token) == (0, 0, 12)


def test_a_long_prompt_streams_each_layer_whole_and_once(device):
    model = mixture(torch.bfloat16, num_hidden_layers=6, tie_word_embeddings=True)
    offloaded = offload(model, size_of(model) // 3, device=device)
    for length in (1, 1, 1, 100, 1):
        model(prompt(device, 1, length))
    moved, before = loaded(offloaded), offloaded.stats().rows
    model(prompt(device, 1, 100))
    assert offloaded.stats().rows == before
    assert 0 < loaded(offloaded) - moved <= sum(map(size_of, experts_of(model)))


def test_an_expert_that_is_out_of_range_is_an_error():
    model, device = mixture(), "cpu"
    offload(model, size_of(model) // 2, device=device)
    model(prompt(device, 1, 2))
    table = experts_of(model)[0].down_proj
    with pytest.raises(IndexError, match="32"):
        table[torch.tensor([1, 32], device=device)]
    assert torch.equal(table[torch.tensor([-1], device=device)][0], table[31].clone())


def test_rows_follow_a_write_to_their_table(device):
    model = mixture()
    resident = copy.deepcopy(model).to(device)
    offload(model, size_of(model) // 2, device=device)
    for _ in range(3):
        assert torch.equal(*(it(prompt(device, 1, 2)).logits for it in (model, resident)))
        for experts in (*experts_of(model), *experts_of(resident)):
            experts.down_proj.mul_(1.5)


@pytest.mark.parametrize(
    ("allocation", "length"), [("searchsorted", 1), ("empty", 1), ("arange", 100)]
)
def test_a_budget_gives_way_to_an_allocation_within_a_lookup(allocation, length, device):
    model = mixture()
    expected = copy.deepcopy(model).to(device)(prompt(device, 1, length)).logits
    offloaded, threads = offload(model, size_of(model) * 9 // 10, device=device), []
    for _ in range(3):
        model(prompt(device, 1, 1))
    theirs, is_in_experts = getattr(torch, allocation), []

    def allocate(*args, **kwargs):
        if is_in_experts and not threads and "paging" in sys._getframe(1).f_globals["__name__"]:
            threads.append(threading.Thread(target=offloaded._lender.residence._give_way))
            threads[0].start()
            threads[0].join(5)
            assert not threads[0].is_alive()
        return theirs(*args, **kwargs)

    experts_of(model)[1].register_forward_pre_hook(lambda *_: is_in_experts.append(True))
    with mock.patch.object(torch, allocation, allocate):
        assert torch.equal(model(prompt(device, 1, length)).logits, expected) and threads


def test_rows_that_a_thread_takes_during_a_write_do_not_outlast_it(device, tmp_path):
    resident = mixture()
    resident.save_pretrained(tmp_path)
    model = on_meta(tmp_path)
    offload(model, size_of(model) // 2, device=device, checkpoint=tmp_path, host_budget="9MiB")
    # A long prompt leaves room, so the write ends no table.
    for length in (1, 1, 1, 100):
        model(prompt(device, 1, length))
    table, index = experts_of(model)[0].down_proj, torch.tensor([1], device=device)
    reader, point = threading.Thread(target=lambda: table[index]), writing._point

    def point_later(*args):
        reader.start()
        reader.join(0.2)
        point(*args)

    with mock.patch.object(writing, "_point", point_later):
        table.mul_(2)
    reader.join()
    assert torch.equal(table[index][0].cpu(), experts_of(resident)[0].down_proj[1] * 2)
