"""A prompt's keys and values as pages.

A page has a fixed number of tokens, and one part of the layers. For each token in turn, it has the
keys and then the values of each of those layers. So a run of pages is one matrix, each page crosses
the link in one piece, and the first layers can run while the last ones are on their way.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..._native import Cache, CacheCall
from .._devices import current_stream
from .bypass import Bypass

# Directories keep pages, so this changes whenever their layout or their keys do.
FORMAT = 1
# A put takes about this much memory besides the KV cache.
_MOST_STAGED = 256 << 20
# With more parts the first layer starts sooner, but there are more pages to look up.
_PARTS = 4


def keys_of(tokens: torch.Tensor, page_tokens: int) -> list[bytes]:
    """A key for each whole page. It is a hash of the page's tokens and of the key before it."""
    keys, key, data, step = [], b"", tokens.numpy().tobytes(), page_tokens * tokens.itemsize
    for start in range(0, len(data) - step + 1, step):
        key = hashlib.sha256(key + data[start : start + step]).digest()
        keys.append(key)
    return keys


def states_of(past: Any) -> list[torch.Tensor]:
    """Each layer's keys and values, by row, head, token and element."""
    return [it for layer in past.layers for it in (layer.keys, layer.values)]


@dataclass(frozen=True)
class Layout:
    """What a model's KV cache has for each token."""

    dtypes: tuple[torch.dtype, ...]
    """For each of the states."""
    shapes: tuple[tuple[int, int], ...]
    """The heads of each, and the elements of a head."""
    device: torch.device

    @staticmethod
    def of(past: Any, tokens: int) -> "Layout":
        states = states_of(past)
        if not states or any(it is None or it.dim() != 4 or it.shape[2] != tokens for it in states):
            raise Bypass("the model's KV cache doesn't have one entry a token in every layer")
        if len({it.device for it in states}) > 1:
            raise Bypass("the model's layers are on several devices")
        shapes = tuple((it.shape[1], it.shape[3]) for it in states)
        layout = Layout(tuple(it.dtype for it in states), shapes, states[0].device)
        if any(size % it.itemsize for size in layout.sizes() for it in set(layout.dtypes)):
            raise Bypass("the model's KV cache has types that can't be aligned in a page")
        return layout

    def sizes(self) -> list[int]:
        """A token's bytes in each of the states."""
        states = zip(self.dtypes, self.shapes, strict=True)
        return [dtype.itemsize * heads * elements for dtype, (heads, elements) in states]

    def parts(self) -> list["Layout"]:
        """Those of runs of layers, of which each has two states."""
        step = 2 * math.ceil(len(self.dtypes) / 2 / _PARTS)
        runs = (slice(at, at + step) for at in range(0, len(self.dtypes), step))
        return [Layout(self.dtypes[it], self.shapes[it], self.device) for it in runs]

    def states_in(self, matrix: torch.Tensor) -> Iterator[torch.Tensor]:
        """Views of bytes that lie by row and token, in the shapes of `states_of`."""
        columns = matrix.split(self.sizes(), dim=2)
        for it, dtype, shape in zip(columns, self.dtypes, self.shapes, strict=True):
            yield it.view(dtype).unflatten(2, shape).transpose(1, 2)


@dataclass
class Load:
    """One part's pages on their way."""

    layout: Layout
    matrix: torch.Tensor
    calls: list[CacheCall]
    page_tokens: int
    _arrived: int | None = None

    @property
    def found(self) -> int:
        return self.matrix.shape[1]

    def arrived(self) -> int:
        """Waits, and counts the tokens before the first page that has gone or is damaged."""
        if self._arrived is None:
            count = min(([*it.wait(), False].index(False) for it in self.calls), default=0)
            self._arrived = count * self.page_tokens
        return self._arrived

    def states(self, tokens: int) -> list[torch.Tensor]:
        return list(self.layout.states_in(self.matrix[:, :tokens].to(self.layout.device)))


class Pages:
    """One model's pages, in a namespace of their own."""

    def __init__(self, cache: Cache, layout: Layout, page_tokens: int) -> None:
        self.cache, self.layout, self.page_tokens = cache, layout, page_tokens
        self._parts = layout.parts()
        # If the cache has another device, the pages go by way of the CPU.
        is_direct = cache.device == str(layout.device)
        self._device = layout.device if is_direct else torch.device("cpu")

    def start_load(self, keys: list[list[bytes]]) -> list[Load]:
        """Starts to load as many pages as every row has. No part gets more than the one before."""
        loads, count = [], len(keys[0])
        for number, part in enumerate(self._parts):
            own = [_of_part(it[:count], number) for it in keys]
            count = min(map(self.cache.longest_prefix, own))
            matrix = self._matrix(part, len(keys), count)
            rows = zip(own, matrix, strict=True) if count else ()
            calls = [self._start(self.cache.load_spans, it[:count], row) for it, row in rows]
            loads.append(Load(part, matrix, calls, self.page_tokens))
        return loads

    def put(self, keys: list[list[bytes]], past: Any, restored: int) -> None:
        """Puts the pages that the cache lacks. It has just had the first `restored` tokens."""
        states, known = iter(states_of(past)), restored // self.page_tokens
        for number, part in enumerate(self._parts):
            own = [next(states) for _ in part.dtypes]
            for row, of_row in enumerate(keys):
                later = [
                    it[row : row + 1, :, known * self.page_tokens :] for it in own if of_row[known:]
                ]
                self._put_part(part, _of_part(of_row[known:], number), later)
        endings = [bytes([it]) for it in range(len(self._parts))]
        for of_row in keys:
            self.cache.touch([key + ending for key in of_row for ending in endings])

    def _put_part(self, part: Layout, keys: list[bytes], states: list[torch.Tensor]) -> None:
        tokens = self.page_tokens
        most = max(_MOST_STAGED // (tokens * sum(part.sizes())), 1)
        for start, stop in _gaps(self.cache.contains(keys), most):
            matrix = self._matrix(part, 1, stop - start)
            for place, state in zip(part.states_in(matrix), states, strict=True):
                place.copy_(state[:, :, start * tokens : stop * tokens])
            self._start(self.cache.put_spans, keys[start:stop], matrix[0]).wait()

    def _matrix(self, part: Layout, rows: int, pages: int) -> torch.Tensor:
        shape = rows, pages * self.page_tokens, sum(part.sizes())
        return torch.empty(shape, dtype=torch.uint8, device=self._device)

    def _start(self, call: Any, keys: list[bytes], row: torch.Tensor) -> CacheCall:
        start, size = row.data_ptr(), self.page_tokens * row.shape[1]
        spans = [[(start + page * size, size)] for page in range(len(keys))]
        stream = current_stream(row.device)
        started: CacheCall = call(keys, spans, owner=row, on_device=row.is_cuda, stream=stream)
        return started


def _of_part(keys: list[bytes], number: int) -> list[bytes]:
    ending = bytes([number])
    return [it + ending for it in keys]


def _gaps(present: list[bool], most: int) -> Iterator[tuple[int, int]]:
    """The runs of absent pages, each of at most that many."""
    start = 0
    for at, is_present in enumerate([*present, True]):
        if is_present or at - start == most:
            if at > start:
                yield start, at
            start = at + is_present
