"""The tensor that a library's loader gets in place of one that was read from a file.

Views, copies, casts, moves and joins of it read nothing, and return other lazy tensors. Any other
operation reads its elements, and returns ordinary tensors.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._mode_utils import no_dispatch

from ...._errors import InvalidError
from ...._native import Buffer, Store
from ..._arguments import mapped, tensors
from ..._writes import written
from ..source import View
from .stored import Stored, is_long

aten = torch.ops.aten
_NO_MEMORY = (
    "the loader has taken a tensor that is still in its file for memory; load the model with its "
    "own loader, and then `offload` it"
)


class Lazy(torch.Tensor):
    """A tensor with no memory. It reports whichever device the loader has moved it to."""

    stored: Stored

    @staticmethod
    def __new__(cls, stored: Stored, like: torch.Tensor, device: torch.device | str) -> Lazy:
        """Makes a view of `stored` with the dtype, shape, strides and storage offset of `like`."""
        lazy: Lazy = torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=torch.device(device),
            storage_size=stored.count * stored.used_as.itemsize,
        )
        lazy.stored = stored
        # An ordinary tensor whose `data` is set to this one would dereference a null pointer.
        torch._C._set_storage_data_ptr_access_error_msg(lazy.untyped_storage()._cdata, _NO_MEMORY)
        return lazy

    @staticmethod
    def of_file(store: Store, buffer: Buffer, key: str) -> Lazy:
        dtype = getattr(torch, buffer.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise InvalidError(f"{key} is of {buffer.dtype}, for which PyTorch has no type")
        stored = Stored(store, buffer, dtype, is_in_files=True, keys=frozenset([key]))
        like = torch.empty_strided(buffer.shape, buffer.strides, dtype=dtype, device="meta")
        return Lazy(stored, like, "cpu")

    @staticmethod
    def of_tensor(store: Store, tensor: torch.Tensor, name: str) -> Lazy:
        """Copies `tensor` to the store's host memory or spill files.

        The strides are kept, because they decide which kernels run.
        """
        like = torch.empty_like(tensor, device="meta")
        dense = tensor if tensor.stride() == like.stride() else tensor.clone()
        flat = dense.detach().as_strided((tensor.numel(),), (1,))
        return Lazy(Stored.of(store, flat, name), like, tensor.device)

    def read(self) -> torch.Tensor:
        """Returns an ordinary tensor with the same values, strides and device."""
        stored, shape, strides = self.stored, self.shape, self.stride()
        if self.dtype != stored.used_as:
            return self._within(stored.read(0, stored.count).to(self.device))
        data = stored.read(int(self.storage_offset()), View(self.dtype, shape, strides).span)
        return data.to(self.device).as_strided(shape, strides)

    def in_files(self) -> Buffer | None:
        """Returns a new buffer of the uncast elements, or `None` if the files can't back one.

        The buffer has the layout of `empty_like(self)`.
        """
        stored, offset = self._as_own_type(), int(self.storage_offset())
        if stored is None:
            return None
        like = torch.empty_like(self._meta())
        if like.stride() == self.stride():
            return stored.part([self.numel()], [1], offset)
        return stored.part(self.shape, self.stride(), offset) if like.is_contiguous() else None

    def _as_own_type(self) -> Stored | None:
        """Returns `stored` as this dtype, or `None` if that reinterprets elements not yet cast."""
        if self.dtype == self.stored.used_as:
            return self.stored
        return None if self.stored.casts else dataclasses.replace(self.stored, dtype=self.dtype)

    def _within(self, flat: torch.Tensor) -> torch.Tensor:
        data = flat.view(torch.uint8)
        data = data[: data.numel() // self.itemsize * self.itemsize].view(self.dtype)
        return data.as_strided(self.shape, self.stride(), self.storage_offset())

    def _meta(self) -> torch.Tensor:
        count = self.stored.count * self.stored.used_as.itemsize // self.itemsize
        flat = torch.empty(count, dtype=self.dtype, device="meta")
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({key: it for key, it in vars(self).items() if key != "stored"})
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def data_ptr(self) -> NoReturn:
        names = ", ".join(sorted(self.stored.keys)[:3]) or "a tensor"
        raise InvalidError(f"the loader asks for the address of {names}, which isn't in memory")

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, Lazy):
            value = Lazy.of_tensor(self.stored.store, value, "a converted tensor")
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.stored = value.stored

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags and func.overloadpacket not in _RESIZES:
            with no_dispatch():
                return func(*args, **kwargs)
        # Another subclass's dispatch may forward composite operations such as `to`, which may or
        # may not return a view, so decompose them first.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        lazily = _view if func.is_view else _LAZILY.get(func)
        result = None if lazily is None else lazily(func, args, kwargs)
        return _compute(func, args, kwargs) if result is None else result


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the call on meta tensors, to get the result's shape, dtype and strides."""
    args, kwargs = mapped((args, kwargs), lambda it: it._meta() if isinstance(it, Lazy) else it)
    return func(*args, **kwargs)


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in (aten.detach.default, aten.alias.default):
        # Every tensor of a checkpoint goes through these several times.
        return Lazy(args[0].stored, args[0], args[0].device)
    of, likes = args[0], _on_meta(func, args, kwargs)
    if not isinstance(of, Lazy) or any(it.is_conj() or it.is_neg() for it in tensors(likes)):
        return None
    return mapped(likes, lambda like: Lazy(of.stored, like, of.device))


def _copy(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    of, device = args[0], kwargs.get("device") or args[0].device
    options = {key: it for key, it in kwargs.items() if key in ("dtype", "memory_format")}
    like: torch.Tensor = _on_meta(func, args, options)
    if device.type == "meta":
        return like
    if (stored := of._as_own_type()) is None:
        return None
    casts = stored.casts + ((like.dtype,) if like.dtype != of.dtype else ())
    copy = dataclasses.replace(stored, casts=casts)
    if like.stride() == of.stride():
        flat = torch.empty(copy.count, dtype=like.dtype, device="meta")
        like = flat.as_strided(of.shape, of.stride(), of.storage_offset())
    elif like.is_contiguous() and (part := _part(of)) is not None:
        copy.buffer = part
    else:
        return None
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return Lazy(copy, like, device)


def _pad(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Keeps a no-op pad lazy. `transformers` pads every tied head's bias, usually by 0 elements."""
    return None if any(args[1]) else _copy(aten.clone.default, args[:1], {})


def _part(of: Lazy) -> Buffer | None:
    if (stored := of._as_own_type()) is None:
        return None
    return stored.part(of.shape, of.stride(), int(of.storage_offset()))


def _join(func: Any, args: Any, kwargs: dict[str, Any]) -> Lazy | None:
    parts: Sequence[Lazy] = args[0]
    stored = [own for it in parts if isinstance(it, Lazy) and (own := it._as_own_type())]
    if len(stored) < len(parts) or len({it.device for it in parts}) > 1:
        return None
    if len({(it.dtype, it.casts) for it in stored}) > 1:
        return None
    like, first = _on_meta(func, args, kwargs), stored[0]
    dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % like.dim()
    rows, buffers = math.prod(like.shape[:dim]), []
    for part in parts:
        buffer, run = _part(part), part.numel() // max(rows, 1)
        if (
            buffer is None
            or not like.is_contiguous()
            or not (rows == 1 or is_long(run, first.dtype))
        ):
            return None
        buffers.append(buffer.view([rows, run], first.dtype))
    keys = frozenset().union(*(it.stored.keys for it in parts))
    joined = dataclasses.replace(first, buffer=first.store.concat(buffers, 1), keys=keys)
    return Lazy(joined, like, parts[0].device)


def _alike(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """Runs an operation such as `empty_like`, which needs its input's layout but not its values."""
    result: torch.Tensor = _on_meta(
        func, args, kwargs | {"device": kwargs.get("device") or args[0].device}
    )
    return result


def _compute(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    changed = {it.stored: it for it in written(func, args, kwargs) if isinstance(it, Lazy)}
    if changed and func.overloadpacket in _RESIZES:
        raise InvalidError(f"the loader calls {func} on a tensor that isn't in memory")
    wholes = {stored: stored.read(0, stored.count).to(it.device) for stored, it in changed.items()}
    lazies: dict[int, tuple[torch.Tensor, Lazy]] = {}

    def real(it: torch.Tensor) -> torch.Tensor:
        if not isinstance(it, Lazy):
            return it
        tensor = it._within(wholes[it.stored]) if it.stored in wholes else it.read()
        lazies[id(tensor)] = tensor, it
        return tensor

    args, kwargs = mapped((args, kwargs), real)
    result = func(*args, **kwargs)
    for stored, whole in wholes.items():
        stored.replace(whole)
    return mapped(result, lambda it: lazies[id(it)][1] if id(it) in lazies else it)


_RESIZES = (aten.resize_, aten.resize_as_, aten.set_)
_LAZILY: dict[Any, Callable[[Any, Any, dict[str, Any]], Any]] = {
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.constant_pad_nd.default: _pad,
    aten.cat.default: _join,
    aten.stack.default: _join,
    **dict.fromkeys(
        (aten.empty_like.default, aten.zeros_like.default, aten.new_empty.default), _alike
    ),
}
