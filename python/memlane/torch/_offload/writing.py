"""Makes writes to weights last, and finds room for their results.

A weight is written in place where its result is sure of room. Any other is written in a copy, which
becomes a new buffer. So the user's files are only read, and a write that fails has changed nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch
from torch.utils.dlpack import from_dlpack

from ..._errors import Error, NoRoomError
from ..._native import Buffer
from .._devices import current_stream
from .reading import copied, read_elements
from .source import Lender, Source, room_for


def for_writing(
    sources: Iterable[Source], may_lease: bool
) -> tuple[dict[Source, torch.Tensor], list[Source]]:
    """Each one's elements, and those of them that are copies, which are yet to be `kept`."""
    first, *others = dict.fromkeys(sources)
    lender, buffer = first.lender, first.buffer
    if may_lease and (flat := lender.residence.elements_of(first)) is not None:
        lender.note_use(first)
        first.pickled, lender.was_written = None, True
        return {it: copied(it) for it in others} | {first: flat.view(-1)}, others
    lender.pager.drop_rows_of(first)
    if not (may_lease and buffer and _can_write_in_place(first)):
        return {it: copied(it) for it in (first, *others)}, [first, *others]
    assert lender.weights is not None
    found = {it: copied(it) for it in others}
    capsule = lender.weights.lease_mut([buffer], current_stream(lender.device)).pop()
    first.pickled, lender.was_written = None, True
    return found | {first: from_dlpack(capsule).view(first.dtype)}, others


def _can_write_in_place(source: Source) -> bool:
    is_free = source.is_own and not source.is_captured and source.flat is None
    return is_free and not source.is_oversized and _has_room(source.lender, 0)


def keep(source: Source, flat: torch.Tensor) -> None:
    """Makes `flat` the source's elements."""
    with source.lender.writing:
        if (staying := source.lender.residence.elements_of(source)) is not None:
            source.lender.note_use(source)
            with torch.no_grad():
                staying.copy_(flat)
            source.pickled, source.lender.was_written = None, True
        elif flat.numel():
            source.lender.pager.drop_rows_of(source)
            _point(source, _place(flat, source.name, source.lender, source))
            source.lender.was_written = True


def source_for(flat: torch.Tensor, instead_of: Source) -> Source:
    """A new source with a copy of `flat`, which may take the room of `instead_of`."""
    lender, name = instead_of.lender, instead_of.name
    instead_of.check_alive()
    if not flat.numel():
        return Source.of_tensor(name, flat.new_empty(0, device=lender.device), lender)
    with lender.writing:
        lender.residence.note_change()
        buffer = _place(flat, name, lender, instead_of)
        lender.was_written = True
        return Source(name, buffer, flat.dtype, lender, is_own=True)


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
    if lender.room < lender.budget and (size > lender.room or not _has_room(lender, size)):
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


def _put_in_room_of(source: Source, flat: torch.Tensor, name: str) -> Buffer:
    """The old elements wait in ordinary memory, where they last for as long as a view has them."""
    old, lender = read_elements(source, 0, source.count), source.lender
    data = old.view(torch.uint8)
    vars(source).update(buffer=None, compute=lambda: data, nbytes=old.nbytes)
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
