"""Decides when weights stay on the device, and when they leave it again.

If all of an offload's weights fit, they stay from the start. Otherwise the way that runs gets the
budget. Its first passes are watched, on stand-ins, to see which weights they take and in what
order. After those, the weights that stay are exposed. A pass of training has stand-ins for those
too, since its graph would keep ordinary tensors on the device.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.utils.dlpack import from_dlpack

from ...._errors import Error, InvalidError
from ..addresses import kept_by, point_into
from ..calling import is_stand_in
from ..quantized.lending import Forward
from ..reading import copied
from ..source import Lender, OfLender, Source, View, flattened, room_for
from ..writing import move_to_ram, source_for
from . import exposure
from .arrangement import Arrangement, arrange, arrange_for_training, guessed_uses
from .running import ids_in_use, runs_elsewhere, tensors_of
from .way import Way, weights_of

# A prompt's pass, and a token's. Only the weights that both take can stay.
_WATCHED = 2


@dataclass
class _Settled:
    """What the budget was last divided for."""

    way: Way | None
    """`None` if every weight stays."""
    budget: int
    window: int
    spare: int
    """The room that was left for training."""
    wanted: weakref.WeakSet[Source] = field(default_factory=weakref.WeakSet)

    def serves(self, budget: int, spare: int, wanted: list[Source]) -> bool:
        return self.budget == budget and self.spare >= spare and set(self.wanted) == set(wanted)


class Residence(OfLender):
    """Chooses the weights that stay on the device. It refers to modules and weights only weakly.

    Locks are taken in this order: `Lender.writing`, this object's, the pager's. `_give_way` doesn't
    take the first, since a write may hold it while its allocation waits for room.
    """

    def __init__(self, lender: Lender) -> None:
        super().__init__(lender)
        self._models: list[weakref.ref[torch.nn.Module]] = []
        self._lock = threading.RLock()
        self._settled: _Settled | None = None
        self._is_stale = self._has_run = self._is_exposed = False
        self._last: Way | None = None
        self._planned: weakref.WeakSet[Way] = weakref.WeakSet()
        self._tensors: list[weakref.ref[torch.Tensor]] = []
        self._addresses: list[int] = []
        self.shared: weakref.WeakKeyDictionary[Source, torch.Tensor] = weakref.WeakKeyDictionary()
        """The weights whose addresses modules have kept."""
        self._forwards: weakref.WeakSet[Forward] = weakref.WeakSet()

    @property
    def window(self) -> int:
        """The room that is meant for the weights which stream."""
        return self.lender.room if self._settled is None else self._settled.window

    def begin(self, models: Iterable[torch.nn.Module]) -> None:
        self._models = [weakref.ref(it) for it in models]
        if not isinstance(limit := self.lender.limit, int):
            give_way = weakref.WeakMethod(self._give_way)
            limit.before_change(lambda: (give_way() or (lambda: None))())
        with self.lender.writing, self._lock:
            if self._fits():
                self._settle(None)
                self._expose()

    def begin_pass(self, way: Way) -> None:
        with self.lender.writing, self._lock:
            is_again, self._last = self._last in (None, way), way
            self._planned.add(way)
            if self._is_exposed and (way.trains or self._has_new_data()):
                self.conceal()
            if self._is_due(way, is_again) and not self._runs_elsewhere():
                self._settle(way)
            settled = self._settled
            # Between the steps of a training, that would cost more than it saves.
            exposes = not way.trains and (is_again or not self.lender.backward_uses)
            if settled and exposes and not self._is_exposed and not self._runs_elsewhere():
                is_known = settled.way is None or settled.way.passes >= _WATCHED
                if is_known or _is_compiled(way):
                    self._expose()
            is_watched = way.passes < _WATCHED and not self._is_exposed
            self.lender.log = [] if is_watched else None

    def end_pass(self, way: Way) -> None:
        with self._lock:
            log, self.lender.log = self.lender.log, None
            if not self._has_run:
                # Quantized layers have set themselves up.
                self._has_run, self._is_exposed = True, False
            way.passes += 1
            if log and self._last is way:
                counts = Counter(source for it in log if (source := it()))
                common = (it for it in counts.items() if way.uses is None or it[0] in way.uses)
                way.uses = weakref.WeakKeyDictionary(common)
                is_ours = self._settled is not None and self._settled.way is way
                self._is_stale |= is_ours and way.passes == _WATCHED

    def before_tracing(self, way: Way) -> None:
        """Guesses which weights should stay, since compiled code has no hooks to watch passes."""
        with self.lender.writing, self._lock:
            if self.lender.weights is None or self._runs_elsewhere():
                return
            if self._is_due(way, is_again=True):
                self._settle(way)
            self.lender.log, self._last = None, way
            self._planned.add(way)
            self._expose(while_tracing=True)
            way.planned().begin_pass()

    def elements_of(self, source: Source) -> torch.Tensor | None:
        """The elements of a weight that stays, for a write. It stays while they are held."""
        with self._lock:
            return source.elements()

    def note_change(self) -> None:
        """The model has another weight."""
        self._is_stale = True

    def expose_if_unchanged(self) -> None:
        with self.lender.writing, self._lock:
            is_training = self._last is not None and self._last.trains
            if self._settled and not (self._is_stale or is_training or self._runs_elsewhere()):
                self._expose()

    def conceal(self) -> None:
        """Gives the model stand-ins again. Data that a weight was given meanwhile is offloaded."""
        with self.lender.writing, self._lock:
            is_running = self._runs_elsewhere()
            self._conceal(may_be_in_use=is_running)
            for exposed in () if is_running else exposure.exposed_by(self.lender):
                _offload_new_data(exposed)

    def before_capture(self) -> list[Source]:
        """Returns the weights that a graph might use without our noticing.

        If the budget can change, or several models share it, the other weights are concealed, so
        that they can still be evicted. That is skipped if there is compiled code, which would be
        recompiled during the capture.
        """
        with self.lender.writing, self._lock:
            staying = [it for it in self._sources() if _stays(it)]
            is_fixed = isinstance(self.lender.limit, int) and len(self._models) == 1
            if is_fixed or _has_compiled_code():
                return staying
            self.conceal()
            return list(filter(_is_shared, staying))

    def release(self) -> None:
        """Lets every weight be evicted again, but for those whose memory a tensor or graph has."""
        with self.lender.writing, self._lock:
            self._conceal(may_be_in_use=self._runs_elsewhere())
            self._let_go()
            # Only the end of its stay tells whether a weight was written.
            if exposure.exposed_by(self.lender) or any(it.stay for it in self._sources()):
                self.lender.was_written = True

    def end(self) -> None:
        """Frees the budgets, but for the memory that a view or a graph still has."""
        lender = self.lender
        assert lender.weights is not None
        store, is_shared = lender.weights.store, lender.room < lender.budget
        for exposed in exposure.exposed_by(lender):
            if (tensor := exposed.tensor()) is not None:
                exposure.own_memory(tensor, lender)
        for address in [key for key, it in exposure.ADDRESSES.items() if it.lender is lender]:
            del exposure.ADDRESSES[address]
        for source in (it for it in list(lender.sources) if not it.is_weight):
            move_to_ram(source)
        lender.end()
        if is_shared:
            with contextlib.suppress(Error):
                store.set_device_budget(0)

    def _give_way(self) -> None:
        """Lets the weights be evicted before a default budget shrinks. A module may be running."""
        if self._lock.acquire(blocking=False):
            try:
                if self.lender.weights is not None and self.lender.capture is None:
                    self._conceal(may_be_in_use=True)
                    self._let_go()
            finally:
                self._lock.release()

    def _sources(self) -> list[Source]:
        return [it for it in list(self.lender.sources) if it.buffer is not None and it.is_weight]

    def _fits(self, way: Way | None = None) -> bool:
        size = sum(room_for(it.nbytes) for it in self._sources())
        return size + self._spare_for(way) <= self.lender.budget

    def _spare_for(self, way: Way | None) -> int:
        return self.lender.training.spare if way is not None and way.trains else 0

    def _is_due(self, way: Way, is_again: bool) -> bool:
        """Whether the budget must be divided again.

        A way that runs only once streams through the window, and evicts nothing that stays.
        """
        settled = self._settled
        if settled is None:
            return is_again or self._fits(way)
        if settled.way not in (None, way) and (is_again or not self._has_room_for(way)):
            return True
        is_ours = settled.way in (None, way)
        is_short = settled.spare < self._spare_for(way)
        return is_ours and (self._is_stale or is_short or settled.budget != self.lender.budget)

    def _has_room_for(self, way: Way) -> bool:
        module = way.module()
        weights = weights_of(module, self.lender).values() if module is not None else ()
        sizes = (room_for(it.nbytes) for it in weights if it.flat is None and it.table is None)
        return min(2 * max(sizes, default=0), self.lender.budget) <= self.lender.room

    def _runs_elsewhere(self) -> bool:
        return runs_elsewhere(self._live_models())

    def _live_models(self) -> list[torch.nn.Module]:
        return [model for it in self._models if (model := it()) is not None]

    def _settle(self, way: Way | None) -> None:
        """Divides the budget for a way, or keeps every weight if they fit."""
        lender = self.lender
        self.conceal()
        spare, way = self._spare_for(way), None if self._fits(way) else way
        model, budget = None if way is None else way.whole, lender.budget
        wanted, tables, arranged = self._sources(), {}, Arrangement(window=spare)
        if way is not None and model is not None:
            weights = weights_of(model, lender)
            uses = guessed_uses(weights)
            if way.uses is not None:
                by_source = {source: it for it, source in weights.items()}
                uses = {by_source[it]: n for it, n in way.uses.items() if it in by_source}
            arranged = (
                arrange_for_training(model, uses, budget, spare)
                if way.trains
                else arrange(model, uses, budget)
            )
            wanted = list(dict.fromkeys(weights[it] for it in arranged.stays))
            tables = {weights[it]: (it.get().shape[0], n) for it, n in arranged.tables.items()}

        before = self._settled
        is_same = before is not None and before.serves(budget, spare, wanted)
        if not is_same:
            self._let_go()
            self._keep(
                [it for it in wanted if it.flat is None], arranged.window + arranged.for_rows
            )
        lender.pager.set_tables(tables)
        self._settled, self._is_stale = (
            _Settled(way, budget, arranged.window, spare, weakref.WeakSet(wanted)),
            False,
        )
        # Keep a training plan if possible, since the order of its backward pass can't be guessed.
        for planned in self._planned:
            planned.plan = planned.plan if is_same and planned.trains else None
            planned.holders = None

    def _keep(self, sources: list[Source], window: int) -> None:
        lender = self.lender
        assert lender.weights is not None
        try:
            stays = lender.weights.keep([it.buffer for it in sources if it.buffer], window)
        except Error as error:
            # An operation that needs such a weight will raise the error itself.
            logging.getLogger("memlane").debug("no weight stays on the device: %s", error)
            stays = []
        for source, stay in zip(sources, stays, strict=False):
            source.stay = stay
            _take_flat(source)
        lender.measure_room()

    def _let_go(self) -> None:
        lender = self.lender
        self._settled = None
        lender.pager.set_tables({})
        kept = kept_by(it for model in self._live_models() for it in model.modules())
        for source in self._sources():
            if (
                (stay := source.stay) is None
                or source.flat is None
                or point_into(kept, source.flat)
            ):
                continue
            address, source.flat = source.flat.data_ptr(), None
            try:
                if not stay.is_shared:
                    if stay.end():
                        _note_written(source)
                    source.stay = None
                    exposure.ADDRESSES.pop(address, None)
            finally:
                try:
                    _take_flat(source)
                except InvalidError:
                    # It was written and its end has failed, so the store never evicts it.
                    source.stay = None
                    _note_written(source)
        lender.measure_room()

    def _expose(self, *, while_tracing: bool = False) -> None:
        lender, models = self.lender, self._live_models()
        held = Counter(
            id(it) for model in models for module in model.modules() for it in tensors_of(module)
        )
        with exposure.while_swapping():
            for module in (it for model in models for it in model.modules()):
                forward = vars(module).get("forward")
                if isinstance(forward, Forward) and not (self._has_run or while_tracing):
                    continue
                for tensor in filter(is_stand_in, tensors_of(module)):
                    source = tensor._memlane_source
                    # The compiler has such a reference to each tensor that it has looked at.
                    is_seen = while_tracing and weakref.getweakrefcount(tensor)
                    if source.lender is lender and _stays(source) and not is_seen:
                        exposure.expose(tensor, held[id(tensor)])
                if isinstance(forward, Forward):
                    forward.is_exposed = not any(map(is_stand_in, tensors_of(module)))
                    self._forwards.add(forward)
        exposed = exposure.exposed_by(lender)
        self._tensors = [it.tensor for it in exposed]
        self._addresses, self._is_exposed = [it.address for it in exposed], True

    def _has_new_data(self) -> bool:
        """Whether an exposed weight has gone, or was given other memory."""
        try:
            with torch._C.DisableTorchFunctionSubclass():
                tensors = map(weakref.ref.__call__, self._tensors)
                return list(map(torch.Tensor.data_ptr, tensors)) != self._addresses  # type: ignore[arg-type]
        except (TypeError, RuntimeError):
            self._is_stale = True
            return True

    def _conceal(self, *, may_be_in_use: bool) -> None:
        spared = ids_in_use(self._live_models()) if may_be_in_use else ()
        self._is_exposed, self._tensors, self._addresses = False, [], []
        for forward in self._forwards:
            forward.is_exposed = False
        with exposure.while_swapping():
            for exposed in exposure.exposed_by(self.lender):
                exposure.conceal_one(exposed, may_be_in_use=may_be_in_use, spared=spared)


def _offload_new_data(exposed: exposure.Exposed) -> None:
    """Offloads data that was assigned to an exposed weight, unless its tensor is held."""
    tensor, lender = exposed.tensor(), exposed.source.lender
    with exposure.while_swapping():
        if tensor is None or exposure.is_held(tensor):
            return
        under = exposure.source_under(tensor)
        if under is not None and under.lender is lender:
            return
        if tensor.device != lender.device:
            exposed.source.refuse(f"it can't move to {tensor.device}")
        if under is not None and under.buffer is not None:
            # It is another offload's.
            tensor = View.of(tensor).within(copied(under))
        flat, view = flattened(tensor)
        exposure.conceal_as(exposed, source_for(flat, exposed.source), view)


def _stays(source: Source) -> bool:
    return source.flat is not None and source.loan is None


def _note_written(source: Source) -> None:
    """The weight was written while it stayed, so nothing that was derived from its buffer holds."""
    source.is_own = source.lender.was_written = True
    source.pickled = source.fingerprints = None


def _take_flat(source: Source) -> None:
    if source.stay is not None:
        with torch.inference_mode(False):
            source.flat = from_dlpack(source.stay.capsule()).view(source.dtype)
        exposure.ADDRESSES[source.flat.data_ptr()] = source


def _is_shared(source: Source) -> bool:
    """Whether any tensor but the source's own has its memory."""
    if (stay := source.stay) is None:
        return True
    source.flat = None
    try:
        return stay.is_shared
    finally:
        _take_flat(source)


def _has_compiled_code() -> bool:
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return compiler is not None and bool(compiler.input_codes.seen)


def _is_compiled(way: Way) -> bool:
    """Whether the model is compiled. Exposing its weights later would cause a recompilation."""
    model = way.whole
    return model is not None and any(
        it._compiled_call_impl is not None or hasattr(it.forward, "_torchdynamo_orig_callable")
        for it in model.modules()
    )
