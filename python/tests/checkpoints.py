"""What the tests of `offload(checkpoint=)` share."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import memlane
from memlane.torch import offload

TINY = {"vocab_size": 500, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
TINY["num_hidden_layers"] = 2


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def assert_refused(model, checkpoint, words):
    before = [*model.parameters(), *model.modules()]
    with pytest.raises(memlane.DataError, match=words):
        offload(model, "1MiB", checkpoint=checkpoint)
    after = [*model.parameters(), *model.modules()]
    assert all(new is old for new, old in zip(after, before, strict=True))


def bits(tensor):
    return tensor.to("cpu", copy=True).contiguous().unsqueeze(-1).view(torch.uint8)


def assert_same_tensors(model, expected):
    ours, theirs = (it.state_dict() | dict(it.named_buffers()) for it in (model, expected))
    assert {it: ours[it].dtype for it in ours} == {it: theirs[it].dtype for it in theirs}
    assert [it for it in ours if not torch.equal(bits(ours[it]), bits(theirs[it]))] == []
    assert model.training == expected.training
