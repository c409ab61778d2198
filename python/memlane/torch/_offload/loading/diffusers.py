"""Replaces the functions through which `diffusers` reads its files."""

import importlib
import os
from collections.abc import Callable
from typing import Any

from ...._errors import DataError
from . import gguf, quantizers
from .load import Load, skip


def intercept(load: Load) -> None:
    loading = importlib.import_module("diffusers.models.model_loading_utils")
    # Only modules that have been imported get the replacements.
    importlib.import_module("diffusers.loaders.single_file_model")
    load.replace(loading, "load_state_dict", _load_state_dict)
    load.replace(loading, "_caching_allocator_warmup", skip)
    load.replace(loading, "ThreadPoolExecutor", _thread_pool)
    quantizers.intercept_diffusers(load)
    gguf.intercept_diffusers(load)


def _load_state_dict(load: Load, theirs: Callable[..., Any], path: Any, **options: Any) -> Any:
    if not isinstance(path, str | os.PathLike) or gguf.is_gguf(path):
        return theirs(path, **options)
    try:
        tensors, metadata = load.open(path)
    except DataError as error:
        return quantizers.unpickled(load, error, lambda: theirs(path, **options))
    # Later releases pass the metadata along in a dictionary of their own.
    kind = getattr(importlib.import_module(theirs.__module__), "_TorchStateDict", None)
    return tensors if kind is None else kind(tensors, metadata)


def _thread_pool(load: Load, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return theirs(*args, **kwargs, initializer=load.join)
