"""Gets at weights' elements: under leases on the device, or as copies that need no budget."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch.utils.dlpack import from_dlpack

from ..._errors import NoRoomError
from ..._native import Buffer
from .._devices import current_stream
from .source import GRAIN, Lender, Source, View, room_for

if TYPE_CHECKING:
    from .graphs import Capture


def leased(sources: Iterable[Source]) -> dict[Source, torch.Tensor]:
    """Each one's elements on the device, for reading. The tensors hold the leases."""
    by_lender: dict[Lender, dict[Source, Buffer]] = {}
    found = {}
    for source in dict.fromkeys(sources):
        flat, buffer, compute = source.elements(), source.buffer, source.compute
        source.lender.note_use(source)
        if flat is not None:
            found[source] = flat
        elif buffer is not None:
            by_lender.setdefault(source.lender, {})[source] = buffer
        elif compute is None:
            source.check_alive()
        else:
            data = compute()
            # A parameter can't view an inference tensor.
            found[source] = data.to(source.lender.device, copy=data.is_inference())
    for lender, buffers in by_lender.items():
        found |= _under_any_budget(lender, buffers)
    return {it: data.view(it.dtype) for it, data in found.items()}


def leased_one(source: Source) -> torch.Tensor:
    """As `leased`, by a shorter way for a weight that stays, or simply streams."""
    lender, buffer = source.lender, source.buffer
    if (flat := source.elements()) is not None:
        lender.note_use(source)
        return flat
    is_plain = source.table is None and lender.capture is None
    if not is_plain or buffer is None or lender.weights is None or source.is_oversized:
        return leased((source,))[source]
    lender.note_use(source)
    try:
        stream = current_stream(lender.device)
        capsules = lender.weights.lease((buffer,), stream, lender.calls.later())
    except NoRoomError as error:
        if error.kind != "TooLarge":
            raise
        return leased((source,))[source]
    return from_dlpack(capsules.pop()).view(source.dtype)


def _under_any_budget(lender: Lender, buffers: dict[Source, Buffer]) -> dict[Source, torch.Tensor]:
    """A default budget may fall at any time, and what was to be leased then needs a copy."""
    while True:
        budget = lender.budget
        try:
            return _bytes_of(lender, dict(buffers))
        except NoRoomError as error:
            if error.kind != "TooLarge" or lender.budget >= budget:
                raise


def _bytes_of(lender: Lender, buffers: dict[Source, Buffer]) -> dict[Source, torch.Tensor]:
    assert lender.weights is not None
    if (capture := capture_of(lender)) is not None:
        return {source: capture.load(source, buffer) for source, buffer in buffers.items()}
    stream, found = current_stream(lender.device), {}
    for source in [it for it in buffers if it.table is not None]:
        if (data := lender.pager.before_whole_use(source)) is not None:
            found[source] = data
            del buffers[source]
    room = lender.room
    for source in [it for it in buffers if room_for(it.nbytes) > room]:
        if room_for(source.nbytes) > lender.budget:
            lender.warn_of_copy(
                f"an operation takes all of {source.name}, which is larger than the device budget; "
                "it gets a copy"
            )
        found[source] = _copy_of(buffers.pop(source), lender)
    while (
        len(buffers) > 1 and (total := sum(room_for(it.nbytes) for it in buffers.values())) > room
    ):
        source = min(buffers, key=lambda it: buffers[it].nbytes)
        if total > lender.budget:
            lender.warn_of_copy(
                f"an operation takes {source.name} and other weights, which don't fit the device "
                "budget together; it gets copies of the smallest"
            )
        found[source] = _copy_of(buffers.pop(source), lender)
    # One call, so that threads can't each hold a part of what they need.
    later = lender.calls.later()
    capsules = lender.weights.lease(buffers.values(), stream, later) if buffers else []
    return found | dict(zip(buffers, map(from_dlpack, capsules), strict=True))


def capture_of(lender: Lender) -> Capture | None:
    """The graph that this thread's work goes into."""
    capture = lender.capture
    return capture if capture is not None and torch.cuda.is_current_stream_capturing() else None


def _copy_of(buffer: Buffer, lender: Lender) -> torch.Tensor:
    assert lender.weights is not None
    stream = current_stream(lender.device)
    if room_for(buffer.nbytes) <= lender.room:
        capsules = lender.weights.lease([buffer], stream, lender.calls.later())
        return from_dlpack(capsules.pop()).clone()
    data = torch.empty(buffer.nbytes, dtype=torch.uint8, device=lender.device)
    lender.weights.copy_out(buffer, data)
    return data


def copied(source: Source) -> torch.Tensor:
    """Its elements on the device, in memory of their own."""
    buffer, lender = source.buffer, source.lender
    if buffer is None or source.flat is not None:
        return leased([source])[source].clone()
    lender.note_use(source)
    if (capture := capture_of(lender)) is not None:
        return capture.load(source, buffer).view(source.dtype)
    return _copy_of(buffer, lender).view(source.dtype)


def read_elements(source: Source, start: int, count: int) -> torch.Tensor:
    """A copy of those elements on the CPU. Only they are moved, and the store is left as it is."""
    buffer, compute, dtype = source.buffer, source.compute, source.dtype
    if (flat := source.elements()) is not None:
        return flat[start : start + count].to("cpu", copy=True)
    if buffer is None:
        source.check_alive()
        assert compute is not None
        return compute().view(dtype)[start : start + count].to("cpu", copy=True)
    data = torch.empty(count, dtype=dtype, device="cpu")
    if count:
        buffer.read_into(data.view(torch.uint8), start * dtype.itemsize)
    return data


def check_rows(indices: torch.Tensor, rows: int, name: str, *, wraps: bool = False) -> None:
    """It waits for the device. With `wraps`, negative indices count from the end."""
    for index in torch.stack(torch.aminmax(indices)).tolist() if indices.numel() else ():
        if not (-rows if wraps else 0) <= index < rows:
            raise IndexError(f"index {index} is out of range for the {rows} rows of {name}")


def read_rows(source: Source, starts: torch.Tensor, count: int) -> torch.Tensor:
    """`count` elements from each of `starts` on, end to end on the device."""
    buffer, dtype = source.buffer, source.dtype
    assert buffer is not None
    data = torch.empty(len(starts) * count, dtype=dtype, device="cpu")
    if data.numel():
        buffer.read_rows_into(data.view(torch.uint8), (starts * dtype.itemsize).tolist())
    return data.to(source.lender.device)


def read_around(source: Source, view: View) -> tuple[torch.Tensor, View]:
    """The elements from a view's first to its last on the CPU, and how it lies in those.

    Its alignment is kept, since that chooses kernels.
    """
    size, used = view.dtype.itemsize, source.dtype.itemsize
    first = view.offset * size // GRAIN * GRAIN
    end = min(math.ceil((view.offset + view.span) * size / used), source.count)
    flat = read_elements(source, first // used, max(end - first // used, 0))
    return flat, view._replace(offset=view.offset - first // size)


def read_tensor(source: Source, view: View) -> torch.Tensor:
    """A copy of a view on the CPU, with its strides."""
    flat, within = read_around(source, view)
    return within.within(flat)
