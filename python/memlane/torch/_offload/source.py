"""The bytes behind stand-ins, and how a stand-in lies in them."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from ..._errors import InvalidError
from ..._native import Buffer, Elastic, Stash, Stay, Uploads, Weights
from .users import join_users

if TYPE_CHECKING:
    from .addresses import AddressLoan
    from .graphs import Capture
    from .paging.pager import Pager, Table
    from .staying.residence import Residence
    from .training.room import Room
    from .weight import Weight

# What a store rounds each buffer up to.
GRAIN = 512
MODULE_CALL = torch.nn.Module._call_impl.__code__
# What PyTorch raises when a kernel asks for a stand-in's address.
NO_MEMORY = (
    "this tensor was given an offloaded weight as its `.data`, and those have no memory; assign "
    "`weight.data.clone()`, or the parameter itself"
)
# A shorter tensor crosses the link in less time than its lease takes.
_WORTH_A_LEASE = 1 << 20


def room_for(nbytes: int) -> int:
    return -(-nbytes // GRAIN) * GRAIN


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


class Calls(threading.local):
    """The calls of an offload's models that a thread is in."""

    depth = 0
    uploads: Uploads | None = None
    """The uploads that the outermost call waits for before it returns. If `None`, each lease waits.
    """
    backward: tuple[int, Uploads] | None = None
    """The id of the thread's latest backward pass, and the uploads that it waits for at its end."""

    def __init__(self) -> None:
        self.tables: dict[Source, None] = {}
        """The tables from which the outermost call has read rows. It waits for those reads too."""

    def wait_for_uploads(self) -> None:
        """Waits for the uploads.

        Call it before uploaded bytes become a weight's new value, which would hide any damage in
        them.
        """
        if (uploads := self.later()) is not None:
            uploads.wait()

    def later(self) -> Uploads | None:
        """The object that will report a failed upload, or `None` if the lease must wait for it."""
        if self.uploads is not None or (task := torch._C._current_graph_task_id()) == -1:
            return self.uploads
        if self.backward is None or self.backward[0] != task:
            self.backward = task, Uploads()
            torch.autograd.Variable._execution_engine.queue_callback(self.backward[1].wait)
        return self.backward[1]


@dataclass(eq=False)
class Lender:
    """What the weights of one offload share."""

    weights: Weights | None
    """`None` once the offload is undone."""
    device: torch.device
    limit: int | Elastic
    """The device budget, or what keeps it at what the device can spare."""
    has_warned: bool = False
    was_written: bool = False
    sources: weakref.WeakSet[Source] = field(default_factory=weakref.WeakSet)
    writing: threading.RLock = field(default_factory=threading.RLock)
    """Serializes writes, since each may replace a buffer that another has copied."""
    calls: Calls = field(default_factory=Calls)
    residence: Residence = field(init=False)
    pager: Pager = field(init=False)
    training: Room = field(init=False)
    trainable: tuple[int, int] = (0, 0)
    """The window that the weights' gradients would need, and their size."""
    backward_uses: int = 0
    """How often a backward pass has come to a weight."""
    stash: Stash | None = None
    """For activations."""
    capture: Capture | None = None
    """The CUDA graph that is being captured."""
    log: list[weakref.ref[Source]] | None = None
    """The uses of weights in a pass that is being watched."""
    _room: tuple[int, int] | None = None
    """A budget, and the longest lease under it."""

    @property
    def budget(self) -> int:
        limit = self.limit
        return limit if isinstance(limit, int) else limit.budget

    @property
    def room(self) -> int:
        """The part of the budget through which weights can stream."""
        known, budget = self._room, self.budget
        if known is None:
            return budget
        return known[1] if known[0] == budget else self.measure_room()

    def measure_room(self) -> int:
        """Call it when weights, rows or a graph have taken a part of the budget, or left it."""
        budget = self.budget
        room = budget if self.weights is None else min(budget, self.weights.longest_lease())
        self._room = None if room == budget else (budget, room)
        return room

    def is_small(self, nbytes: int) -> bool:
        """Whether a tensor that training makes is better left on the device."""
        return nbytes <= max(min(self.budget >> 10, _WORTH_A_LEASE), GRAIN)

    @contextmanager
    def in_order(self, stand_ins: Iterable[Weight]) -> Iterator[None]:
        """Prefetches those stand-ins in order, and suspends the plans of passes meanwhile."""
        assert self.weights is not None
        sources = (it._memlane_source for it in stand_ins)
        streamed = (it.buffer for it in sources if it.lender is self and it.flat is None)
        plan = self.weights.plan(it for it in streamed if it is not None)
        try:
            plan.begin_pass()
            yield
        finally:
            del plan

    def note_use(self, source: Source) -> None:
        self.backward_uses += is_in_backward_pass()
        if (capture := self.capture) is not None:
            capture.keep(source)
        if (log := self.log) is not None:
            log.append(weakref.ref(source))

    def end(self) -> None:
        """Frees every weight. Stand-ins that are still held raise from now on."""
        for source in list(self.sources):
            source.buffer = source.stay = source.flat = source.table = None
        self.weights, self.limit, self.stash = None, self.budget, None

    def warn_of_copy(self, why: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            logging.getLogger("memlane").warning("%s, outside the budget", why)


class OfLender:
    """A component of a lender.

    It refers to the lender weakly, so that dropping a model frees its memory at once.
    """

    def __init__(self, lender: Lender) -> None:
        self._weak_lender = weakref.ref(lender)

    @property
    def lender(self) -> Lender:
        lender = self._weak_lender()
        assert lender is not None
        return lender


@dataclass(eq=False)
class Source:
    """One weight's bytes. It is to stand-ins what a storage is to ordinary tensors."""

    name: str
    buffer: Buffer | None
    """`None` once the offload is undone, or if there is `compute`."""
    dtype: torch.dtype
    lender: Lender
    compute: Callable[[], torch.Tensor] | None = None
    """Gives the bytes, on any device, if they are in no store."""
    nbytes: int = 0
    is_own: bool = False
    """Whether the buffer is this source's alone, and has no file of the user's behind it."""
    is_weight: bool = True
    """False for a gradient or an optimizer's state."""
    hides_address: bool = True
    """Whether PyTorch raises when it looks at a stand-in's address, in place of finding 0."""
    writes: int = 0
    pickled: Callable[[], Any] | None = None
    """The copy that a pickle under way has of the bytes, so that ties stay ties in it."""
    fingerprints: list[int] | None = None
    """The fingerprints that a prefix cache has taken of the buffer since its last write."""
    stay: Stay | None = None
    """Keeps the buffer on the device."""
    flat: torch.Tensor | None = None
    """The elements on the device. While this is set, all reads and writes go through it."""
    loan: AddressLoan | None = None
    """Set while `flat` is a copy whose address a kernel has."""
    table: Table | None = None
    """Set if the weight is a table that is read by rows."""
    is_captured: bool = False
    """Whether a CUDA graph may read the buffer's copy on the host."""
    ticket: torch.Tensor | None = None
    """What stands for it in compiled code."""

    def __post_init__(self) -> None:
        if self.buffer is not None:
            self.nbytes = self.buffer.nbytes
            self.is_own |= "file" not in self.buffer.tiers
            with self.lender.writing:
                self.lender.sources.add(self)

    @staticmethod
    def of_tensor(name: str, flat: torch.Tensor, lender: Lender) -> Source:
        """A source whose elements stay where they are."""
        data = flat.view(torch.uint8)
        return Source(name, None, flat.dtype, lender, lambda: data, data.nbytes)

    @property
    def count(self) -> int:
        return self.nbytes // self.dtype.itemsize

    @property
    def is_oversized(self) -> bool:
        is_leased = self.buffer is not None and self.flat is None
        return is_leased and room_for(self.nbytes) > self.lender.room

    def elements(self) -> torch.Tensor | None:
        """`flat`, for work on the current stream."""
        if (flat := self.flat) is not None:
            join_users(flat)
        return flat

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.count, dtype=self.dtype, device="meta")

    def note_write(self) -> None:
        self.pickled, self.fingerprints, self.writes = None, None, self.writes + 1
        self.lender.was_written |= self.is_weight

    def check_unchanged(self, writes: int) -> None:
        if self.writes != writes:
            raise InvalidError(
                f"{self.name} has been modified by an inplace operation since the forward pass, "
                "and the backward pass needs it as it was"
            )

    def check_alive(self) -> None:
        if self.buffer is None and self.compute is None:
            raise InvalidError(f"the offload of {self.name} was undone; take it from the model")

    def refuse(self, why: str) -> NoReturn:
        raise InvalidError(f"{self.name} is offloaded, so {why}; undo the offload first")


class View(NamedTuple):
    """How a tensor lies in its weight's bytes."""

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0
    is_conj: bool = False
    is_neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> View:
        place = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return View(tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())

    @property
    def span(self) -> int:
        """How many elements lie from its first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def turned(self) -> View:
        """With its dimensions in reverse."""
        return View(self.dtype, self.shape[::-1], self.strides[::-1], *self[3:])

    def mark(self, tensor: torch.Tensor) -> None:
        if self.is_conj or self.is_neg:
            torch._C._set_conj(tensor, self.is_conj)
            torch._C._set_neg(tensor, self.is_neg)

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        """Returns the ordinary tensor with this layout over `flat`."""
        if flat.dtype != self.dtype:
            size = self.dtype.itemsize
            flat = flat.view(torch.uint8)[: flat.nbytes // size * size].view(self.dtype)
        # `matmul` chooses its kernel by whether a view of the weight requires a gradient, which
        # views take from their base.
        tensor = flat.as_strided(self.shape, self.strides, self.offset).detach()
        self.mark(tensor)
        return tensor


def flattened(tensor: torch.Tensor) -> tuple[torch.Tensor, View]:
    """Returns the tensor's elements as a flat tensor, and its layout within that.

    The layout is kept, since PyTorch chooses kernels by it.
    """
    tensor = tensor.detach().resolve_conj().resolve_neg()
    strides = torch.empty_like(tensor, device="meta").stride()
    dense = tensor if tensor.stride() == strides else tensor.clone()
    return dense.as_strided((tensor.numel(),), (1,)), View(tensor.dtype, tensor.shape, strides)
