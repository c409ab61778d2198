"""Lets quantizers build their tensors from lazy ones, and moves their results to the store."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ...._errors import DataError
from ..._arguments import mapped
from ..quantized.classes import bare, in_class, like, make_subclass
from ..quantized.state import SMALL_PART, Walk, is_quantized
from .lazy import Lazy

if TYPE_CHECKING:
    from .load import Load


def intercept_transformers(load: Load) -> None:
    load.enter(_lazy_subclasses())
    load.replace(
        importlib.import_module("transformers.modeling_utils"), "get_hf_quantizer", _choose
    )
    loading = importlib.import_module("transformers.core_model_loading")
    for kind in (loading.WeightRenaming, loading.WeightConverter):
        load.replace(kind, "convert", _convert)


def intercept_diffusers(load: Load) -> None:
    load.enter(_lazy_subclasses())
    loading = importlib.import_module("diffusers.models.model_loading_utils")
    load.replace(loading, "load_model_dict_into_meta", _load_into)


def put_away_parts(load: Load, module: torch.nn.Module, prefix: str) -> None:
    """Moves a quantized module's in-memory tensors to the store's host memory or spill files."""
    if is_quantized(module):
        _put_away(load, module, prefix)


def unpickled(load: Load, error: DataError, read: Callable[[], Any]) -> Any:
    """Lets the library `read` a file that the store doesn't support, such as a torchao pickle.

    The library memory-maps a zip file, so its tensors pass through RAM one at a time.
    """
    if not getattr(error, "is_unsupported", False):
        raise error
    holder = torch.nn.Module()
    tensors = vars(holder)["tensors"] = read()
    _put_away(load, holder, "unpickled")
    return tensors


def _put_away(load: Load, module: torch.nn.Module, prefix: str) -> None:
    made: dict[object, tuple[Lazy, torch.Tensor]] = {}

    def put(tensor: torch.Tensor, path: str) -> torch.Tensor:
        if isinstance(tensor, Lazy) or tensor.is_meta or tensor.nbytes <= SMALL_PART:
            return tensor
        key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in made:
            made[key] = Lazy.of_tensor(load.store, bare(tensor), f"{prefix}.{path}"), tensor
        return like(tensor, made[key][0])

    Walk(put).through(module)


def _read(value: Any) -> Any:
    return mapped(value, lambda it: it.read() if type(it) is Lazy else it)


@contextlib.contextmanager
def _lazy_subclasses() -> Iterator[None]:
    """Patches `_make_subclass`, which creates tensors like `Params4bit`, to take lazy ones."""

    def make(kind: Any, data: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not isinstance(data, Lazy):
            own: type[torch.Tensor] = getattr(kind, "_memlane_class", kind)
            return make_subclass(own, data, *args, **kwargs)
        requires_grad = bool(args[0] if args else kwargs.get("require_grad"))
        if kind is torch.Tensor:
            return bare(data).detach().requires_grad_(requires_grad)
        return in_class(kind, data, requires_grad)

    if "_make_subclass" in vars(torch.Tensor):
        yield
        return
    torch.Tensor._make_subclass = staticmethod(make)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del torch.Tensor._make_subclass


def _choose(
    load: Load,
    theirs: Callable[..., Any],
    config: Any,
    settings: Any,
    device_map: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs the quantizer on the model's device, which decides its kernels and layouts."""
    if device_map is not None or kwargs.get("gguf_file"):
        return theirs(config, settings, device_map, *args, **kwargs)
    quantizer, config, device_map = theirs(config, settings, {"": load.device}, *args, **kwargs)
    return quantizer, config, None if quantizer is None else device_map


class _OnElements:
    """Gives a quantization step ordinary tensors, since its kernels may use raw pointers."""

    def __init__(self, step: Any) -> None:
        self._step = step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def convert(self, values: Any, *args: Any, **kwargs: Any) -> Any:
        return self._step.convert(_read(values), *args, **kwargs)


def _convert(
    load: Load, theirs: Callable[..., Any], mapping: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    if (step := mapping.quantization_operation) is None:
        return theirs(mapping, name, *args, **kwargs)
    mapping.quantization_operation = _OnElements(step)
    try:
        values = theirs(mapping, name, *args, **kwargs)
    finally:
        mapping.quantization_operation = step
    # Some steps assign their results to the module themselves.
    prefix = name.rpartition(".")[0]
    module = kwargs["model"].get_submodule(prefix)
    load.put_away(module, name.rpartition(".")[2], name)
    return values


class _Quantizer:
    """Wraps a quantizer of `diffusers`, and moves each parameter that it creates to the store."""

    def __init__(self, load: Load, quantizer: Any) -> None:
        self._load, self._quantizer = load, quantizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._quantizer, name)

    def create_quantized_param(
        self, model: Any, value: torch.Tensor, name: str, device: Any, *args: Any, **kwargs: Any
    ) -> None:
        load, value = self._load, value if self._quantizer.pre_quantized else _read(value)
        self._quantizer.create_quantized_param(model, value, name, load.device, *args, **kwargs)
        prefix, _, last = name.rpartition(".")
        module, place = model.get_submodule(prefix), torch.device(device)
        load.put_away(module, last, name)
        # The parameter was made on the device where it will run, but the loader expects it on the
        # same device as the other parameters.
        if place.type != load.device.type:
            _move(module, place)


def _move(module: torch.nn.Module, device: torch.device) -> None:
    made: dict[object, torch.Tensor] = {}

    def moved(tensor: torch.Tensor, path: str) -> torch.Tensor:
        if tensor.is_meta or tensor.device.type == device.type:
            return tensor
        # Tensors that alias each other still do after the move.
        place = tensor.stored if isinstance(tensor, Lazy) else path
        key = place, tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()
        return like(tensor, made.setdefault(key, bare(tensor).to(device)))

    Walk(moved).through(module)


def _load_into(load: Load, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (quantizer := kwargs.get("hf_quantizer")) is not None:
        kwargs["hf_quantizer"] = _Quantizer(load, quantizer)
    return theirs(*args, **kwargs)
