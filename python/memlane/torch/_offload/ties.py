"""Unties the tensors that a model ties and its checkpoint doesn't, as `transformers` does."""

from os import PathLike

import torch

from ..._errors import DataError
from ..._native import Buffer, Store
from .._leases import read
from .slots import Slots

# More than a store adds to a buffer's size.
_SLACK = 4096


def untie(
    held: dict[Slots, dict[str, str]],
    buffers: dict[str, Buffer],
    path: str | PathLike[str],
    variant: str | None,
) -> dict[Slots, str]:
    """Each tensor, or each of its parts that has a value of its own, with its key in `buffers`.

    `held` has the key for each of a tensor's names that has one.
    """
    compared = [key for it in held.values() if len(set(it.values())) > 1 for key in it.values()]
    if compared:
        room = 2 * (max(buffers[key].nbytes for key in compared) + _SLACK)
        buffers = Store("cpu", device_budget=room).open_checkpoint(path, variant=variant)
    found: dict[Slots, str] = {}
    for slots, keys in held.items():
        found |= _parts(slots, _without_copies(keys, buffers), path)
    return found


def _without_copies(keys: dict[str, str], buffers: dict[str, Buffer]) -> dict[str, str]:
    """Puts the first key with a value in place of the later ones with the same."""
    firsts: dict[str, str] = {}
    for key in dict.fromkeys(keys.values()):
        same = (it for it in dict.fromkeys(firsts.values()) if _are_same(buffers[it], buffers[key]))
        firsts[key] = next(same, key)
    return {name: firsts[key] for name, key in keys.items()}


def _are_same(one: Buffer, other: Buffer) -> bool:
    if one.dtype != other.dtype or one.nbytes == 0:
        return one.nbytes == 0
    with read(one, check=False) as ours, read(other, check=False) as theirs:
        # By their bytes, since a NaN isn't equal to itself.
        return torch.equal(ours.flatten().view(torch.uint8), theirs.flatten().view(torch.uint8))


def _parts(slots: Slots, keys: dict[str, str], path: str | PathLike[str]) -> dict[Slots, str]:
    """A place that has no key stays with the first that has one."""
    # A module that has two names has one place for both.
    places = {name: (id(it), at) for name, (it, at) in zip(slots.names, slots.places, strict=True)}
    key_at: dict[tuple[int, str], str] = {}
    for name, key in keys.items():
        if (other := key_at.setdefault(places[name], key)) != key:
            message = f"{other} and {key} differ in {path}, but are one module's in the model"
            raise DataError(message, "Checkpoint", path=path)

    first = next(iter(keys.values()))
    parts: dict[str, Slots] = {}
    for name, place in zip(slots.names, slots.places, strict=True):
        key = key_at.get(places[name], first)
        part = parts.setdefault(key, Slots(slots.is_parameter, is_untied=bool(parts)))
        part.names.append(name)
        part.places.append(place)
    return {part: key for key, part in parts.items()}
