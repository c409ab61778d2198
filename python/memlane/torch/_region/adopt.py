"""Finds what a model owns, and moves it to other storage."""

from collections.abc import Iterable, Iterator

import torch

from ..._errors import InvalidError

Adoptable = torch.nn.Module | torch.optim.Optimizer | torch.Tensor


def by_storage(things: Iterable[Adoptable], device: torch.device) -> list[list[torch.Tensor]]:
    """The tensors, in groups that share a storage."""
    things = list(things)
    found: dict[int, torch.Tensor] = {}
    for thing in things:
        for name, tensor in _tensors(thing, device):
            if why := obstacle(tensor):
                raise InvalidError(f"{name} can't be adopted: {why}")
            found[id(tensor)] = tensor
    for tensor in list(found.values()):
        if tensor.is_leaf and tensor.grad is not None:
            if why := obstacle(tensor.grad):
                raise InvalidError(f"a gradient can't be adopted: {why}")
            found[id(tensor.grad)] = tensor.grad

    groups: dict[int, list[torch.Tensor]] = {}
    for tensor in found.values():
        groups.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
    # A plain attribute stays where it is, as under `Module.to`, unless it views what moves.
    for module in modules(things):
        for value in vars(module).values():
            if isinstance(value, torch.Tensor) and id(value) not in found and not obstacle(value):
                groups.get(value.untyped_storage()._cdata, []).append(value)
    return list(groups.values())


def modules(things: Iterable[Adoptable]) -> Iterator[torch.nn.Module]:
    for thing in things:
        if isinstance(thing, torch.nn.Module):
            yield from thing.modules()


def _tensors(thing: Adoptable, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(thing, torch.Tensor):
        yield "the tensor", thing
    elif isinstance(thing, torch.nn.Module):
        yield from thing.named_parameters()
        yield from thing.named_buffers()
    elif isinstance(thing, torch.optim.Optimizer):
        for group in thing.param_groups:
            # Any other optimizer wants its step count on the CPU.
            moves_step = group.get("fused") or group.get("capturable") or device.type == "cpu"
            for parameter in group["params"]:
                for key, value in thing.state.get(parameter, {}).items():
                    if isinstance(value, torch.Tensor) and (key != "step" or moves_step):
                        yield f"the optimizer's {key}", value
    else:
        raise InvalidError(f"a {type(thing).__name__} isn't a module, optimizer or tensor")


def obstacle(tensor: torch.Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "it has no data yet"
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "it is sparse, quantized or nested"
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return f"a {type(tensor).__name__} keeps its data its own way"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"it is on {tensor.device}"
    return None


def move(group: list[torch.Tensor], to: torch.Tensor) -> None:
    """Copies the group's storage into the bytes `to`, and points each tensor there."""
    old = torch.empty(0, dtype=torch.uint8, device=group[0].device)
    to.copy_(old.set_(group[0].untyped_storage()))
    for tensor in group:
        with torch.inference_mode(tensor.is_inference()):
            new = torch.empty(0, dtype=tensor.dtype, device=to.device)
            new.set_(to.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
            torch._C._set_conj(new, tensor.is_conj())
            torch._C._set_neg(new, tensor.is_neg())
            tensor.data = new
