"""The bytes behind lazy tensors, and the slices of them that need no copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ...._native import Buffer, Store, Weights

# A buffer made of contiguous runs of a file that are shorter than this many bytes loads too slowly.
_LEAST_RUN = 32


@dataclass(eq=False)
class Stored:
    """The storage of lazy tensors. Views share it, and a write is visible in all of them."""

    store: Store
    buffer: Buffer
    """Only its bytes are used. Its shape and strides are ignored."""
    dtype: torch.dtype
    is_in_files: bool
    casts: tuple[torch.dtype, ...] = ()
    """The dtypes that the elements have yet to be cast to, in order. Each cast may round."""
    keys: frozenset[str] = field(default_factory=frozenset)
    """The keys of the checkpoint's tensors that the bytes come from."""

    @staticmethod
    def of(store: Store, flat: torch.Tensor, name: str) -> Stored:
        buffer = Weights(store).put(flat.detach().view(torch.uint8), name, "device")
        return Stored(store, buffer, flat.dtype, is_in_files=False)

    @property
    def used_as(self) -> torch.dtype:
        return self.casts[-1] if self.casts else self.dtype

    @property
    def count(self) -> int:
        return self.buffer.nbytes // self.dtype.itemsize

    def read(self, start: int, count: int) -> torch.Tensor:
        """Reads `count` elements from `start` to the CPU, and applies the casts."""
        data = torch.empty(count * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        if count:
            self.buffer.read_into(data, start * self.dtype.itemsize)
        data = data.view(self.dtype)
        for dtype in self.casts:
            data = data.to(dtype)
        return data

    def replace(self, flat: torch.Tensor) -> None:
        """Stores `flat` in a new buffer. Other holders of the old buffer keep the old bytes."""
        new = Stored.of(self.store, flat, min(self.keys, default="a converted tensor"))
        self.buffer, self.dtype, self.is_in_files, self.casts = new.buffer, new.dtype, False, ()

    def part(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> Buffer | None:
        """Returns a new contiguous buffer of a view's elements, before their casts.

        Returns `None` unless the elements are in files, and the view can be made by reshaping the
        buffer and slicing its dimensions.
        """
        dims = _merged(shape, strides)
        if not self.is_in_files or 0 in shape or not self._is_box(dims):
            return None
        steps = [stride for _, stride in dims]
        whole = [outer // inner for outer, inner in zip([self.count, *steps], steps, strict=False)]
        buffer = self.buffer.as_bytes().view(whole, self.dtype)
        for dim, (size, stride) in enumerate(dims):
            start, offset = divmod(offset, stride)
            if start + size > whole[dim]:
                return None
            buffer = buffer.slice(dim, start, start + size)
        return buffer.view(shape, self.dtype)

    def _is_box(self, dims: list[tuple[int, int]]) -> bool:
        steps, (run, last) = [stride for _, stride in dims], dims[-1]
        if last != 1 or 0 in steps or (len(dims) > 1 and not is_long(run, self.dtype)):
            return False
        return all(a % b == 0 for a, b in zip([self.count, *steps], steps, strict=False))


def is_long(run: int, dtype: torch.dtype) -> bool:
    """Whether a buffer may be pieced together from runs of so many elements."""
    return run * dtype.itemsize >= _LEAST_RUN


def _merged(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Sizes and strides of the same elements in the same order, in the fewest dimensions."""
    dims: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if dims and dims[-1][1] == size * stride:
            size *= dims.pop()[0]
        dims.append((size, stride))
    return dims or [(1, 1)]
