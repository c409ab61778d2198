"""The tensors that modules hold as plain attributes, beside their parameters and buffers.

One that is a weight, or a view of one, follows that weight. One on the meta device has no data, and
PyTorch computes with it all the same in some operations, so it is made to raise.
"""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from ..._errors import InvalidError
from .._arguments import mapped, tensors
from .slots import Slots, is_plain
from .weight import METADATA

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
# How far a tensor on the meta device is looked for in containers and objects.
_DEPTH = 5


class _Alias(NamedTuple):
    """A tensor that lies within a parameter or buffer."""

    slots: Slots
    layout: tuple[torch.Size, tuple[int, ...], int] | None
    """Its shape, strides and offset, unless it is that tensor itself."""

    @property
    def is_there(self) -> bool:
        module, name = self.slots.places[0]
        return getattr(module, name, None) is not None

    def tensor(self) -> torch.Tensor:
        whole = self.slots.get()
        if self.layout is None:
            return whole
        shape, strides, offset = self.layout
        return whole.detach().as_strided(shape, strides, int(whole.storage_offset()) + offset)


class Attributes:
    """A model's plain tensor attributes. It is made before any weight is replaced."""

    def __init__(self, model: torch.nn.Module, all_slots: list[Slots]) -> None:
        self._rnns = [it for it in model.modules() if isinstance(it, torch.nn.RNNBase)]
        self._held: list[tuple[torch.nn.Module, str, list[_Alias | None]]] = []
        self._without_data = {id(it.get()): (it.get(), it.names[0]) for it in all_slots}
        self._classes: list[tuple[torch.Tensor, type[torch.Tensor]]] = []

        within: dict[int, list[Slots]] = {}
        for slots in all_slots:
            if is_plain(slots.get()):
                within.setdefault(slots.get().untyped_storage()._cdata, []).append(slots)
        seen = {id(it) for it in model.modules()}
        for prefix, module in model.named_modules():
            for name, value in vars(module).items():
                if name in _MODULE_FIELDS:
                    continue
                if found := tensors(value):
                    self._held.append((module, name, [_alias(it, within) for it in found]))
                for tensor in _reachable(value, seen, _DEPTH):
                    self._without_data.setdefault(
                        id(tensor), (tensor, f"{prefix}.{name}".lstrip("."))
                    )
        self._without_data = {key: it for key, it in self._without_data.items() if it[0].is_meta}

    def take(self) -> None:
        """Follows the weights' stand-ins, and guards what has no data."""
        self._follow()
        for rnn in self._rnns:
            # It would gather the weights at one address for cuDNN, which can do that at each call.
            vars(rnn)["flatten_parameters"] = _leave_apart
        for tensor, name in self._without_data.values():
            self._classes.append((tensor, type(tensor)))
            vars(tensor)["_memlane_name"], tensor.__class__ = name, _WithoutData
        self._refresh_rnns()

    def let_go(self) -> None:
        """Stops following parameters, which may be replaced. An undo finds their stand-ins."""
        self._held = [
            (module, name, [it if it and not it.slots.is_parameter else None for it in aliases])
            for module, name, aliases in self._held
        ]

    def lift_guards(self) -> None:
        while self._classes:
            tensor, kind = self._classes.pop()
            tensor.__class__ = kind
            del vars(tensor)["_memlane_name"]

    def give_back(self) -> None:
        """Follows the ordinary tensors that the model has again."""
        self._follow()
        for rnn in self._rnns:
            vars(rnn).pop("flatten_parameters", None)
        self._refresh_rnns()

    def _refresh_rnns(self) -> None:
        for rnn in self._rnns:
            rnn._init_flat_weights()

    def _follow(self) -> None:
        for module, name, aliases in self._held:
            value = vars(module).get(name)
            if len(found := tensors(value)) != len(aliases):
                continue
            aliases = [it if it and it.is_there else None for it in aliases]
            # A result that was kept with its graph, as by `weight_norm`, would keep old weights.
            new = {
                id(old): alias.tensor() if alias else old if old.grad_fn is None else old.detach()
                for old, alias in zip(found, aliases, strict=True)
            }
            vars(module)[name] = mapped(value, lambda old, new=new: new[id(old)])  # type: ignore[misc]


def _leave_apart() -> None:
    pass


def _alias(tensor: torch.Tensor, within: dict[int, list[Slots]]) -> _Alias | None:
    if not is_plain(tensor):
        return None
    for slots in within.get(tensor.untyped_storage()._cdata, ()):
        whole = slots.get()
        if whole is tensor:
            return _Alias(slots, None)
        offset = int(tensor.storage_offset() - whole.storage_offset())
        last = offset + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        if (
            whole.dtype == tensor.dtype
            and whole.is_contiguous()
            and 0 <= offset <= last < whole.numel()
        ):
            return _Alias(slots, (tensor.shape, tensor.stride(), offset))
    return None


def _reachable(value: object, seen: set[int], depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
        return
    if depth == 0 or id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
        return
    if isinstance(value, list | tuple | set):
        items = list(value)
    else:
        items = list(
            (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
        )
    if items:
        seen.add(id(value))
    for item in items:
        yield from _reachable(item, seen, depth - 1)


class _WithoutData(torch.Tensor):
    """A tensor on the meta device, which tells its shape and takes part in no computation."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        called = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if called in METADATA or called in ("__get__", "__repr__"):
                result = func(*args, **kwargs or {})
                if not isinstance(result, torch.Tensor):
                    return result
        name = next(vars(it)["_memlane_name"] for it in tensors((args, kwargs)) if type(it) is cls)
        raise InvalidError(
            f"{name} is held as a plain tensor on the meta device, so it has no data; give it a "
            "value before `offload`, or register it as a buffer that the checkpoint has"
        )
