"""Replaces the functions through which `transformers` reads files and assigns parameters."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from ...._errors import DataError, UnsupportedError
from . import gguf, quantizers
from .lazy import Lazy
from .load import Load, skip


def intercept(load: Load) -> None:
    version = importlib.import_module("transformers").__version__
    if int(version.partition(".")[0]) < 5:
        message = f"loading needs transformers 5 or later, and this is {version}"
        raise UnsupportedError(f"{message}; upgrade it, or load the model and call `offload`")
    modeling = importlib.import_module("transformers.modeling_utils")
    loading = importlib.import_module("transformers.core_model_loading")
    load.replace(modeling, "safe_open", _File)
    load.replace(modeling, "load_state_dict", _load_state_dict)
    load.replace(modeling, "caching_allocator_warmup", skip)
    # The library would read a file on such a mount whole, to avoid memory-mapping it.
    load.replace(modeling, "_is_on_hf_mount", lambda *_: False)
    load.replace(loading, "set_param_for_module", _set_param)
    quantizers.intercept_transformers(load)
    gguf.intercept_transformers(load)


class _File:
    """Replaces the result of `safe_open`. Queries about the header go to the real one."""

    def __init__(
        self, load: Load, safe_open: Callable[..., Any], path: str, *args: Any, **kwargs: Any
    ) -> None:
        self._tensors = load.open(path)[0]
        self._header = safe_open(path, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._header, name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *exception: object) -> None:
        self._header.__exit__(*exception)

    def get_tensor(self, key: str) -> torch.Tensor:
        return self._tensors[key].clone()

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self._tensors[key], self._header.get_slice(key).get_dtype())


class _Slice:
    def __init__(self, tensor: Lazy, dtype: str) -> None:
        self._tensor, self._dtype = tensor, dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor[index].clone(memory_format=torch.contiguous_format)

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return self._dtype


def _load_state_dict(
    load: Load, theirs: Callable[..., Any], path: str, map_location: Any = "cpu", **options: Any
) -> Any:
    try:
        tensors = load.open(path)[0]
    except DataError as error:
        return quantizers.unpickled(load, error, lambda: theirs(path, map_location, **options))
    return {key: it.to(map_location) for key, it in tensors.items()}


def _set_param(
    load: Load, theirs: Callable[..., Any], model: Any, name: str, *args: Any, **kwargs: Any
) -> None:
    theirs(model, name, *args, **kwargs)
    path, _, last = name.rpartition(".")
    load.put_away(model.get_submodule(path), last, name)
