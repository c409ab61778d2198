"""Each collective checks its arguments at once, and returns a `Call` that blocks when it is run.

An invalid argument is refused before the peers are involved, so the group stays usable.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .._errors import InvalidError
from .._native import Collective, DeviceStream, Group
from . import _distributed_tensors as tensors
from ._distributed_reductions import reduction, scale
from ._distributed_tensors import NOTHING, fresh, is_plain, memory, readable, writable, write

Stream = DeviceStream | None
_Make = TypeVar("_Make", bound=Callable[..., "Call"])


class Call(NamedTuple):
    device: torch.device
    outputs: list[Tensor]
    work: list[Collective] | Callable[[Stream], None]
    """Collectives on the tensors' own memory, or else a function that stages them."""
    held: Sequence[Tensor] | None = None
    """Every tensor that the call reads or writes. If this is `None`, the call must run at once."""

    def run(self, group: Group, stream: Stream) -> None:
        if not isinstance(self.work, list):
            return self.work(stream)
        for collective in self.work:
            group.run(collective, stream)


def _holding(make: _Make) -> _Make:
    """Makes a call that may run later keep its tensors' memory alive from now on."""

    def hold(argument: Any) -> Any:
        return [*map(hold, argument)] if isinstance(argument, list) else tensors.held(argument)

    def holding(self: "Collectives", *arguments: Any) -> Call:
        if not self._holds:
            return make(self, *arguments)
        held = [*map(hold, arguments)]
        flat = [it for each in held for it in (each if isinstance(each, list) else [each])]
        device, outputs, work, _ = make(self, *held)
        return Call(device, outputs, work, [it for it in flat if isinstance(it, Tensor)])

    return cast(_Make, holding)


class Collectives:
    def __init__(self, group: Group, rank: int, size: int, *, holds: bool) -> None:
        self._group, self._rank, self._size, self._holds = group, rank, size, holds

    def in_turn(self, calls: Sequence[Call]) -> Call:
        if len(calls) == 1:
            return calls[0]
        devices = {call.device for call in calls}
        if len(devices) != 1:
            raise InvalidError(
                f"a call needs tensors on one device, and these are on {len(devices)}"
            )

        def run(stream: Stream) -> None:
            for call in calls:
                call.run(self._group, stream)

        lists = [call.work for call in calls if isinstance(call.work, list)]
        work = [it for each in lists for it in each] if len(lists) == len(calls) else run
        outputs = [output for call in calls for output in call.outputs]
        held = [it for call in calls for it in call.held or ()] if self._holds else None
        return Call(calls[0].device, outputs, work, held)

    def barrier(self, timeout: float | None) -> Call:
        return Call(tensors.CPU, [], [Collective.barrier(timeout)], () if self._holds else None)

    @_holding
    def broadcast(self, tensor: Tensor, root: int) -> Call:
        is_root = self._is_root(root)
        device = tensors.check([tensor], []) if is_root else tensors.check([], [tensor])
        if is_plain(tensor):
            return Call(device, [tensor], [Collective.broadcast(memory(tensor), root)])

        def run(stream: Stream) -> None:
            data = readable(tensor) if is_root else writable(tensor)
            self._group.run(Collective.broadcast(memory(data), root), stream)
            if not is_root:
                write(tensor, data)

        return Call(device, [tensor], run)

    @_holding
    def all_reduce(self, tensor: Tensor, op: Any) -> Call:
        if tensor.is_sparse:
            return self._all_reduce_sparse(tensor, op)
        device, how = tensors.check([], [tensor]), reduction(tensor.dtype, op)
        if is_plain(tensor) and how.factor is None:
            return Call(device, [tensor], [Collective.all_reduce(memory(tensor), how.operation)])

        def run(stream: Stream) -> None:
            data = readable(tensor)
            scale(data, how)
            self._group.run(Collective.all_reduce(memory(data), how.operation), stream)
            write(tensor, data)

        return Call(device, [tensor], run)

    def _all_reduce_sparse(self, tensor: Tensor, op: Any) -> Call:
        """As on Gloo, every rank gathers all entries and adds them up."""
        if op != torch.distributed.ReduceOp.SUM:
            raise InvalidError("sparse tensors can only be summed")
        device = tensors.check([tensor._values()], [])

        def gathered(part: Tensor, rows: list[int], stream: Stream) -> Tensor:
            whole = fresh(part, sum(rows), *part.shape[1:])
            parts = whole.split_with_sizes(rows)
            self.all_gather(list(parts), part).run(self._group, stream)
            return whole

        def run(stream: Stream) -> None:
            own = tensor.detach().coalesce()
            count = torch.tensor([own._nnz()], device=device)
            rows = gathered(count, [1] * self._size, stream).tolist()
            indices = gathered(own.indices().t(), rows, stream).t()
            values = gathered(own.values(), rows, stream)
            total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
            with torch.no_grad():
                tensor.copy_(total.coalesce())

        return Call(device, [tensor], run)

    @_holding
    def reduce(self, tensor: Tensor, op: Any, root: int) -> Call:
        is_root = self._is_root(root)
        device = tensors.check([], [tensor]) if is_root else tensors.check([tensor], [])
        how = reduction(tensor.dtype, op)
        if is_plain(tensor) and how.factor is None:
            return Call(device, [tensor], [Collective.reduce(memory(tensor), how.operation, root)])

        def run(stream: Stream) -> None:
            data = readable(tensor) if how.factor is None else tensors.copy_of(tensor)
            scale(data, how)
            self._group.run(Collective.reduce(memory(data), how.operation, root), stream)
            if is_root:
                write(tensor, data)

        return Call(device, [tensor], run)

    @_holding
    def all_gather_single(self, output: Tensor, input: Tensor) -> Call:
        device = _check_alike([input], [output])
        _check_numel("the output", output, input.numel() * self._size)

        own = output.data_ptr() + self._rank * input.nbytes if is_plain(output) else None
        if is_plain(input) and input.data_ptr() == own:
            return Call(device, [output], [Collective.all_gather_in_place(memory(output))])
        return self._apart(device, input, output, Collective.all_gather, ())

    @_holding
    def all_gather(self, outputs: list[Tensor], input: Tensor) -> Call:
        device = _check_alike([input], self._one_each(outputs))
        _check_numel("this rank's output", outputs[self._rank], input.numel())

        def run(stream: Stream) -> None:
            part, whole = readable(input), fresh(input, sum(it.numel() for it in outputs))
            self._group.run(
                Collective.all_gather(memory(part), memory(whole), _lengths(outputs)), stream
            )
            tensors.spread(whole, outputs)

        return Call(device, outputs, run)

    @_holding
    def gather_single(self, output: Tensor, input: Tensor, root: int) -> Call:
        if not self._is_root(root):
            return self.gather([], input, root)
        device = _check_alike([input], [output])
        _check_numel("the output", output, input.numel() * self._size)

        return self._apart(device, input, output, Collective.gather, root)

    @_holding
    def gather(self, outputs: list[Tensor], input: Tensor, root: int) -> Call:
        outputs = self._one_each(outputs) if self._is_root(root) else []
        device = _check_alike([input], outputs)
        for output in outputs:
            _check_numel("an output", output, input.numel())

        def run(stream: Stream) -> None:
            part, whole = readable(input), fresh(input, input.numel() * len(outputs))
            self._group.run(Collective.gather(memory(part), memory(whole), root), stream)
            if outputs:
                tensors.spread(whole, outputs)

        return Call(device, outputs, run)

    @_holding
    def scatter(self, output: Tensor, inputs: list[Tensor], root: int) -> Call:
        inputs = self._one_each(inputs) if self._is_root(root) else []
        device = _check_alike(inputs, [output])
        for input in inputs:
            _check_numel("an input", input, output.numel())

        def run(stream: Stream) -> None:
            whole, part = tensors.joined(inputs) if inputs else None, writable(output)
            source = NOTHING if whole is None else memory(whole)
            self._group.run(Collective.scatter(source, memory(part), root), stream)
            write(output, part)

        return Call(device, [output], run)

    @_holding
    def reduce_scatter_single(self, output: Tensor, input: Tensor, op: Any) -> Call:
        device, how = _check_alike([input], [output]), reduction(output.dtype, op)
        _check_numel("the input", input, output.numel() * self._size)

        if how.factor is None:
            return self._apart(device, input, output, Collective.reduce_scatter, how.operation)

        def run(stream: Stream) -> None:
            part, whole = writable(output), tensors.copy_of(input)
            scale(whole, how)
            self._group.run(
                Collective.reduce_scatter(memory(whole), memory(part), how.operation), stream
            )
            write(output, part)

        return Call(device, [output], run)

    @_holding
    def reduce_scatter(self, output: Tensor, inputs: list[Tensor], op: Any) -> Call:
        device = _check_alike(self._one_each(inputs), [output])
        how, longest = reduction(output.dtype, op), max(input.numel() for input in inputs)
        _check_numel("the output", output, inputs[self._rank].numel())

        def run(stream: Stream) -> None:
            # Uneven parts are padded to the longest.
            whole, part = fresh(output, self._size, longest).zero_(), fresh(output, longest)
            for row, input in zip(whole, inputs, strict=True):
                write(row[: input.numel()], input)
            scale(whole, how)
            self._group.run(
                Collective.reduce_scatter(memory(whole), memory(part), how.operation), stream
            )
            write(output, part[: output.numel()])

        return Call(device, [output], run)

    @_holding
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int]
    ) -> Call:
        device = _check_alike([input], [output])
        sent, received = self._split(input, input_rows), self._split(output, output_rows)

        return self._apart(device, input, output, Collective.all_to_all, sent, received)

    @_holding
    def all_to_all(self, outputs: list[Tensor], inputs: list[Tensor]) -> Call:
        device = _check_alike(self._one_each(inputs), self._one_each(outputs))
        sent, received = _lengths(inputs), _lengths(outputs)

        def run(stream: Stream) -> None:
            source = tensors.joined(inputs)
            target = fresh(source, sum(output.numel() for output in outputs))
            self._group.run(
                Collective.all_to_all(memory(source), memory(target), sent, received), stream
            )
            tensors.spread(target, outputs)

        return Call(device, outputs, run)

    def _apart(
        self,
        device: torch.device,
        input: Tensor,
        output: Tensor,
        make: Callable[..., Collective],
        *more: object,
    ) -> Call:
        if is_plain(input) and is_plain(output) and not tensors.overlap(input, output):
            return Call(device, [output], [make(memory(input), memory(output), *more)])

        def run(stream: Stream) -> None:
            target = writable(output)
            source = readable(input, beside=target)
            self._group.run(make(memory(source), memory(target), *more), stream)
            write(output, target)

        return Call(device, [output], run)

    def _is_root(self, root: int) -> bool:
        if not 0 <= root < self._size:
            raise InvalidError(f"a group of {self._size} has no rank {root}")
        return root == self._rank

    def _one_each(self, parts: list[Tensor]) -> list[Tensor]:
        if len(parts) != self._size:
            raise InvalidError(f"a list has {len(parts)} tensors for {self._size} ranks")
        return parts

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Returns the number of bytes for each rank. Empty `rows` means an equal split."""
        total = tensor.shape[0] if tensor.dim() else 1
        if not rows and total % self._size:
            raise InvalidError(f"{total} rows can't be divided equally among {self._size} ranks")
        rows = rows or [total // self._size] * self._size
        if len(rows) != self._size or sum(rows) != total or min(rows) < 0:
            raise InvalidError(f"{rows} doesn't split {total} rows among {self._size} ranks")
        return [count * (tensor.nbytes // max(total, 1)) for count in rows]


def _check_alike(read: Sequence[Tensor], written: Sequence[Tensor]) -> torch.device:
    device = tensors.check(read, written)
    dtypes = {tensor.dtype for tensor in (*read, *written)}
    if len(dtypes) > 1:
        raise InvalidError(f"one call has tensors of {' and '.join(sorted(map(str, dtypes)))}")
    return device


def _check_numel(name: str, tensor: Tensor, expected: int) -> None:
    if tensor.numel() != expected:
        raise InvalidError(f"{name} has {tensor.numel()} elements, and must have {expected}")


def _lengths(parts: Sequence[Tensor]) -> list[int]:
    return [part.nbytes for part in parts]
