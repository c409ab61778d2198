"""Detects quantized weights that a loader has mistaken for unquantized values."""

from collections.abc import Iterable

import torch

from ...._errors import DataError
from .lazy import Lazy


def refuse_unscaled(models: Iterable[torch.nn.Module], files: dict[str, str]) -> None:
    """Raises an error if a quantized weight was cast and its scale was left unused.

    A library does that, with only a warning, when there is no `quantization_config`. `files` has
    the file of each tensor that the loader was given.
    """
    held = [it for model in models for it in (*model.parameters(), *model.buffers())]
    storages = [it.stored for it in held if isinstance(it, Lazy)]
    used = {key for it in storages for key in it.keys}
    scales = {key.rpartition(".")[0]: key for key in files if is_scale(key) and key not in used}
    for stored in (it for it in storages if _is_code(it.dtype) and not _is_code(it.used_as)):
        for key in stored.keys:
            if scale := scales.get(key.rpartition(".")[0]) or scales.get(key):
                raise DataError(
                    f"{key} in {files[key]} is of {stored.dtype}, and the loader has no use for "
                    f"{scale}, so it would run unscaled; the model needs a `quantization_config`",
                    "Checkpoint",
                    path=files[key],
                )


def is_scale(key: str) -> bool:
    return any(word in key.rpartition(".")[2] for word in ("scale", "absmax", "SCB"))


def _is_code(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)
