"""Tells which tensors a call of PyTorch's would write to, before it runs."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._ops import OpOverload, OpOverloadPacket

from ._arguments import tensors

_IN_PLACE = frozenset(
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
) | {"__setitem__", "__setstate__", "module_load"}
# Their names or schemas say that they write, but they leave the elements and the shape alone.
_BOOKKEEPING = frozenset({"requires_grad_", "retain_grad", "record_stream", "detach_"})
# The namespaces whose operators declare what they write.
_DECLARING = ("aten.", "prims.", "c10d.", "_c10d_functional.", "bitsandbytes.")
# Normalisations update these, and most of their schemas don't say so.
_STATISTICS = ("running_mean", "running_var")
_KEEP_STATISTICS = ("backward", "no_training", "no_update", "functional")


class _Argument(NamedTuple):
    name: str
    position: int | None

    def of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.position is not None and self.position < len(args):
            return args[self.position]
        # The functions of `torch` say `input` where their schemas say `self`.
        return kwargs.get(self.name, kwargs.get("input") if self.name == "self" else None)


class _Write(NamedTuple):
    target: _Argument
    switches: tuple[_Argument, ...] = ()
    """The arguments that each turn the write off if they are `None` or `False`."""


def written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments whose elements or shape the call would change.

    The answer is complete only if the function `is_known`.
    """
    if func is dist.broadcast and _is_root(kwargs):
        return []
    found = tensors(kwargs.get("out"))
    for target, switches in _writes_of(func):
        if not any(_is_off(it.of(args, kwargs)) for it in switches):
            found += tensors(target.of(args, kwargs))
    return found


def is_known(func: Any) -> bool:
    """Whether it is PyTorch's or as good. Another library's needn't declare what it writes."""
    if isinstance(func, OpOverload | OpOverloadPacket):
        return str(func).startswith(_DECLARING)
    return not inspect.isfunction(func) or func.__module__.partition(".")[0] == "torch"


def _is_root(options: dict[str, Any]) -> bool:
    if options.get("src") is not None:
        return bool(options["src"] == dist.get_rank())
    return options.get("group_src") == dist.get_rank(options.get("group"))


def _is_off(switch: object) -> bool:
    return switch is None or switch is False


@functools.lru_cache(maxsize=4096)
def _writes_of(func: Any) -> tuple[_Write, ...]:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in _BOOKKEEPING:
        return ()
    writes = []
    for arguments, declared in _signatures(func, name):
        writes += [_Write(arguments[it]) for it in declared]
        writes += _undeclared(func, name, arguments)
    return tuple(dict.fromkeys(writes))


def _signatures(func: Any, name: str) -> Iterator[tuple[dict[str, _Argument], list[str]]]:
    """For each form of the function, its arguments and those that it declares to write."""
    if inspect.isfunction(func):
        names = inspect.signature(func).parameters
        yield {it: _Argument(it, position) for position, it in enumerate(names)}, []
        return
    schemas = _schemas(func, name)
    if not schemas:
        yield {"self": _Argument("self", 0)}, []
    for schema in schemas:
        arguments = {
            it.name: _Argument(it.name, None if it.kwarg_only else position)
            for position, it in enumerate(schema.arguments)
        }
        yield arguments, [it.name for it in schema.arguments if it.is_write]


def _schemas(func: Any, name: str) -> list[Any]:
    if isinstance(func, OpOverload):
        return [func._schema]
    # A built-in function or method is named after its operator.
    packet = func if isinstance(func, OpOverloadPacket) else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, OpOverloadPacket):
        return []
    overloads = (getattr(packet, it) for it in packet.overloads())
    # The others are TorchScript's, such as a `sort` that works on a list in place.
    return [it._schema for it in overloads if torch._C._dispatch_has_kernel(it.name())]


def _undeclared(func: Any, name: str, arguments: dict[str, _Argument]) -> Iterator[_Write]:
    """The writes that only a function's name or its options show."""
    first = next(iter(arguments.values()), None)
    if first is None:
        return
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    if gathered := arguments.get("gather_list") or arguments.get("gather_tensor"):
        yield _Write(gathered)
    elif is_in_place or (is_collective and "send" not in name):
        yield _Write(first)
    if "inplace" in arguments:
        # Outside training, dropout gives its input back untouched.
        names = ("inplace", "training") if "dropout" in name else ("inplace",)
        yield _Write(first, tuple(arguments[it] for it in names if it in arguments))
    if "max_norm" in arguments and "weight" in arguments:
        yield _Write(arguments["weight"], (arguments["max_norm"],))
    if not any(word in name for word in _KEEP_STATISTICS):
        switch = arguments.get("training") or arguments.get("use_input_stats")
        switches = () if switch is None else (switch,)
        yield from (_Write(arguments[it], switches) for it in _STATISTICS if it in arguments)
