"""Replaces the functions through which `transformers` and `diffusers` read GGUF files."""

from __future__ import annotations

import importlib
import mmap
import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from .lazy import Lazy
from .load import Load

# While this is set, it is called with each `GGUFReader` that the library opens.
_ON_OPEN: ContextVar[Callable[[Any], None] | None] = ContextVar("on_open", default=None)
_DEQUANTIZING: ContextVar[_Dequantizing | None] = ContextVar("dequantizing", default=None)


def is_gguf(name: object) -> bool:
    return isinstance(name, str | os.PathLike) and os.fspath(name).endswith(".gguf")


def load_file(kind: Any, name: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
    """Loads a GGUF file with the loader of the library that the model class `kind` belongs to."""
    if not hasattr(kind, "from_single_file"):
        path = Path(name).expanduser()
        return kind.from_pretrained(str(path.parent), *args, gguf_file=path.name, **options)
    if "quantization_config" not in options and issubclass(kind, torch.nn.Module):
        settings = importlib.import_module("diffusers").GGUFQuantizationConfig
        dtype = options.get("dtype", options.get("torch_dtype"))
        options["quantization_config"] = settings(compute_dtype=dtype)
    return kind.from_single_file(os.path.expanduser(name), *args, **options)


def intercept_transformers(load: Load) -> None:
    """Intercepts both ways in which `transformers` loads GGUF.

    Newer architectures go through its usual loader, and the others are dequantized beforehand.
    """
    try:
        quantizer = importlib.import_module("transformers.quantizers.quantizer_gguf")
    except ModuleNotFoundError:
        pass
    else:
        load.replace(quantizer, "load_gguf_state_dict", _blocks)
    older = importlib.import_module("transformers.modeling_gguf_pytorch_utils")
    load.replace(older, "load_gguf_checkpoint", _dequantized)
    load.replace(older, "get_gguf_hf_weights_map", _names)


def intercept_diffusers(load: Load) -> None:
    loading = importlib.import_module("diffusers.models.model_loading_utils")
    load.replace(loading, "load_gguf_checkpoint", _parameters)


def _as(lazy: Lazy, dtype: torch.dtype) -> torch.Tensor:
    """Views `lazy` as `dtype`. Some libraries read bf16 as a dtype, and others as raw bytes."""
    return lazy if lazy.dtype == dtype else lazy.view(dtype)


def _blocks(load: Load, theirs: Callable[..., Any], header: Any) -> dict[str, torch.Tensor]:
    tensors = load.open(header.path)[0]
    types = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
    return {
        name: _as(tensors[name], types.get(it.ggml_type, torch.uint8)).reshape(it.shape)
        for name, it in theirs(header).items()
    }


def _with_readers(load: Load, on_open: Callable[[Any], None], call: Callable[[], Any]) -> Any:
    try:
        load.replace(importlib.import_module("gguf"), "GGUFReader", _reader)
    except ModuleNotFoundError:
        # `gguf` is missing, and the library's own error says what to install.
        return call()
    token = _ON_OPEN.set(on_open)
    try:
        return call()
    finally:
        _ON_OPEN.reset(token)


def _reader(load: Load, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    reader = theirs(*args, **kwargs)
    if on_open := _ON_OPEN.get():
        on_open(reader)
    return reader


def _parameters(
    load: Load, theirs: Callable[..., Any], path: str, *args: Any, **kwargs: Any
) -> Any:
    """Runs the loader of `diffusers` on emptied tensors, so it copies none, then adds lazy ones."""

    def empty(reader: Any) -> None:
        reader.tensors = [it._replace(data=it.data[:0]) for it in reader.tensors]

    tensors = load.open(path)[0]
    found = _with_readers(load, empty, lambda: theirs(path, *args, **kwargs))
    for name, model in found.items():
        lazy, blocks = _as(tensors[name], model.dtype), getattr(model, "quant_type", None)
        found[name] = lazy if blocks is None else type(model)(lazy, quant_type=blocks)
    return found


class _Dequantizing:
    """Moves each tensor that `transformers` dequantizes to the store, before it starts the next."""

    def __init__(self, load: Load, path: str) -> None:
        self._load, self._in_file = load, load.open(path)[0]
        self._mapping: mmap.mmap | None = None
        self._last: Lazy | None = None
        self.is_watching = False

    def opened(self, reader: Any) -> None:
        holder = reader.data
        while holder is not None and not isinstance(holder, mmap.mmap):
            holder = getattr(holder, "base", None)
        self._mapping = holder

    def watch(self, processor: Any) -> None:
        process, self.is_watching = processor.process, True

        def next_tensor(**options: Any) -> Any:
            self.put_away(options["parsed_parameters"]["tensors"])
            self._last = self._in_file.get(options["name"])
            return process(**options)

        processor.process = next_tensor

    def put_away(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if not isinstance(tensor, Lazy):
                tensors[name] = self._lazy(tensor, name)
        if self._mapping is not None:
            # Otherwise the pages read so far count as this process's memory, up to the whole file.
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def _lazy(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """Returns a lazy tensor. If the library left the tensor unchanged, it stays in the file."""
        last = self._last
        if (
            last is not None
            and (last.dtype, last.shape, last.stride())
            == (tensor.dtype, tensor.shape, tensor.stride())
            and torch.equal(last.read().view(torch.uint8), tensor.view(torch.uint8))
        ):
            return last.clone()
        return Lazy.of_tensor(self._load.store, tensor, name)


def _dequantized(
    load: Load, theirs: Callable[..., Any], path: str, return_tensors: bool = False, **options: Any
) -> Any:
    if not return_tensors:
        return theirs(path, return_tensors, **options)
    work = _Dequantizing(load, path)
    token = _DEQUANTIZING.set(work)
    try:
        found = _with_readers(load, work.opened, lambda: theirs(path, True, **options))
    finally:
        _DEQUANTIZING.reset(token)
    work.put_away(found["tensors"])
    return found


def _names(
    load: Load, theirs: Callable[..., Any], model: Any, processor: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hooks `processor`, to which the library hands each tensor. This call gives access to it."""
    if (work := _DEQUANTIZING.get()) is not None and not work.is_watching:
        work.watch(processor)
    return theirs(model, processor, *args, **kwargs)
