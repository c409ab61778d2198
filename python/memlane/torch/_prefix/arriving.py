"""A KV cache whose layers wait for their pages only when the model first uses them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._errors import Error
from .pages import Load

_States = tuple[torch.Tensor, torch.Tensor]


class Missing(Exception):
    """A layer's pages haven't all come, so the pass must start again."""


def restore(past: Any, loads: list[Load], tokens: int) -> None:
    """Gives an empty KV cache that many tokens, of which its layers know at once."""
    layer, device = 0, loads[0].layout.device
    begun = functools.cache(lambda dtype: vars(_begun_layer(dtype, device)))
    for load in loads:
        part = functools.cache(functools.partial(_arrived, load, tokens))
        for at in range(0, len(load.layout.dtypes), 2):
            if layer >= len(past.layers):
                past.layers.append(past.layer_class_to_replicate())
            own = past.layers[layer]
            vars(own).update(begun(load.layout.dtypes[at]))
            vars(own)["_memlane_arrival"] = tokens, functools.partial(_of_layer, part, at)
            own.__class__, layer = _arriving_layer(), layer + 1


def finish(past: Any) -> None:
    """Waits for the layers that the model hasn't used."""
    for layer in past.layers:
        _settle(layer)


def empty(past: Any) -> None:
    from transformers.cache_utils import DynamicLayer

    past.layers[:] = [DynamicLayer() for _ in past.layers]


def _begun_layer(dtype: torch.dtype, device: torch.device) -> Any:
    from transformers.cache_utils import DynamicLayer

    layer, none = DynamicLayer(), torch.empty(0, 0, 0, 0, dtype=dtype, device=device)
    layer.lazy_initialization(none, none)
    return layer


def _arrived(load: Load, tokens: int) -> list[torch.Tensor]:
    try:
        if load.arrived() >= tokens:
            return load.states(tokens)
    except Error as error:
        raise Missing from error
    raise Missing


def _of_layer(part: Callable[[], list[torch.Tensor]], at: int) -> _States:
    return part()[at], part()[at + 1]


def _settle(layer: Any) -> Any:
    """The layer is an ordinary one from now on. Its next update copies the views that it gets."""
    if (arrival := vars(layer).get("_memlane_arrival")) is not None:
        keys, values = arrival[1]()
        del vars(layer)["_memlane_arrival"]
        layer.__class__ = type(layer).__base__
        layer.keys, layer.values = keys, values
    return layer


@functools.cache
def _arriving_layer() -> type:
    from transformers.cache_utils import DynamicLayer

    def state(name: str) -> property:
        return property(
            lambda layer: getattr(_settle(layer), name),
            lambda layer, value: setattr(_settle(layer), name, value),
        )

    def length(layer: Any) -> int:
        return int(layer._memlane_arrival[0])

    members = {"keys": state("keys"), "values": state("values"), "get_seq_length": length}
    return type("ArrivingLayer", (DynamicLayer,), members)
