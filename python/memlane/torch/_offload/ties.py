"""Unties the tensors that a model ties and its checkpoint doesn't, as `transformers` does."""

from os import PathLike

import torch

from ..._errors import DataError
from .library import Saved
from .loading.lazy import Lazy
from .slots import Slots

# So many elements are compared at a time.
_STEP = 1 << 24


def untie(slots: Slots, held: dict[str, Saved], path: str | PathLike[str]) -> dict[Slots, Saved]:
    """The tensor, or each of its parts that has a value of its own.

    `held` has the value for each of its names that has one. The others stay with the first.
    """
    distinct: list[Saved] = []
    # A module that has two names has one place for both.
    places = {name: (id(it), at) for name, (it, at) in zip(slots.names, slots.places, strict=True)}
    found: dict[tuple[int, str], Saved] = {}
    for name in filter(held.__contains__, slots.names):
        saved = next((it for it in distinct if _are_same(it.value, held[name].value)), held[name])
        distinct += [saved] * (saved not in distinct)
        if (other := found.setdefault(places[name], saved)) is not saved:
            message = f"{other.key} and {saved.key} differ in {path}, but are one module's"
            raise DataError(f"{message} in the model", "Checkpoint", path=path)
    if len(distinct) == 1:
        return {slots: distinct[0]}

    parts: dict[Saved, Slots] = {}
    for name, place in zip(slots.names, slots.places, strict=True):
        saved = found.get(places[name], distinct[0])
        part = parts.setdefault(saved, Slots(slots.is_parameter, is_untied=bool(parts)))
        part.names.append(name)
        part.places.append(place)
    return {part: saved for saved, part in parts.items()}


def _are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one is other or one.dtype != other.dtype:
        return one is other
    if isinstance(one, Lazy) and isinstance(other, Lazy):
        places = [(it.stored, it.storage_offset(), it.stride()) for it in (one, other)]
        if places[0] == places[1]:
            return True
    one, other = torch.atleast_1d(one, other)
    rows = max(_STEP // max(one.shape[1:].numel(), 1), 1)
    # By their bytes, since a NaN isn't equal to itself.
    pairs = zip(one.split(rows), other.split(rows), strict=True)
    return all(torch.equal(_bytes_of(ours), _bytes_of(theirs)) for ours, theirs in pairs)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.read() if isinstance(tensor, Lazy) else tensor
    return tensor.contiguous().flatten().view(torch.uint8)
