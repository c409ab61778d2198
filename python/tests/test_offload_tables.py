"""An embedding table that is larger than the device budget is read by rows."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from models import llama, logits, resident_logits
from safetensors.torch import save_file
from torch import nn

from memlane.torch import offload

ROWS, WIDTH = 40_000, 96
MODES = (torch.no_grad, torch.inference_mode, torch.enable_grad)
LOOKUPS = {
    "embedding": lambda w, i: F.embedding(i, w, padding_idx=-3),
    "built-in embedding": lambda w, i: torch.embedding(w, i.int()),
    "no index": lambda w, i: F.embedding(i[:0], w),
    "bags": lambda w, i: F.embedding_bag(i, w, mode="mean", padding_idx=7),
    "largest of bags": lambda w, i: F.embedding_bag(i, w, mode="max"),
    "weighted bags": lambda w, i: F.embedding_bag(
        i.view(-1), w, i.new_tensor([0, 2, 2]), mode="sum", per_sample_weights=w[9, :8] + 1
    ),
    "index_select": lambda w, i: w.index_select(0, i[0]),
    "index_select by name": lambda w, i: torch.index_select(w, dim=-2, index=i[0, 0]),
    "tensor": lambda w, i: w[-i - 1],
    "list": lambda w, i: w[[5, -1, 5], 3:9],
    "array": lambda w, i: w[i.cpu().numpy()],
    "pairs": lambda w, i: w[i[0], i[1] % WIDTH],
    "mask": lambda w, i: w[torch.arange(ROWS, device=i.device) % 30_000 == 7],
    "of a view": lambda w, i: F.embedding(i // 4, w[100::2, 8:40]),
    "one row": lambda w, i: w[i[0, 0]] * 2,
    "range": lambda w, i: w[77:80] @ w[11:14].T,
}


def tables(home, device, folder):
    torch.manual_seed(1)
    model = nn.Embedding(ROWS, WIDTH).bfloat16()
    options = {"host_budget": "32MiB"}
    if home == "spill":
        options = {"host_budget": 0, "spill_dir": folder}
    elif home != "host":
        save_file(model.state_dict(), folder / "model.safetensors")
        options["checkpoint"] = folder / "model.safetensors"
        model = model.float() if home == "another type" else model
    resident = copy.deepcopy(model).to(device)
    return model, resident, offload(model, "64KiB", device=device, **options)


@pytest.mark.parametrize("home", ["host", "spill", "checkpoint", "another type"])
@torch.no_grad()
def test_each_lookup_gives_the_resident_bits_from_a_few_rows(home, device, tmp_path, caplog):
    model, resident, handle = tables(home, device, tmp_path)
    index = torch.tensor([[7, 0, ROWS - 1, 7], [8, 9, 7, 123]], device=device)
    for (name, look_up), mode in itertools.product(LOOKUPS.items(), MODES):
        before = handle.stats().moved["file", "host"]
        with mode():
            found, expected = look_up(model.weight, index), look_up(resident.weight, index)
        assert torch.equal(found, expected) and found.stride() == expected.stride(), name
        assert handle.stats().moved["file", "host"] - before < model.weight.nbytes // 50, name
    assert (handle.stats().moved["file", "host"] > 0) == (home != "host")
    for wrong in (ROWS, -1):
        with pytest.raises(IndexError, match=f"index {wrong} is out of range .* of weight"):
            model(torch.tensor([1, wrong], device=device))
    assert handle.stats().peak["device"] <= 64 << 10 and "outside the budget" not in caplog.text


@pytest.mark.parametrize("home", ["host", "spill", "another type"])
@torch.no_grad()
def test_a_large_table_is_written_and_given_back(home, device, tmp_path):
    model, resident, handle = tables(home, device, tmp_path)
    index = torch.tensor([3, 4, 5, 6], device=device)
    for table in (model, resident):
        table.weight[3].zero_()
        table.weight[4:5].unfold(1, 2, 2).add_(1)
        F.embedding(index[2:3], table.weight, max_norm=0.5)
    assert torch.equal(model(index), resident(index))
    handle.undo(device)
    assert torch.equal(model.weight, resident.weight)


def test_a_head_that_is_tied_to_a_large_table_takes_a_copy_and_says_so(device, caplog):
    model = llama(tie_word_embeddings=True, num_hidden_layers=2)
    expected = resident_logits(model, device)
    handle = offload(model, "160KiB", device=device)
    assert model.lm_head.weight.nbytes > 160 << 10
    assert all(torch.equal(logits(model, device), expected) for _ in range(2))
    assert caplog.text.count("outside the budget") == 1 and "embed_tokens" in caplog.text
    assert handle.stats().peak["device"] <= 160 << 10
