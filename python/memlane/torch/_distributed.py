"""The `memlane` backend of `torch.distributed`: PyTorch's methods, and a group's lifecycle."""

import atexit
import inspect
import math
import os
import secrets
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from .._errors import InvalidError
from .._native import Collective, Group, Queue
from . import _distributed_tensors as tensors
from ._channels_ends import Ends
from ._distributed_collectives import Call, Collectives
from ._distributed_reductions import reduction
from ._distributed_tagged import Tagged
from ._distributed_work import Done, Queued, Together, Work, seconds
from ._region.calls import note_call

NAME = "memlane"

# How many seconds an exiting process waits for unfinished calls before it aborts them.
_GRACE = 1.0

_T = TypeVar("_T")
_DONE = Done()
_CPU = tensors.CPU
_LIBRARY = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
_all_reduce = Collective.all_reduce
_open: set["ProcessGroup"] = set()

# The base class is untyped, since PyTorch's stubs give its methods many overloads that only C++
# has.
_Base: Any = dist.ProcessGroup


class ProcessGroup(_Base):  # type: ignore[misc]
    """Both the group and its backend, since PyTorch 2.11 can't have a backend written in Python."""

    supports_splitting = False
    supports_coalescing = False

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        # All ranks use the first token that is set. It separates this job from others on the host.
        token = store.compare_set("memlane-token", "", secrets.token_hex(16)).decode()
        self.bound_device_id = bound = _asked_device()
        gpu = _own_gpu(bound)
        # A subgroup uses the world's thread count, since the ranks outside it need cores too.
        world = dist.group.WORLD
        threads = world._native.threads()[0] if isinstance(world, ProcessGroup) else None
        name, nearby = f"torch/{token}", _ranks_on_host()
        self._native: Group = Group(
            name, rank, size, store, gpu, seconds(timeout), _LIBRARY, threads, nearby
        )
        self._store, self._name, self._description = store, "", ""
        self._blocking = Collectives(self._native, rank, size, holds=False)
        self._queued = Collectives(self._native, rank, size, holds=True)
        self._tagged = Tagged(self._native, size)
        self._queue = Queue()
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}
        self._coalesced: list[Work] | None = None
        self.ends = Ends(seconds(timeout))
        _open.add(self)

    # Collectives

    def allreduce(self, inputs: list[Tensor] | Tensor, opts: Any = None) -> Work:
        # A fast path for the most important call. The general path costs microseconds more.
        if type(opts) is dist.AllreduceOptions and type(inputs) is list and len(inputs) == 1:
            tensor = inputs[0]
            if not opts.asyncOp and self._queue.is_clear and _is_plain_on_cpu(tensor):
                operation, factor = reduction(tensor.dtype, opts.reduceOp)
                if factor is None:
                    call = _all_reduce((tensor.data_ptr(), tensor.nbytes), operation)
                    self._native.run(call, tensors.stream_on(_CPU))
                    return _DONE
        opts = _options(opts, dist.AllreduceOptions, "reduceOp")
        tensor = inputs if isinstance(inputs, Tensor) else _only(inputs)
        return self._launch(self._calls(opts).all_reduce(tensor, opts.reduceOp), opts)

    def allreduce_coalesced(self, inputs: list[Tensor], opts: Any = None) -> Work:
        opts = _options(opts, dist.AllreduceCoalescedOptions, "reduceOp")
        make = self._calls(opts)
        calls = [make.all_reduce(tensor, opts.reduceOp) for tensor in inputs]
        return self._launch(make.in_turn(calls), opts)

    def broadcast(self, inputs: list[Tensor] | Tensor, opts: Any = None) -> Work:
        opts = _options(opts, dist.BroadcastOptions, "rootRank")
        tensor = inputs if isinstance(inputs, Tensor) else _only(inputs)
        return self._launch(self._calls(opts).broadcast(tensor, opts.rootRank), opts)

    def reduce(self, inputs: list[Tensor], opts: Any = None) -> Work:
        opts = _options(opts, dist.ReduceOptions, "rootRank")
        return self._launch(
            self._calls(opts).reduce(_only(inputs), opts.reduceOp, opts.rootRank), opts
        )

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self._launch(self._calls(opts).all_gather(_only(outputs), _only(inputs)), opts)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        make, columns = self._calls(opts), [_pairs(row, inputs) for row in outputs]
        calls = [
            make.all_gather([row[place][0] for row in columns], input)
            for place, input in enumerate(inputs)
        ]
        return self._launch(make.in_turn(calls), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._launch(self._calls(opts).all_gather_single(output, input), opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        make = self._calls(opts)
        calls = [make.all_gather_single(*pair) for pair in _pairs(outputs, inputs)]
        return self._launch(make.in_turn(calls), opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        opts = _options(opts, dist.GatherOptions, "rootRank")
        parts = _only(outputs) if outputs else []
        return self._launch(self._calls(opts).gather(parts, _only(inputs), opts.rootRank), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        opts = _options(opts, dist.GatherOptions, "rootRank")
        return self._launch(self._calls(opts).gather_single(output, input, opts.rootRank), opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        opts = _options(opts, dist.ScatterOptions, "rootRank")
        parts = _only(inputs) if inputs else []
        return self._launch(self._calls(opts).scatter(_only(outputs), parts, opts.rootRank), opts)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        opts = _options(opts, dist.ReduceScatterOptions, "reduceOp")
        call = self._calls(opts).reduce_scatter(_only(outputs), _only(inputs), opts.reduceOp)
        return self._launch(call, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        opts = _options(opts, dist.ReduceScatterOptions, "reduceOp")
        make = self._calls(opts)
        calls = [
            make.reduce_scatter_single(output, input, opts.reduceOp)
            for output, input in _pairs(outputs, inputs)
        ]
        return self._launch(make.in_turn(calls), opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._launch(self._calls(opts).all_to_all(outputs, inputs), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        rows = [[int(count) for count in it] for it in (output_split_sizes, input_split_sizes)]
        return self._launch(self._calls(opts).all_to_all_single(output, input, *rows), opts)

    def barrier(self, opts: Any = None) -> Work:
        timeout = opts.timeout.total_seconds() if opts else 0
        return self._launch(self._calls(opts).barrier(timeout if timeout > 0 else None), opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """An ordinary barrier, since our barriers always report all the missing ranks."""
        self._launch(self._queued.barrier(timeout.total_seconds()), None).wait()

    # The names of these methods in PyTorch 2.11.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _calls(self, opts: Any) -> Collectives:
        """Chooses between running a call now, on this thread, and queueing it."""
        blocks = opts is not None and not opts.asyncOp and self._queue.is_clear
        return self._blocking if blocks else self._queued

    def _launch(self, call: Call, opts: Any) -> Work:
        # `stream_on` raises an error if the stream is capturing a graph.
        device, stream = call.device, tensors.stream_on(call.device)
        if call.held is None:
            call.run(self._native, stream)
            return _DONE
        if isinstance(call.work, list):
            turn = self._queue.submit_collectives(self._native, call.work, stream, call)
        else:
            turn = self._queue.submit(self._staging(call))
        work = Queued(device, call.outputs, self._queue, turn)
        note_call(work, call.held)
        if opts is not None and not opts.asyncOp:
            work.wait()
        return self._noted(work)

    def _staging(self, call: Call) -> Callable[[], None]:
        """Returns a job for the queue's thread, which runs the call with its staging copies."""
        device = call.device
        ready = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

        def job() -> None:
            if ready is None:
                return call.run(self._native, tensors.stream_on(device))
            # Use a side stream, so that the job doesn't wait for work that the caller queues later.
            torch.cuda.set_device(device)
            if device not in self._side_streams:
                self._side_streams[device] = torch.cuda.Stream(device, priority=-1)
            side = self._side_streams[device]
            side.wait_event(ready)
            try:
                with torch.cuda.stream(side):
                    call.run(self._native, tensors.stream_on(device))
            except BaseException:
                # Don't synchronize: the queued work could outlast the deadline that ended the call.
                for output in call.outputs:
                    if not output.is_sparse:
                        output.record_stream(side)
                raise
            side.synchronize()

        return job

    # Sends and receives

    def send(self, inputs: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        return self._noted(self._tagged.send(_only(inputs), dstRank, tag))

    def recv(self, outputs: list[Tensor], srcRank: int, tag: int = 0) -> Work:
        return self._noted(self._tagged.recv(_only(outputs), srcRank, tag))

    def recv_anysource(self, outputs: list[Tensor], tag: int = 0) -> Work:
        return self._noted(self._tagged.recv(_only(outputs), None, tag))

    recvAnysource = recv_anysource

    def _start_coalescing(self, device: torch.device) -> None:
        """Only collects handles. No call waits for a later one's launch, so none is deferred."""
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        """Returns one handle, which PyTorch waits for in place of the calls' own handles."""
        parts, self._coalesced = self._coalesced, None
        return Together(parts or [])

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    # The group's lifecycle

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.set_timeout(seconds(timeout))
        self.ends.timeout = seconds(timeout)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        """Waits for the collectives and gradients that are in flight, then leaves the group."""
        try:
            self._queue.close()
            self.ends.flush()
        finally:
            self._leave(grace=0)

    def abort(self) -> None:
        self._native.abort()
        self._leave(grace=0)

    def _leave(self, grace: float) -> None:
        for queue in (self._queue, *self._tagged.queues.values()):
            if not queue.close(grace if queue.unfinished else math.inf):
                self._native.abort()
                queue.close()
        self.ends.clear()
        self._native.close()
        _open.discard(self)

    # The methods that PyTorch calls on a group that has backends

    def getBackendName(self) -> str:
        return NAME

    def _get_backend_name(self) -> str:
        return NAME

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty during the group's setup, or PyTorch's flight recorder would look for backends."""
        is_set_up = self in dist.distributed_c10d._world.pg_map
        return [_CPU, torch.device("cuda")] if is_set_up else []

    def get_group_store(self) -> Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _asked_device() -> torch.device | None:
    """Returns the `device_id` of the group that is being created.

    PyTorch binds the device to a group of its own, which it then discards for ours, and 2.11 passes
    a backend neither the device nor that group. So we read it from the caller's stack frame.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    device: torch.device | None = frame.f_locals.get("device_id") if frame else None
    return device


def _ranks_on_host() -> int:
    """Returns how many of the world's ranks are on this host, or 0 if there is no world yet.

    If no launcher has set `LOCAL_WORLD_SIZE`, all ranks are assumed to be on this host.
    """
    if not dist.is_initialized():
        return 0
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(count) if count.isdecimal() else dist.get_world_size()


def _own_gpu(bound: torch.device | None) -> str | None:
    """The GPU for NCCL, should the ranks be on several hosts. This starts no CUDA context."""
    if bound is not None and bound.type == "cuda":
        return str(bound)
    if torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    count, local_rank = torch.cuda.device_count(), os.environ.get("LOCAL_RANK", "")
    return f"cuda:{int(local_rank) % count if local_rank.isdigit() else 0}" if count else None


def _is_plain_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and tensors.is_plain(tensor)


def _options(opts: Any, kind: type, field: str) -> Any:
    """Returns `opts` as a `kind`. Callers may also pass `None`, or just the value of `field`."""
    if type(opts) is kind:
        return opts
    options = kind()
    if opts is not None:
        setattr(options, field, opts)
    return options


def _only(items: Sequence[_T]) -> _T:
    if len(items) != 1:
        raise InvalidError(f"a rank passes one tensor to this call, not {len(items)}")
    return items[0]


def _pairs(outputs: list[Tensor], inputs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise InvalidError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(outputs, inputs, strict=True))


@atexit.register
def _leave_all() -> None:
    """Leaves all groups, since a thread that is inside PyTorch at exit would crash the process."""
    for group in list(_open):
        group.ends.flush()
        group._leave(_GRACE)


os.register_at_fork(after_in_child=_open.clear)
dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])
