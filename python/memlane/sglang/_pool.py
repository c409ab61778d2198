"""Moves the pages of one of SGLang's host pools to and from a cache."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from .._engines import Spans, digest, put_absent
from .._errors import InvalidError
from .._native import Cache


class Pool:
    """A host pool, with the keys under which its pages are kept.

    A page moves *in place*, straight from or to the pool's memory, or as the *flat* copy that the
    pool makes of it. The two order their bytes differently, so they have different keys.
    """

    def __init__(self, cache: Cache, host: Any, facts: object, *, in_place: bool) -> None:
        self._cache, self._host = cache, host
        self._slots = l3_page_span(host)
        lengths = self._piece_lengths() if in_place else None
        self._is_in_place = lengths is not None
        self._flat_prefix = digest([facts, None])
        self._prefix = digest([facts, lengths])

    def names(self, keys: Sequence[str]) -> list[str]:
        return [self._prefix + key for key in keys]

    def flat_names(self, keys: Sequence[str]) -> list[str]:
        return [self._flat_prefix + key for key in keys]

    def put(self, keys: Sequence[str], indices: torch.Tensor) -> list[bool]:
        starts, names = self._starts(keys, indices), self.names(keys)

        def put(places: list[int]) -> list[bool]:
            new = [names[at] for at in places]
            if not self._is_in_place:
                pages = [as_page(self._host.get_data_page(starts[at])) for at in places]
                return self._cache.put_pages(new, pages)
            spans = self._spans(indices)
            return self._cache.put_spans(new, [spans[at] for at in places], owner=self._host).wait()

        return put_absent(self._cache.contains(names), put)

    def load(self, keys: Sequence[str], indices: torch.Tensor) -> list[bool]:
        starts, names = self._starts(keys, indices), self.names(keys)
        if not keys:
            return []
        if self._is_in_place:
            return self._cache.load_spans(names, self._spans(indices), owner=self._host).wait()
        pages = [self._host.get_dummy_flat_data_page() for _ in keys]
        loaded = self._cache.load_pages(names, [as_page(it) for it in pages])
        for start, page, is_loaded in zip(starts, pages, loaded, strict=True):
            if is_loaded:
                self._host.set_from_flat_data_page(start, page)
        return loaded

    def _starts(self, keys: Sequence[str], indices: torch.Tensor | None) -> list[int]:
        count = 0 if indices is None else len(indices)
        if count != len(keys) * self._slots:
            raise InvalidError(f"{len(keys)} pages of {self._slots} slots came with {count} slots")
        return [] if indices is None else indices[:: self._slots].tolist()

    def _piece_lengths(self) -> list[int] | None:
        """The lengths of a page's pieces, or `None` if the pool doesn't give their addresses."""
        first = torch.arange(self._slots)
        try:
            if self._host.get_page_buffer_meta(first) is None:
                return None
        except (AttributeError, NotImplementedError, ValueError):
            return None
        return [length for _, length in self._spans(first)[0]]

    def _spans(self, indices: torch.Tensor) -> Spans:
        addresses, lengths = self._host.get_page_buffer_meta(indices)
        pieces = list(zip(_flatten(addresses), _flatten(lengths), strict=True))
        each = len(pieces) // (len(indices) // self._slots)
        return [pieces[at : at + each] for at in range(0, len(pieces), each)]


def as_page(tensor: torch.Tensor) -> torch.Tensor:
    """A pool that only numbers its slots has pages of no bytes. One byte stands for those."""
    return tensor if tensor.numel() else torch.zeros(1, dtype=torch.uint8)


def _flatten(values: Sequence[Any]) -> list[int]:
    """A pool with scales gives each piece as a list: its values, and then their scales."""
    return [int(it) for value in values for it in (value if isinstance(value, list) else [value])]
