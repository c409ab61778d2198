"""Keyed `send` and `recv`, which carry type and shape, and which autograd passes through."""

import functools
import os
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._errors import Error, InvalidError
from .._native import Inlet, Outlet
from . import _distributed_tensors as tensors
from ._channels_ends import Ends, Receiving, Sending, has_ended
from ._channels_table import Name, Room
from ._devices import DeviceLike, resolve
from ._distributed import ProcessGroup

Dir = str | os.PathLike[str]

_LONE_TIMEOUT = 300.0
_LONE_ROOM = Room(new=32, regular=96)

# By process, since a forked child makes its own.
_lone: dict[int, Ends] = {}


def send(
    tensor: Tensor,
    key: str,
    dst: int | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    timeout: float | None = None,
    dir: Dir | None = None,
) -> Tensor:
    """Sends a tensor under `key`, and returns as soon as the tensor may be modified again.

    `dst` is the receiver's global rank, in `group` or in the default group. Without `dst`, the
    receiver is whichever process of this user on this host calls `recv(key)` with the same `dir`.
    `timeout` is in seconds. It defaults to the group's timeout, or to five minutes with no group.

    Returns a scalar zero on the CPU that stands for the receiver's loss. If the tensor requires a
    gradient, calling `backward()` on that scalar waits for the receiver's gradient and continues
    the backward pass from the tensor.
    """
    tensors.check([tensor], [])
    ends, name, native, room = _route(key, dst, group, dir)
    limit = _limit(ends, timeout)
    wants_gradient = tensor.requires_grad and torch.is_grad_enabled()

    def make() -> Sending:
        outlet = Outlet(*_lone_place(name)) if native is None else native.outlet(*name)
        return Sending(outlet, native is None)

    end = ends.sending.take(name, make, room, limit)
    try:
        ticket = end.send(tensor, wants_gradient, limit)
    except Error as error:
        if native is None and has_ended(error):
            ends.sending.discard(name, end)
        raise
    finally:
        end.calls.pop()
    if not ticket:
        return torch.zeros((), device="cpu")
    token: Tensor = _Sent.apply(tensor, _Claim(end, ticket, limit))
    return token


def recv(
    key: str,
    src: int | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    out: Tensor | None = None,
    device: DeviceLike | None = None,
    timeout: float | None = None,
    dir: Dir | None = None,
) -> Tensor:
    """Receives the next tensor under `key`. `src`, `group`, `timeout` and `dir` are as for `send`.

    The result is a new tensor on `device`, or on PyTorch's default device. It requires a gradient
    if the sender wants one and gradients are enabled here.

    With `out`, the message is written into that tensor, which is returned, and no gradient is sent
    back. A message of another type or shape raises `MismatchError`, and stays in the channel.
    """
    if out is not None and device is not None:
        raise InvalidError("give `out` or `device`, not both")
    if out is None:
        place = resolve(torch.get_default_device() if device is None else device)
    else:
        place = tensors.check([], [out])
    ends, name, native, room = _route(key, src, group, dir)
    limit = left = _limit(ends, timeout)
    began = time.monotonic()

    def make() -> Receiving:
        inlet = Inlet(*_lone_place(name)) if native is None else native.inlet(*name)
        return Receiving(inlet, native is None)

    while True:
        end = ends.receiving.take(name, make, room, limit)
        try:
            # A message that has begun gets the usual time, or a short poll could break the channel.
            message = _next_message(end, out, place, left, max(limit, ends.timeout))
            if message is not None:
                data, ticket = message
                debt = _Debt(end, ticket, ends.timeout) if ticket else None
                break
        except Error as error:
            if native is None and has_ended(error):
                ends.receiving.discard(name, end)
            raise
        finally:
            end.calls.pop()
        # The lone sender has closed the key, and opens it again if it has more.
        ends.receiving.discard(name, end)
        left = max(0, limit - time.monotonic() + began)
    if out is not None:
        tensors.write(out, data)
        # So that a graph which has saved the old values refuses to use the new ones.
        torch.autograd.graph.increment_version(out)
        return out
    if debt is None or not torch.is_grad_enabled():
        return data
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    received: Tensor = _Received.apply(anchor, [data], debt)
    return received


def _next_message(
    end: Receiving, out: Tensor | None, place: torch.device, patience: float, timeout: float
) -> tuple[Tensor, int] | None:
    """Its data and its ticket, or `None` if the sender has closed the channel."""
    with end.turns.take(patience) as left:
        if failure := end.failure:
            end.failure = None
            raise failure
        if end.is_over:
            return None
        ticket, dtype, shape = end.inlet.peek(left)
        if dtype is None:
            end.end()
            return None
        if out is None:
            data = torch.empty(shape, dtype=getattr(torch, dtype), device=place)
        else:
            data = tensors.writable(out)
        stream = tensors.stream_on(place)
        end.inlet.recv(tensors.memory(data), str(data.dtype), data.shape, stream, timeout)
    return data, ticket


def _lone_place(name: Name) -> tuple[str, str | None]:
    return name[0], None if name[1] is None else str(name[1])


def _route(
    key: str, peer: int | None, group: dist.ProcessGroup | None, dir: Dir | None
) -> tuple[Ends, Name, Any, Room]:
    """Where the channel's ends are kept, its name there, the native group unless it is lone, and
    how many ends may stay open."""
    if not isinstance(key, str):
        raise InvalidError(f"a key is a string, not {type(key).__name__}")
    if peer is None:
        if group is not None:
            raise InvalidError("a channel within a group needs the peer's rank")
        if os.getpid() not in _lone:
            _lone.setdefault(os.getpid(), Ends(_LONE_TIMEOUT))
        place = None if dir is None else os.path.abspath(os.path.expanduser(dir))
        return _lone[os.getpid()], (key, place), None, _LONE_ROOM
    if dir is not None:
        raise InvalidError("`dir` is for lone processes, which have no ranks")
    found: Any = dist.group.WORLD if group is None else group
    if not isinstance(found, ProcessGroup):
        raise InvalidError('a rank needs a group of the "memlane" backend that this process is in')
    ranks = dist.get_process_group_ranks(found)
    if peer not in ranks:
        raise InvalidError(f"rank {peer} isn't in the group, whose ranks are {ranks}")
    return found.ends, (key, ranks.index(peer)), found._native, _room(len(ranks))


@functools.cache
def _room(size: int) -> Room:
    """An open end at any peer holds one of a sender's 16,384 rings, so all ranks share those."""
    return Room(new=min(64, 2048 // size), regular=min(1024, 4096 // size))


def _limit(ends: Ends, timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise InvalidError(f"a timeout can't be {timeout} seconds")
    return ends.timeout if timeout is None else timeout


class _Claim:
    """The sender's claim to a gradient. It is given up when the autograd graph is freed."""

    def __init__(self, end: Sending, ticket: int, timeout: float) -> None:
        self.end, self.ticket, self.timeout = end, ticket, timeout
        weakref.finalize(self, end.forget, ticket)


class _Debt:
    """The gradient that the receiver owes.

    If this is freed first, the sender is told that none will come.
    """

    def __init__(self, end: Receiving, ticket: int, timeout: float) -> None:
        self._end, self._ticket, self._timeout = end, ticket, timeout
        end.debts.add(ticket)
        self._unpaid = weakref.finalize(self, _decline, end, ticket, timeout, os.getpid())
        self._unpaid.atexit = False

    def pay(self, gradient: Tensor | None) -> None:
        if not self._unpaid.detach():
            raise InvalidError("a gradient passes through a recv only once; add up the losses")
        self._end.answer(self._ticket, gradient, self._timeout)


def _decline(end: Receiving, ticket: int, timeout: float, pid: int) -> None:
    if pid == os.getpid():
        end.answer(ticket, None, timeout)


class _Sent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, claim: _Claim) -> Tensor:
        ctx.claim = claim
        # The result is on the CPU, so that `backward` waits on the caller's thread, where Ctrl-C
        # works, and doesn't block autograd's only thread for the GPU.
        return torch.zeros((), device="cpu")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, None]:
        claim: _Claim = ctx.claim
        gradient, factor = claim.end.gradient(claim.ticket, claim.timeout), weight.item()
        return gradient if gradient is None or factor == 1 else gradient * factor, None


class _Received(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, data: list[Tensor], debt: _Debt) -> Tensor:
        """`data` is in a list, or autograd would return a view of it, which can't be changed."""
        ctx.debt = debt
        ctx.set_materialize_grads(False)
        return data.pop()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        ctx.debt.pay(gradient)
        return None, None, None
