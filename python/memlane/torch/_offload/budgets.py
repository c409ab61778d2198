"""How much memory a model's resident tensors and its store need."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from .library import Saved
from .quantized.lending import has_weights_within
from .quantized.state import is_quantized, parts_of
from .slots import Slots
from .source import room_for


@dataclass(frozen=True)
class Needs:
    """In bytes, as a store counts them."""

    resident: int
    stored: int
    own: int
    """The part of the stored weights that has no file behind it."""
    in_ram: int
    """The part of those that is in RAM now."""
    largest: int
    """The largest weight, which may be a table that could be read by rows."""
    at_once: int
    """The most that one operation can't do without, and the weights that it is."""
    names_at_once: tuple[str, ...]


def needs_of(model: torch.nn.Module, slots: list[Slots], saved: dict[Slots, Saved]) -> Needs:
    def in_use(it: Slots) -> int:
        return room_for(it.get().numel() * (saved[it].value if it in saved else it.get()).itemsize)

    stored = {it: in_use(it) for it in slots if it.is_offloaded}
    resident = sum(in_use(it) for it in slots if not it.is_offloaded)

    sets = [[it] for it in stored] + list(used_together(model, stored))
    # A table that doesn't fit is read by rows.
    sets = [[it for it in members if not is_embedding(it)] for members in sets]
    largest = max(sets, key=lambda members: sum(stored[it] for it in members), default=[])
    own = {it: size for it, size in stored.items() if not (it in saved and saved[it].is_in_files)}
    return Needs(
        resident=resident,
        stored=sum(stored.values()),
        own=sum(own.values()),
        in_ram=sum(size for it, size in own.items() if it.get().is_cpu),
        largest=max(stored.values(), default=0),
        at_once=sum(stored[it] for it in largest),
        names_at_once=tuple(it.names[0] for it in largest),
    )


def is_embedding(slots: Slots) -> bool:
    kinds = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    return any(isinstance(it, kinds) and name == "weight" for it, name in slots.places)


def used_together(model: torch.nn.Module, weights: Iterable[Slots]) -> Iterator[list[Slots]]:
    """The weights that each module is known to pass to one operation."""
    at = {(id(module), name): it for it in weights for module, name in it.places}
    for module in model.modules():
        forward = type(module).forward
        is_fused = forward is torch.nn.MultiheadAttention.forward or (
            forward is torch.nn.TransformerEncoderLayer.forward
            and getattr(module.self_attn, "batch_first", False)
        )
        if is_quantized(module):
            # It is lent them all, or else copies of them.
            places = (
                [] if has_weights_within(module) else [(id(module), it) for it in parts_of(module)]
            )
        elif is_fused:
            places = [(id(it), name) for it in module.modules() for name in it._parameters]
        elif isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase):
            places = [(id(module), name) for name in module._parameters]
        else:
            places = [(id(module), "weight"), (id(module), "bias")]
        yield list(dict.fromkeys(at[it] for it in places if it in at))
