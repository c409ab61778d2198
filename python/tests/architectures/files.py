"""Tells which of a model's weights can't stay in its files."""

import re

import torch

# The library's conversions that only stack or split.
_LAYOUTS = {"MergeModulelist", "SplitModulelist", "Concatenate", "Chunk", "Split"}


def bytes_that_may_be_copied(model, saved_as, source):
    """The room for the weights that `from_pretrained` has cast, reordered, computed or changed."""
    targets = [
        pattern
        for it in model._weight_conversions
        if {type(step).__name__ for step in getattr(it, "operations", ())} - _LAYOUTS
        for pattern in it.target_patterns
    ]
    saved = dict(source.named_parameters())
    return sum(
        -(-it.nbytes // 4096) * 4096
        for name, it in model.named_parameters()
        if it.dtype != saved_as
        or any(re.search(pattern, name) for pattern in targets)
        or not torch.equal(it, saved.get(name, it).to(saved_as))
    )
