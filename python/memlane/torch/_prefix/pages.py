"""A prompt's keys and values as pages.

A page has a fixed number of tokens. For each token in turn, it has the keys and then the values of
each layer. So a run of pages is one matrix, and each page crosses the link in one piece.
"""

import hashlib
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


def keys_of(tokens: list[int], page_tokens: int) -> list[bytes]:
    """A key for each whole page. It is a hash of the page's tokens and of the key before it."""
    keys, key = [], b""
    for start in range(0, len(tokens) - page_tokens + 1, page_tokens):
        key = hashlib.sha256(key + repr(tokens[start : start + page_tokens]).encode()).digest()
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

    def states_in(self, matrix: torch.Tensor) -> Iterator[torch.Tensor]:
        """Views of bytes that lie by row and token, in the shapes of `states_of`."""
        columns = matrix.split(self.sizes(), dim=2)
        for it, dtype, shape in zip(columns, self.dtypes, self.shapes, strict=True):
            yield it.view(dtype).unflatten(2, shape).transpose(1, 2)


class Pages:
    """One model's pages, in a namespace of their own."""

    def __init__(self, cache: Cache, layout: Layout, page_tokens: int) -> None:
        self.cache, self.layout, self.page_tokens = cache, layout, page_tokens
        self._token_size = sum(layout.sizes())
        # If the cache has another device, the pages go by way of the CPU.
        is_direct = cache.device == str(layout.device)
        self._device = layout.device if is_direct else torch.device("cpu")

    def start_load(self, keys: list[list[bytes]]) -> "Load":
        """Starts to load as many pages as every row has."""
        count = min(map(self.cache.longest_prefix, keys))
        matrix = self._matrix(len(keys), count)
        rows = zip(keys, matrix, strict=True) if count else ()
        calls = [self._start(self.cache.load_spans, it[:count], row) for it, row in rows]
        return Load(self, matrix, calls)

    def put(self, keys: list[list[bytes]], past: Any) -> None:
        """Puts the pages that the cache lacks."""
        states, tokens = states_of(past), self.page_tokens
        most = max(_MOST_STAGED // (tokens * self._token_size), 1)
        for row, of_row in enumerate(keys):
            for start, stop in _gaps(self.cache.contains(of_row), most):
                matrix = self._matrix(1, stop - start)
                for place, state in zip(self.layout.states_in(matrix), states, strict=True):
                    place.copy_(state[row : row + 1, :, start * tokens : stop * tokens])
                self._start(self.cache.put_spans, of_row[start:stop], matrix[0]).wait()
            self.cache.touch(of_row)

    def _matrix(self, rows: int, pages: int) -> torch.Tensor:
        shape = rows, pages * self.page_tokens, self._token_size
        return torch.empty(shape, dtype=torch.uint8, device=self._device)

    def _start(self, call: Any, keys: list[bytes], row: torch.Tensor) -> CacheCall:
        start, size = row.data_ptr(), self.page_tokens * self._token_size
        spans = [[(start + page * size, size)] for page in range(len(keys))]
        stream = current_stream(row.device)
        started: CacheCall = call(keys, spans, owner=row, on_device=row.is_cuda, stream=stream)
        return started


def _gaps(present: list[bool], most: int) -> Iterator[tuple[int, int]]:
    """The runs of absent pages, each of at most that many."""
    start = 0
    for at, is_present in enumerate([*present, True]):
        if is_present or at - start == most:
            if at > start:
                yield start, at
            start = at + is_present


@dataclass
class Load:
    pages: Pages
    matrix: torch.Tensor
    calls: list[CacheCall]

    def finish(self, past: Any, most: int) -> int:
        """Gives an empty KV cache at most that many tokens, and says how many.

        A page that has gone since it was found, or is damaged, ends the prefix.
        """
        count = min(([*it.wait(), False].index(False) for it in self.calls), default=0)
        layout, tokens = self.pages.layout, min(count * self.pages.page_tokens, most)
        if tokens:
            states = layout.states_in(self.matrix[:, :tokens].to(layout.device))
            # An update copies them into tensors of their own.
            for layer, (keys, values) in enumerate(zip(states, states, strict=True)):
                past.update(keys, values, layer)
        return tokens
