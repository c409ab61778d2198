"""Offloads the parameters and modules that are assigned in the place of offloaded ones.

Those that are added beside them, as an adapter's are, stay resident and can be trained.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.nn.modules import module as modules

from .quantized.state import is_quantized
from .reading import read_elements
from .source import Source, View, flattened
from .staying.exposure import conceal, has_exposed
from .weight import AttentionWeight, Weight
from .writing import source_for

# What has been offloaded from each storage, so that tensors that share one stay tied.
_TAKEN: weakref.WeakKeyDictionary[object, weakref.WeakValueDictionary[View, Source]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def watch_assignments() -> None:
    """PyTorch has these hooks only for all modules at once."""
    modules.register_module_parameter_registration_hook(_on_parameter)  # type: ignore[arg-type]
    modules.register_module_module_registration_hook(_on_module)
    # `to`, `half` and their like go through this, and have no hook.
    theirs: Any = torch.nn.Module._apply

    @functools.wraps(theirs)
    def apply(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        lenders = conceal(module.parameters()) if has_exposed() else ()
        try:
            return theirs(module, *args, **kwargs)
        finally:
            for lender in lenders:
                lender.residence.expose_if_unchanged()

    torch.nn.Module._apply = apply  # type: ignore[method-assign, assignment]


def _on_parameter(module: torch.nn.Module, name: str, new: torch.Tensor) -> torch.Tensor | None:
    old = module._parameters.get(name)
    if old is not new:
        conceal((old, new))
    if isinstance(old, Weight) and _is_live(old) and _is_ordinary(new):
        return _offloaded(new, old)
    return None


def _on_module(parent: torch.nn.Module, name: str, new: torch.nn.Module | None) -> None:
    old = parent._modules.get(name)
    if old is None or new is None or old is new:
        return
    conceal((*old.parameters(), *new.parameters()))
    olds = {
        key: it for key, it in old.named_parameters() if isinstance(it, Weight) and _is_live(it)
    }
    if not olds:
        return
    # One that has offloaded weights already wraps the old, and brings an adapter of its own.
    is_fresh = not any(isinstance(it, Weight) for it in new.parameters())
    fallback = next(iter(olds.values())) if is_fresh else None
    for prefix, module in new.named_modules():
        # Its kernels may need addresses.
        if is_quantized(module):
            continue
        for key, parameter in module._parameters.items():
            like = olds.get(f"{prefix}.{key}".lstrip("."), fallback)
            if like is not None and parameter is not None and _is_ordinary(parameter):
                module._parameters[key] = _offloaded(parameter, like)


def _is_live(weight: Weight) -> bool:
    return weight._memlane_source.lender.weights is not None


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.nn.Parameter and tensor.layout == torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _offloaded(parameter: torch.Tensor, old: Weight) -> torch.Tensor:
    """The parameter itself, as a stand-in, if it can be one. Its holder's writes are then seen."""
    kind = AttentionWeight if isinstance(old, AttentionWeight) else Weight
    with torch.inference_mode(False), torch.no_grad():
        weight = kind(*_source_of(parameter, old._memlane_source), parameter.requires_grad)
    vars(weight).update(vars(parameter), _is_param=True, _memlane_assigned=True)
    return parameter if parameter.device == weight.device and swapped(parameter, weight) else weight


def swapped(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Makes each the other, unless a graph, a view or a weak reference holds one of them."""
    try:
        with torch._C.DisableTorchFunctionSubclass():
            torch.utils.swap_tensors(one, other)
    except RuntimeError:
        return False
    return True


def _source_of(tensor: torch.Tensor, instead_of: Source) -> tuple[Source, View]:
    flat, view = flattened(tensor)
    taken = _TAKEN.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())
    source = taken.get(View.of(tensor))
    if source is None or source.lender is not instead_of.lender or not _holds(source, flat):
        source = taken[View.of(tensor)] = source_for(flat, instead_of)
    return source, view


def _holds(source: Source, flat: torch.Tensor) -> bool:
    """Either may have been written to since."""
    ours = read_elements(source, 0, source.count)
    return torch.equal(ours.view(torch.uint8), flat.view(torch.uint8).cpu())
