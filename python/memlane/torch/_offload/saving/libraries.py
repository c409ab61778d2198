"""Wraps the libraries' savers, from the first offload on. Other models are saved as ever.

safetensors takes the addresses of all its tensors at once, which no tensor subclass can change.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..._arguments import tensors
from ..calling import is_stand_in
from ..staying.exposure import conceal, lies_in_store
from . import deferring, files

_MODELS = (
    ("transformers.modeling_utils", "PreTrainedModel"),
    ("diffusers.models.modeling_utils", "ModelMixin"),
)
_WRAPPING, _PICKLING = threading.Lock(), threading.RLock()


def wrap_savers() -> None:
    with _WRAPPING:
        if importlib.util.find_spec("safetensors") and importlib.util.find_spec("numpy"):
            library = importlib.import_module("safetensors.torch")
            _wrap(library, "save_file", _save_file)
            _wrap(library, "save", _save)
        if torchao := sys.modules.get("torchao.prototype.safetensors.safetensors_support"):
            _wrap(torchao, "flatten_tensor_state_dict", _flatten)
        for module, name in _MODELS:
            if kind := getattr(sys.modules.get(module), name, None):
                _wrap(kind, "save_pretrained", _save_pretrained)


def _wrap(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """`owner.name(...)` calls `ours(theirs, ...)`, also in the modules that have imported it."""
    theirs = getattr(owner, name)
    if hasattr(theirs, "_memlane_wraps"):
        return

    @functools.wraps(theirs)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs)

    vars(wrapper)["_memlane_wraps"] = True
    setattr(owner, name, wrapper)
    for module in () if isinstance(owner, type) else sys.modules.copy().values():
        # A lazy module would be loaded by any ordinary look at it.
        names = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
        names.update({key: wrapper for key, it in names.copy().items() if it is theirs})


def _is_module(value: object) -> bool:
    return issubclass(type(value), type(sys))


def _has_stand_ins(value: Any) -> bool:
    return any(map(is_stand_in, tensors(value)))


def _save_file(theirs: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    # Even a shard with no stand-in may take the place of a file that the model is served from.
    if isinstance(tensors, dict) and (
        deferring.is_on() or _has_stand_ins(tensors) or any(map(lies_in_store, tensors.values()))
    ):
        return files.save_file(tensors, *args, **kwargs)
    return theirs(tensors, *args, **kwargs)


def _save(theirs: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensors, dict) and _has_stand_ins(tensors):
        tensors = {key: files.on_cpu(it).contiguous() for key, it in tensors.items()}
    return theirs(tensors, *args, **kwargs)


def _flatten(theirs: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """torchao takes only its own classes and `torch.Tensor`, which it passes on untouched."""
    stand_ins = {key: it for key, it in tensors.items() if is_stand_in(it)}
    flat, metadata = theirs({**tensors, **dict.fromkeys(stand_ins, torch.empty(0))})
    return flat | stand_ins, metadata


def _save_pretrained(theirs: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    conceal(it for tensor in model.parameters() for it in (tensor, *tensors(vars(tensor))))
    if not any(_is_offloaded(it) for it in model.parameters()):
        return theirs(model, *args, **kwargs)
    # That is the fourth argument of diffusers' method.
    is_pickled = False in (kwargs.get("safe_serialization"), *args[3:4])
    with deferring.while_saving(), _pickles_replacing() if is_pickled else nullcontext():
        return theirs(model, *args, **kwargs)


def _is_offloaded(tensor: torch.Tensor) -> bool:
    """A quantized tensor has its stand-ins as attributes."""
    return is_stand_in(tensor) or _has_stand_ins(vars(tensor))


@contextmanager
def _pickles_replacing() -> Iterator[None]:
    """`torch.save` empties its file first, and the weights may be read from that."""

    def save(value: Any, file: Any, *args: Any, **kwargs: Any) -> None:
        if not (deferring.is_on() and isinstance(file, str | os.PathLike)):
            return theirs(value, file, *args, **kwargs)
        with files.replacing(file) as draft:
            return theirs(value, draft, *args, **kwargs)

    with _PICKLING:
        theirs, torch.save = torch.save, save  # type: ignore[assignment]
        try:
            yield
        finally:
            torch.save = theirs
