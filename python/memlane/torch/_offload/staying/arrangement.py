"""Divides a device budget between weights that stay, the rows of tables, and what streams."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch

from ...._native import RowCache, choose_what_stays
from ..budgets import is_embedding, used_together
from ..slots import Slots
from ..source import room_for

# Kernels are chosen by a matrix's alignment, which each expert must keep wherever it lies.
_EXPERT_ALIGNMENT = 256
# An embedding table that would take less of the budget than this isn't worth a lookup's time.
_LEAST_EMBEDDING = 1 / 64
# The share of the budget that all embedding tables' rows get.
_FOR_EMBEDDINGS = 1 / 512
_LISTS_OF_BLOCKS = (torch.nn.ModuleList, torch.nn.Sequential)


@dataclass
class Arrangement:
    stays: list[Slots] = field(default_factory=list)
    tables: dict[Slots, int] = field(default_factory=dict)
    """The weights that are taken by rows, and how many of those the device keeps."""
    window: int = 0
    """The room through which the other weights stream."""
    for_rows: int = 0


def arrange(model: torch.nn.Module, uses: Mapping[Slots, int], budget: int) -> Arrangement:
    """`uses` has the weights of a pass in their order, and how often it takes each."""
    if sum(room_for(_size_of(it)) for it in uses) <= budget:
        return Arrangement(list(uses))
    experts = [it for it in uses if _holds_experts(it)]
    return _divided(model, uses, budget, experts, [it for it in uses if _is_looked_up(it)])


def _divided(
    model: torch.nn.Module,
    uses: Mapping[Slots, int],
    budget: int,
    experts: list[Slots],
    embeddings: list[Slots],
) -> Arrangement:
    sizes = {it: room_for(_size_of(it)) for it in uses}
    embeddings = [it for it in embeddings if sizes[it] > budget * _LEAST_EMBEDDING]
    tables = _shared_out(embeddings, int(budget * _FOR_EMBEDDINGS))
    for_rows = sum(_room_of(it, tables.get(it, 0)) for it in experts + embeddings)

    # Every pass needs the other weights, so they come before the experts.
    dense = {it: count for it, count in uses.items() if it not in tables and it not in experts}
    groups = _groups(model, dense)
    items = [(sum(sizes[it] for it in group), dense[group[0]]) for group in groups]
    budget = max(budget - for_rows, 0)
    stays, window = choose_what_stays(items, budget)
    kept = [it for group, does in zip(groups, stays, strict=True) if does for it in group]
    left = budget - window - sum(sizes[it] for it in kept)
    tables |= _shared_out(experts, left)
    return Arrangement(kept, tables, window, for_rows + (left if experts else 0))


def arrange_for_training(
    model: torch.nn.Module, uses: Mapping[Slots, int], budget: int, spare: int
) -> Arrangement:
    """As `arrange`, with `spare` bytes left free. A batch takes most rows, so experts stream whole.

    If any weight streams, the window also holds one of the model's blocks. Checkpointing runs a
    block again just before it goes back through it, and its weights then come only once.
    """
    sizes = {it: room_for(_size_of(it)) for it in uses}
    if sum(sizes.values()) + spare <= budget:
        return Arrangement(list(uses), window=spare)
    lists = (it for it in model.modules() if isinstance(it, _LISTS_OF_BLOCKS))
    blocks = (sum(room_for(it.nbytes) for it in one.parameters()) for each in lists for one in each)
    spare += room_for(max((it for it in blocks if it <= (budget - spare) // 2), default=0))
    # Looking a few rows up costs less than streaming a table, unless each step changes it.
    frozen = [it for it in uses if _is_looked_up(it) and not it.get().requires_grad]
    arranged = _divided(model, uses, max(budget - spare, 0), [], frozen)
    arranged.window += spare
    return arranged


def streamed_at_first(model: torch.nn.Module, slots: Iterable[Slots], budget: int) -> set[Slots]:
    """Guesses the weights that will stream, assuming that they are used in the order of their
    creation.
    """
    uses = guessed_uses(it for it in slots if it.is_offloaded)
    return uses.keys() - arrange(model, uses, budget).stays


def guessed_uses(weights: Iterable[Slots]) -> dict[Slots, int]:
    return {it: len(it.places) for it in weights}


def _size_of(slots: Slots) -> int:
    return slots.get().numel() * slots.get().itemsize


def _holds_experts(slots: Slots) -> bool:
    """`transformers` stacks a layer's experts along the first dimension."""
    tensor, count = slots.get(), getattr(slots.places[0][0], "num_experts", None)
    is_stack = tensor.dim() >= 3 and tensor.shape[0] == count and _is_in_rows(tensor)
    return is_stack and _size_of(slots) // tensor.shape[0] % _EXPERT_ALIGNMENT == 0


def _is_looked_up(slots: Slots) -> bool:
    """Whether it is an embedding that is read by rows. One tied to an output head is used whole."""
    return len(slots.places) == 1 and is_embedding(slots) and _is_in_rows(slots.get())


def _is_in_rows(tensor: torch.Tensor) -> bool:
    return tensor.stride(0) * tensor.shape[0] == tensor.numel() and not tensor.storage_offset()


def _room_of(table: Slots, slots: int) -> int:
    rows = table.get().shape[0]
    return RowCache.room(rows, _size_of(table) // rows, slots)


def _shared_out(tables: list[Slots], room: int) -> dict[Slots, int]:
    """Each table keeps the same share of its rows, within `room` beyond what it takes with none."""
    share = min(room / max(sum(map(_size_of, tables)), 1), 1)
    found = {}
    for table in tables:
        slots, most = int(table.get().shape[0] * share), _size_of(table) * share
        while slots and _room_of(table, slots) - _room_of(table, 0) > most:
            slots = min(slots - 1, slots * 63 // 64)
        found[table] = slots
    return found


def _groups(model: torch.nn.Module, weights: Mapping[Slots, int]) -> list[list[Slots]]:
    """Each weight once, in order, with those that an operation takes beside it."""
    group_of: dict[Slots, list[Slots]] = {}
    for members in used_together(model, weights):
        group = [it for it in members if it not in group_of]
        group_of |= dict.fromkeys(group, group)
    groups = (group_of.get(it, [it]) for it in weights)
    return list({group[0]: group for group in groups}.values())
