"""Makes writes to weights last, and finds room for their results.

A weight is written in place where its result is sure of room. Any other is written in a copy, which
becomes a new buffer. So the user's files are only read, and a write that fails has changed nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import torch
from torch.utils.dlpack import from_dlpack

from ..._errors import Error, NoRoomError
from ..._native import Buffer
from .._arguments import tensors
from .._devices import current_stream
from .reading import capture_of, copied, read_elements
from .source import Lender, Source, room_for

if TYPE_CHECKING:
    from .weight import Weight


def for_writing(
    sources: Iterable[Source], may_lease: bool
) -> tuple[dict[Source, torch.Tensor], list[Source]]:
    """Each one's elements, and those of them that are copies, which are yet to be `kept`."""
    found, copies = {}, []
    in_place: dict[Lender, dict[Source, Buffer]] = {}
    for source in dict.fromkeys(sources):
        lender, buffer = source.lender, source.buffer
        if may_lease and (flat := lender.residence.elements_of(source)) is not None:
            found[source] = flat.view(-1)
            continue
        lender.pager.drop_rows_of(source)
        beside = in_place.setdefault(lender, {})
        if may_lease and buffer is not None and _can_write_in_place(source, beside):
            beside[source] = buffer
        else:
            copies.append(source)
    copied_now = {it: copied(it) for it in copies}
    for lender, buffers in in_place.items():
        if (leased := _leased_for_writing(lender, buffers)) is None:
            copied_now |= {it: copied(it) for it in buffers}
        found |= leased or {}
    for source in found:
        source.lender.note_use(source)
        source.note_write()
    return found | copied_now, list(copied_now)


def _can_write_in_place(source: Source, beside: Collection[Source] = ()) -> bool:
    is_free = source.is_own and not source.is_captured and source.flat is None
    fits = sum(room_for(it.nbytes) for it in (source, *beside)) <= source.lender.room
    return is_free and fits and (bool(beside) or _has_room(source.lender, 0))


def _leased_for_writing(
    lender: Lender, buffers: dict[Source, Buffer]
) -> dict[Source, torch.Tensor] | None:
    """`None` if a default budget has fallen below them."""
    if not buffers:
        return {}
    assert lender.weights is not None
    try:
        capsules = lender.weights.lease_mut(buffers.values(), current_stream(lender.device))
    except NoRoomError as error:
        if error.kind != "TooLarge":
            raise
        return None
    return {
        it: from_dlpack(data).view(it.dtype) for it, data in zip(buffers, capsules, strict=True)
    }


def count_write(*targets: Weight, by_autograd: bool = False) -> None:
    """Increments their versions, so that a graph which has saved one refuses to run its backward
    pass.
    """
    for target in targets:
        target._memlane_writes[0] += 1
        counted = [] if by_autograd else [target]
        with torch._C.DisableTorchFunctionSubclass():
            torch._C._increment_version([*counted, *tensors(vars(target).get("_memlane_base"))])


def keep(source: Source, flat: torch.Tensor) -> None:
    """Makes `flat` the source's elements."""
    if capture_of(source.lender) is None:
        source.lender.calls.wait_for_uploads()
    with source.lender.writing:
        if (staying := source.lender.residence.elements_of(source)) is not None:
            source.lender.note_use(source)
            with torch.no_grad():
                staying.copy_(flat)
            source.note_write()
        elif flat.numel():
            replace_buffer(source, flat)
            source.note_write()


def replace_buffer(source: Source, flat: torch.Tensor) -> None:
    """Gives the source a new buffer with `flat`. The caller holds the lender's `writing` lock."""
    source.lender.pager.drop_rows_of(source)
    _point(source, _place(flat, source.name, source.lender, source))


def write_back(source: Source, flat: torch.Tensor) -> None:
    """As `keep`, in the same buffer if it can. That keeps its place in the plans."""
    with source.lender.writing:
        if source.buffer is not None and _can_write_in_place(source):
            source.lender.pager.drop_rows_of(source)
            if leased := _leased_for_writing(source.lender, {source: source.buffer}):
                source.note_write()
                leased.pop(source).copy_(flat)
                return
        keep(source, flat)


def taken(flat: torch.Tensor, name: str, lender: Lender) -> Buffer:
    """A new buffer with a copy of `flat`, which is on the lender's device."""
    assert lender.weights is not None
    stream = current_stream(lender.device)
    return lender.weights.take((flat.data_ptr(), flat.nbytes), name, lender.room, stream)


def source_for(flat: torch.Tensor, instead_of: Source) -> Source:
    """A new source with a copy of `flat`, which may take the room of `instead_of`."""
    lender, name = instead_of.lender, instead_of.name
    instead_of.check_alive()
    if not flat.numel():
        return Source.of_tensor(name, flat.new_empty(0, device=lender.device), lender)
    with lender.writing:
        if instead_of.is_weight:
            lender.residence.note_change()
        buffer = _place(flat, name, lender, instead_of)
        lender.was_written |= instead_of.is_weight
        return Source(name, buffer, flat.dtype, lender, is_own=True, is_weight=instead_of.is_weight)


def _point(source: Source, buffer: Buffer) -> None:
    # In one step, for the threads that read.
    vars(source).update(
        buffer=buffer,
        nbytes=buffer.nbytes,
        compute=None,
        is_own=True,
        pickled=None,
        is_captured=False,
    )
    source.lender.sources.add(source)


def _place(flat: torch.Tensor, name: str, lender: Lender, instead_of: Source) -> Buffer:
    size = room_for(flat.nbytes)
    needs_window = size > lender.room and flat.device != lender.device
    if lender.room < lender.budget and (needs_window or not _has_room(lender, size)):
        lender.residence.release()
    try:
        try:
            return _put(flat, name, lender)
        except NoRoomError:
            if instead_of.buffer is None or instead_of.stay or not instead_of.is_own:
                raise
        return _put_in_room_of(instead_of, flat, name)
    except NoRoomError as error:
        if error.kind in ("DiskFull", "OutOfMemory"):
            raise
        message = (
            f"there is no room for the new value of {name}, so it keeps the old one; raise "
            f"`host_budget`, or pass `spill_dir` ({error})"
        )
        raise NoRoomError(message, **vars(error)) from None


def move_to_ram(source: Source) -> torch.Tensor:
    """Its elements leave the store for ordinary memory, and last for as long as a view has them."""
    flat = read_elements(source, 0, source.count)
    data = flat.view(torch.uint8)
    vars(source).update(buffer=None, compute=lambda: data, nbytes=flat.nbytes)
    return flat


def _put_in_room_of(source: Source, flat: torch.Tensor, name: str) -> Buffer:
    old, lender = move_to_ram(source), source.lender
    try:
        return _put(flat, name, lender)
    except BaseException:
        with contextlib.suppress(Error):
            _point(source, _put(old, source.name, lender))
        raise


def _put(flat: torch.Tensor, name: str, lender: Lender) -> Buffer:
    """A new buffer, which leaves every weight a place to be evicted to."""
    assert lender.weights is not None
    data, size = flat.view(torch.uint8), room_for(flat.nbytes)
    budgets = lender.weights.store.stats().budget
    if not _has_room(lender, size):
        # They may still fit as they are coded, which only moving them there tells.
        _send_to_host(lender)
        buffer = lender.weights.put(data, name, "host")
        buffer.move_to("host")
        _send_to_host(lender)
        return buffer
    if size > lender.room and flat.device == lender.device:
        return taken(flat, name, lender)
    buffer = lender.weights.put(data, name, "device")
    if budgets["file"] and buffer.tiers == ("device",):
        # A full disk then fails this write, and not the passes after it.
        buffer.move_to("host" if size <= budgets["host"] else "file")
    return buffer


def _send_to_host(lender: Lender) -> None:
    for source in list(lender.sources):
        if source.is_own and source.buffer and not source.stay and "device" in source.buffer.tiers:
            source.buffer.move_to("host")


def _has_room(lender: Lender, more: int) -> bool:
    """Whether every weight that has no file would have a place, with `more` bytes among them."""
    assert lender.weights is not None
    stats = lender.weights.store.stats()
    host = stats.budget["host"]
    if stats.budget["file"] or stats.used["device"] + stats.plain["host"] + more <= host:
        return True
    sizes = [(room_for(it.nbytes), it.is_own) for it in list(lender.sources) if it.buffer]
    own, every = sum(size for size, is_own in sizes if is_own), sum(size for size, _ in sizes)
    return own + more <= host or every + more <= stats.budget["device"]
