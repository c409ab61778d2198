"""Tells from values alone which of a model's weights could have stayed in its files."""

import torch
from safetensors.torch import load_file

# Shorter pieces aren't worth reading from a file one by one.
_LEAST_RUN = 32


def bytes_that_must_be_copied(model, folder):
    """The room for the weights that aren't made of runs of the file's bytes."""
    saved = load_file(folder / "model.safetensors")
    by_sum = {_summary(it) for it in saved.values()}
    data = (folder / "model.safetensors").read_bytes()
    types = {it.dtype for it in saved.values()}

    def is_in_file(weight):
        if weight.dtype not in types:
            return False
        flat = weight.detach().flatten()
        if _summary(flat) in by_sum:
            return True
        own = flat.view(torch.uint8).numpy().tobytes()
        starts = (0, len(own) // 2 // _LEAST_RUN * _LEAST_RUN, len(own) - _LEAST_RUN)
        return all(own[at : at + _LEAST_RUN] in data for at in starts)

    return sum(-(-it.nbytes // 512) * 512 for it in model.parameters() if not is_in_file(it))


def _summary(tensor):
    return hash(tensor.flatten().view(torch.uint8).numpy().tobytes())
