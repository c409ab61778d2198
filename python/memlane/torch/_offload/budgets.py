"""Shares a model's budgets out between its resident tensors and its store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ..._errors import NoRoomError
from .library import Saved
from .slots import Slots
from .weight import GRAIN, room_for


@dataclass(frozen=True)
class Shares:
    """The store's budgets. The host's has room for weights that are written to."""

    device: int
    host: int
    refusal: Callable[[], NoRoomError] | None = None
    """If the weights fit the host only by shrinking: the error to raise if they don't."""


def share_out(
    model: torch.nn.Module,
    slots: list[Slots],
    saved: dict[Slots, Saved],
    device: int,
    host: int | None,
    *,
    can_spill: bool,
    can_code: bool,
) -> Shares:
    def in_use(it: Slots) -> int:
        return room_for(it.get().numel() * (saved[it].value if it in saved else it.get()).itemsize)

    stored = {it: in_use(it) for it in slots if it.is_offloaded}
    resident = sum(in_use(it) for it in slots if not it.is_offloaded)

    sets = [[it] for it in stored] + list(_used_together(model, slots))
    # A table that doesn't fit is read by rows.
    sets = [[it for it in members if not _is_table(it)] for members in sets]
    largest = max(sets, key=lambda members: sum(stored[it] for it in members), default=[])
    if (asked := resident + sum(stored[it] for it in largest)) > device:
        what = "".join(f"{it.names[0]} and " for it in largest) + "the model's buffers"
        message = (
            f"{what} need {asked} bytes at once, but the budget is {device}; raise `device_budget`"
        )
        raise NoRoomError(message, "TooLarge", tier="device", asked=asked, budget=device)

    in_files = {it for it in saved if saved[it].is_in_files}
    own, most = sum(size for it, size in stored.items() if it not in in_files), sum(stored.values())
    device = min((device - resident) // GRAIN * GRAIN, most)
    if most == device:
        return Shares(device, (host or 0) // GRAIN * GRAIN)
    if host is None:
        return Shares(device, 0 if can_spill else own)
    refusal = None
    if host < own and not can_spill:
        coded = ", which doesn't hold them coded either" if can_code else ""
        message = (
            f"the weights take {own} bytes, and the host budget is {host}{coded}; "
            "raise `host_budget`, or pass `spill_dir` or `checkpoint`"
        )
        refusal = partial(NoRoomError, message, "TooLarge", tier="host", asked=own, budget=host)
        if not can_code:
            raise refusal()
    return Shares(device, host // GRAIN * GRAIN, refusal)


def _is_table(slots: Slots) -> bool:
    kinds = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    return any(isinstance(it, kinds) and name == "weight" for it, name in slots.places)


def _used_together(model: torch.nn.Module, slots: list[Slots]) -> Iterator[list[Slots]]:
    """The weights that each module is known to pass to one operation."""
    at = {(id(module), name): it for it in slots if it.is_offloaded for module, name in it.places}
    for module in model.modules():
        forward = type(module).forward
        is_fused = forward is torch.nn.MultiheadAttention.forward or (
            forward is torch.nn.TransformerEncoderLayer.forward
            and getattr(module.self_attn, "batch_first", False)
        )
        if is_fused:
            places = [(id(it), name) for it in module.modules() for name in it._parameters]
        elif isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase):
            places = [(id(module), name) for name in module._parameters]
        else:
            places = [(id(module), "weight"), (id(module), "bias")]
        yield list(dict.fromkeys(at[it] for it in places if it in at))
