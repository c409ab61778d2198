"""The row caches of an offload's tables: its layers of experts, and its large embeddings."""

from __future__ import annotations

import copy
import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Reversible
from dataclasses import dataclass

import torch

from ...._errors import DataError
from ...._native import Plan, RowCache
from ...._stats import RowStats
from ..._devices import current_stream
from ..reading import capture_of, check_rows, read_rows
from ..source import Lender, OfLender, Source


@dataclass(eq=False)
class Table:
    rows: int
    slots: int
    """How many rows the device keeps."""
    cache: RowCache | None = None
    """It is made when rows are first taken."""


class Pager(OfLender):
    """Holds an offload's row caches, and refers to its weights only weakly.

    No tensor may be allocated under its lock, because an allocation may shrink the budget, which
    takes that lock.
    """

    def __init__(self, lender: Lender) -> None:
        super().__init__(lender)
        self._lock = threading.RLock()
        self._tables: list[weakref.ref[Source]] = []
        self._rows: weakref.WeakKeyDictionary[Source, int] = weakref.WeakKeyDictionary()
        self._ended: Counter[str] = Counter()
        """The figures of the caches that have gone."""
        self._passes = 0
        self._first = self._last = 0
        """The ids of the tables whose rows this pass took first and last."""
        self._whole: Plan | None = None
        """Loads tables ahead, in a pass that takes them whole."""
        self._has_streamed = self._is_in_pass = False
        self._damage: weakref.WeakKeyDictionary[Source, DataError] = weakref.WeakKeyDictionary()
        """The damage that a table's cache had detected before it was dropped."""

    def _sources(self) -> list[Source]:
        return [source for it in self._tables if (source := it()) and source.table]

    def set_tables(self, tables: Mapping[Source, tuple[int, int]]) -> None:
        """Sets the tables, in their order of use, each with its number of rows and of slots."""
        with self._lock:
            for source in self._sources():
                assert source.table is not None
                is_same = tables.get(source) == (source.table.rows, source.table.slots)
                if not is_same and not source.is_captured:
                    self.drop_rows_of(source)
                    source.table = None
            for source, shape in tables.items():
                table = source.table or Table(*shape)
                self._rows[source], source.table = table.rows, table
            self._tables = [weakref.ref(it) for it in dict.fromkeys([*tables, *self._sources()])]

    def drop_rows_of(self, source: Source) -> None:
        with self._lock:
            if (table := source.table) is not None and (cache := table.cache) is not None:
                if self.lender.device.type == "cuda":
                    torch.cuda.synchronize(self.lender.device)
                self._ended.update(cache.stats())
                try:
                    cache.check()
                except DataError as error:
                    self._damage[source] = error.with_traceback(None)
                table.cache, wait = None, cache.ended()
                del cache
                if not source.is_captured:
                    wait()
                self.lender.measure_room()

    def begin_pass(self) -> None:
        self._first = self._last = 0
        self._is_in_pass = True

    def end_pass(self) -> bool:
        """Says whether it has streamed a table whole."""
        has_streamed, self._has_streamed, self._whole = self._has_streamed, False, None
        self._first, self._is_in_pass = 0, False
        return has_streamed

    def count_replay(self) -> None:
        self._passes += 1

    def stats(self) -> RowStats:
        with self._lock:
            total = self._ended.copy()
            for source in self._sources():
                if source.table is not None and (cache := source.table.cache) is not None:
                    total.update(cache.stats())
        return RowStats(total["hits"], total["misses"], total["bytes"], self._passes)

    def gather(self, source: Source, indices: torch.Tensor, skips: bool) -> torch.Tensor:
        """Those rows' elements, end to end. With `skips`, an index of -1 leaves its row unset.

        The source is a table, or was one until a default budget gave way.
        """
        lender, rows = self.lender, self._rows[source]
        lender.note_use(source)
        capture = capture_of(source.lender)
        if capture is None:
            self._count(source)
        # An allocation may wait for the caches to go, so none is held yet.
        indices = indices.to(lender.device).contiguous()
        if indices.is_cuda and not skips:
            # The cache would report a bad index only in a later call. This lookup fails on the
            # device, as the resident table's kernel would, so no wrong result can be read.
            indices.new_empty(1).expand(rows).index_select(0, indices.view(-1))
        with torch.inference_mode(False):
            count = indices.numel() * (source.count // rows)
            out = torch.empty(count, dtype=source.dtype, device=lender.device)
        table = source.table
        cache = None if table is None else table.cache or self._make_cache(source, table)
        if cache is None:
            del out
            return rows_with_no_cache(source, indices, rows, skips)
        stream = current_stream(lender.device) if capture is None else capture.take(source, cache)
        if count:
            addresses = indices.data_ptr(), indices.numel(), indices.itemsize, out.data_ptr()
            cache.gather(*addresses, stream, skips, capture is not None)
        if capture is None and lender.calls.uploads is None:
            cache.wait()
        elif capture is None:
            lender.calls.tables[source] = None
        return out

    def wait_for_rows(self, sources: Reversible[Source]) -> None:
        """Raises if rows that were fetched from those were damaged."""
        for source in reversed(sources):
            if (table := source.table) is not None and (cache := table.cache) is not None:
                cache.wait()
            if (error := self._damage.get(source)) is not None:
                raise copy.copy(error)

    def before_whole_use(self, source: Source) -> torch.Tensor | None:
        """Makes room for a table to stream, as a long prompt's experts do, or else gives a copy."""
        lender, table = self.lender, source.table
        assert lender.weights is not None
        # With most rows on the device, it costs less to fetch the others.
        if table and table.cache and (source.is_captured or 2 * table.slots > table.rows):
            every = torch.arange(table.rows, device=lender.device)
            return self.gather(source, every, False).view(torch.uint8)
        with self._lock:
            if self._whole is None and source.table is not None:
                sources, store = self._sources(), lender.weights.store
                for other in (it for it in sources if not it.is_captured):
                    self.drop_rows_of(other)
                # A buffer with no data keeps the plan from loading ahead for another such pass.
                end = store.empty((lender.budget,), "uint8")
                later = (it.buffer for it in sources[sources.index(source) :] if it.buffer)
                self._whole, self._has_streamed = store.schedule([*later, end]), True
        return None

    def _count(self, source: Source) -> None:
        """Compiled code has no hooks, so a pass also begins where a table comes round again."""
        if not self._first or (not self._is_in_pass and self._last != id(source) == self._first):
            self._passes += 1
            self._first = id(source)
        self._last = id(source)

    def _make_cache(self, source: Source, table: Table) -> RowCache | None:
        """Makes the table's cache with as many slots as fit.

        Returns `None` if even its index doesn't fit.
        """
        # A cache that was made during a write would keep the old rows.
        with self.lender.writing, self._lock:
            if table.cache is None and source.table is table and source.buffer is not None:
                self._whole = None
                row_len, slots = source.nbytes // table.rows, table.slots
                room = self.lender.measure_room() - self.lender.residence.window // 2
                while slots and RowCache.room(table.rows, row_len, slots) > room:
                    slots = min(slots - 1, slots * 7 // 8)
                if RowCache.room(table.rows, row_len, slots) <= room:
                    table.cache = RowCache(source.buffer, row_len, slots)
                    self.lender.measure_room()
            return table.cache


def rows_with_no_cache(
    source: Source, indices: torch.Tensor, rows: int, skips: bool
) -> torch.Tensor:
    """As `Pager.gather`, for any weight. Unless that stays on the device, it waits for them."""
    indices = indices.reshape(-1).clamp(min=0) if skips else indices.reshape(-1)
    if (flat := source.elements()) is not None:
        source.lender.note_use(source)
        return flat.view(torch.uint8).view(rows, -1)[indices].view(source.dtype).view(-1)
    source.check_alive()
    # This raises if a graph is being captured.
    current_stream(source.lender.device)
    wanted, length = indices.to("cpu", torch.int64), source.count // rows
    check_rows(wanted, rows, source.name)
    with torch.inference_mode(False):
        return read_rows(source, wanted * length, length)
