"""`isend` and `irecv`. They go over channels, so they don't wait for collectives or other tags."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from .._errors import Error, InvalidError
from .._native import Group, Queue, Transfer
from . import _distributed_tensors as tensors
from ._distributed_work import Queued, Watched, Work
from ._region.calls import note_call


class Message(Watched):
    def __init__(self, tensor: Tensor, staged: Tensor | None, peer: int) -> None:
        super().__init__(tensor.device, [tensor])
        self.peer, self._staged = peer, staged
        self.transfer: Transfer | None = None
        self.matching: Work | None = None
        """The job that starts the transfer, if it has to wait for a receive from any source."""

    def _source_rank(self) -> int:
        return self.peer

    def source_rank(self) -> int:
        return self.peer

    def _watch(self, limit: float) -> bool:
        failure = None
        if self.matching is not None:
            began = time.monotonic()
            if not self.matching.settle(limit):
                return False
            failure, limit = self.matching.exception(), max(0, limit - time.monotonic() + began)
        try:
            if self.transfer is not None and not self.transfer.wait(limit):
                return False
        except Error as error:
            failure = error
        return self._finish(failure)

    def _put_in_place(self) -> None:
        if self._staged is not None and self._staged is not self._outputs[0]:
            tensors.write(self._outputs[0], self._staged)
            if self._staged.is_cuda:
                torch.cuda.current_stream(self._device).synchronize()
        self._staged = None


class Tagged:
    def __init__(self, group: Group, size: int) -> None:
        self._group, self._size = group, size
        self.queues: dict[int, Queue] = {}
        """A queue of receives for each tag that a receive from any source has used."""

    def send(self, tensor: Tensor, peer: int, tag: int) -> Message:
        stream, tensor = tensors.stream_on(tensors.check([tensor], [])), tensors.held(tensor)
        data, message = tensors.readable(tensor), Message(tensor, None, self._known(peer))
        message.transfer = self._group.send(data, tensors.memory(data), peer, tag, stream)
        note_call(message, [data])
        return message

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Message:
        stream, tensor = tensors.stream_on(tensors.check([], [tensor])), tensors.held(tensor)
        data = tensors.writable(tensor)
        message = Message(tensor, data, -1 if peer is None else self._known(peer))

        def start() -> None:
            if peer is None:
                message.peer = self._group.first_sender(tag)
            memory = tensors.memory(data)
            message.transfer = self._group.recv(data, memory, message.peer, tag, stream)

        # Receives match in the order of their calls. Later ones therefore queue behind a receive
        # from any source, so that they can't take the message that it has seen.
        if peer is None or (tag in self.queues and self.queues[tag].unfinished):
            self._defer(message, tag, start)
        else:
            start()
        note_call(message, [tensor, data])
        return message

    def _defer(self, message: Message, tag: int, start: Callable[[], None]) -> None:
        for other, queue in list(self.queues.items()):
            if other != tag and not queue.unfinished:
                self.queues.pop(other, queue).close()
        queue = self.queues.setdefault(tag, Queue())
        message.matching = Queued(torch.device("cpu"), [], queue, queue.submit(start))

    def _known(self, peer: int) -> int:
        if not 0 <= peer < self._size:
            raise InvalidError(f"a group of {self._size} has no rank {peer}")
        return peer
