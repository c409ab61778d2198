"""A library's loader fills a twin of the user's model, so that a refusal leaves that as it was."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from .quantized.state import is_quantized

# Where PEFT's layers keep the one that they wrap.
_WRAPPED = ("base_layer", "original_module")
# What a quantizer notes on a model.
_MARKS = ("hf_quantizer", "quantization_method", "is_quantized", "is_loaded_in_")
_ABSENT = object()


def empty_twin(module: torch.nn.Module) -> Any:
    """The same modules without PEFT's, whose tensors are on the meta device and untied."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    for name, parameter in module._parameters.items():
        if parameter is not None:
            twin._parameters[name] = torch.nn.Parameter(_empty(parameter), requires_grad=False)
    for name, buffer in module._buffers.items():
        twin._buffers[name] = None if buffer is None else _empty(buffer)
    for name, holder, place in _children(module):
        twin._modules[name] = empty_twin(holder.get_submodule(place))
    return twin


def without_peft(name: str) -> str:
    return ".".join(it for it in name.split(".") if it not in _WRAPPED)


def main_dtype(model: torch.nn.Module) -> torch.dtype:
    """The type that the model was built in or converted to. Its settings may not know of that."""
    counts: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.itemsize > 1:
            counts[parameter.dtype] += parameter.numel()
    return max(counts, key=counts.__getitem__, default=torch.get_default_dtype())


def take_quantized_layers(model: Any, twin: Any, undo: ExitStack) -> list[torch.nn.Module]:
    """Puts the twin's quantized layers in the place of the model's, and gives them."""
    layers = list(_take_layers(model, twin, undo))
    for name, value in vars(twin).items():
        if name.startswith(_MARKS):
            _assign(vars(model), name, value, undo)
    if (quantizer := getattr(twin, "hf_quantizer", None)) is not None:
        if isinstance(twin.config, dict):
            # Those of `diffusers` are frozen.
            _assign(vars(model), "_internal_dict", twin.config, undo)
        else:
            _assign(vars(model.config), "quantization_config", quantizer.quantization_config, undo)
    return layers


def _take_layers(
    model: torch.nn.Module, twin: torch.nn.Module, undo: ExitStack
) -> Iterator[torch.nn.Module]:
    for name, holder, place in list(_children(model)):
        ours, theirs = holder.get_submodule(place), twin._modules.get(name)
        if theirs is None:
            continue
        # A quantizer may also have replaced a block, such as all experts of a layer.
        is_new = type(ours) is not type(theirs) and any(map(is_quantized, theirs.modules()))
        if is_new or is_quantized(theirs):
            _assign(holder._modules, place, theirs, undo)
            yield theirs
        else:
            yield from _take_layers(ours, theirs, undo)


def _children(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str]]:
    """Each child's name, and the module and name under which it lies, within PEFT's if any."""
    for name, child in module._modules.items():
        holder, place = module, name
        while type(child).__module__.startswith("peft.") and (
            inner := next((it for it in _WRAPPED if it in getattr(child, "_modules", ())), None)
        ):
            holder, place = holder.get_submodule(place), inner
            child = holder.get_submodule(place)
        if child is not None:
            yield name, holder, place


def _assign(table: dict[str, Any], name: str, value: object, undo: ExitStack) -> None:
    if (old := table.get(name, _ABSENT)) is _ABSENT:
        undo.callback(table.pop, name)
    else:
        undo.callback(table.__setitem__, name, old)
    table[name] = value


def _empty(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
