"""Lends a quantized module ordinary tensors for the length of its `forward`.

Its kernels may then take addresses. What it writes or replaces meanwhile goes back to the store.
"""

from __future__ import annotations

import functools
import threading
import traceback
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from ...._errors import InvalidError, UnsupportedError
from ..._arguments import tensors
from ..paging.experts import narrowed
from ..reading import capture_of, read_elements
from ..source import Lender, Source
from ..weight import Weight
from .backward import recorded
from .classes import bare, like
from .loan import Loan
from .state import Walk, is_quantized

# Their layers write only by assignment or through PyTorch's operations, which both leave a trace.
_TRUSTED = frozenset({"torch", "torchao", "bitsandbytes", "transformers", "diffusers", "memlane"})


def has_weights_within(module: torch.nn.Module) -> bool:
    """Such a module gets copies, since its leases would leave its children no room."""
    return any(it._parameters or is_quantized(it) for it in module.modules() if it is not module)


def refuse_addresses(name: str, walk: Walk) -> None:
    if walk.addresses:
        where = f"{name}.{walk.addresses[0]}".lstrip(".")
        raise UnsupportedError(
            f"{where} looks like an address that a quantizer's kernel keeps, and offloaded weights "
            "move; load the model with a kernel that takes its tensors at each call"
        )


def _refuse_cpu_layout(name: str, module: torch.nn.Module) -> None:
    """The GPU kernels of bitsandbytes would read such a weight as if it were in their own."""
    state = getattr(module._parameters.get("weight"), "quant_state", None)
    if getattr(state, "packing_format_for_cpu", False):
        raise UnsupportedError(
            f"bitsandbytes has repacked {name or 'the layer'} for this CPU, so it can't run on a "
            "GPU; load the model again"
        )


class Lending:
    """The quantized modules of one model. It is made before any weight is replaced."""

    def __init__(
        self, model: torch.nn.Module, holders: list[torch.nn.Module], lender: Lender
    ) -> None:
        """`holders` are those modules, and the others that are tied to them."""
        # One for all, since modules may share their state.
        lock = threading.RLock()
        found = ((name, it) for name, it in model.named_modules() if is_quantized(it))
        self._forwards = [Forward(name, module, lock, lender.device) for name, module in found]
        if lender.device.type != "cpu":
            for forward in self._forwards:
                _refuse_cpu_layout(forward.name, forward.module)
        self._origins = {it: _device_of(it) for it in dict.fromkeys(holders)}
        self._device = lender.device

    def begin(self) -> None:
        for forward in self._forwards:
            vars(forward.module)["forward"] = forward

    def give_back(self, device: torch.device | None) -> None:
        """Gives the modules ordinary tensors, on `device` or else where they were."""
        copies: dict[Source, torch.Tensor] = {}

        def own(tensor: torch.Tensor, _: str) -> torch.Tensor:
            to = device or self._origins[module]
            if not isinstance(tensor, Weight):
                is_moved = tensor.device == self._device != to
                return like(tensor, bare(tensor).detach().to(to)) if is_moved else tensor
            source = tensor._memlane_source
            if source not in copies:
                copies[source] = _elements_of(source, to)
            return like(tensor, tensor._memlane_view.within(copies[source]))

        walk = Walk(own)
        for module in self._origins:
            walk.through(module)

    def end(self) -> None:
        while self._forwards:
            self._forwards.pop().remove()


def _elements_of(source: Source, device: torch.device) -> torch.Tensor:
    if device.type == "meta":
        return source.on_meta()
    return read_elements(source, 0, source.count).to(device)


def _device_of(module: torch.nn.Module) -> torch.device:
    return next(chain(module.parameters(recurse=False), module.buffers(recurse=False))).device


class Forward:
    """It takes the place of `forward`: hooks miss a direct call, and the end of one on Ctrl-C."""

    def __init__(
        self, name: str, module: torch.nn.Module, lock: threading.RLock, device: torch.device
    ) -> None:
        self.name, self.module, self._lock, self._device = name, module, lock, device
        self.__wrapped__ = module.forward
        self._before = vars(module).get("forward")
        self._is_over = False
        self.is_exposed = False
        """Whether all of its tensors are ordinary ones, which stay on the device."""
        if isinstance(self._before, Forward) and not self._before._is_over:
            raise InvalidError("the model, or a part of it, is offloaded already")
        walk = Walk(lambda tensor, _: tensor).through(module)
        refuse_addresses(name, walk)
        code = (
            getattr(self.__wrapped__, "__module__", None),
            *(it.__module__ for it in walk.classes),
        )
        self._is_trusted = all(str(it).partition(".")[0] in _TRUSTED for it in code)
        self._may_lease = not has_weights_within(module)

    def remove(self) -> None:
        # If another library has wrapped it since, it stays and only passes calls on.
        self._is_over = True
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            if self._before is not None:
                vars(self.module)["forward"] = self._before

    def __reduce__(self) -> Any:
        """A copy of the module has ordinary tensors, and so its own `forward`."""
        if self._before is not None:
            return functools.partial, (self._before,)
        return functools.partial, (type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_over or torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        if (
            torch.is_grad_enabled()
            and (result := self._tracked(args, kwargs)) is not NotImplemented
        ):
            return result
        if self.is_exposed:
            return self.__wrapped__(*args, **kwargs)
        with self._lock:
            if self._is_trusted and (call := narrowed(self.module, args, kwargs)) is not None:
                with call as (args, kwargs):
                    return self.__wrapped__(*args, **kwargs)
            return self._lent(args, kwargs, None)

    def _tracked(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """It gives `NotImplemented` if autograd has nothing to record."""
        has_input = any(it.requires_grad for it in tensors((args, kwargs)))
        if has_input and type(self.module).__module__.startswith("bitsandbytes."):
            # Its kernels are all operators, in both passes, and so can be given stand-ins.
            return self.__wrapped__(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            parameters = list[torch.Tensor](
                it for it in self.module.parameters() if it.requires_grad
            )
        if not (has_input or parameters):
            return NotImplemented
        return recorded(self._lent, args, kwargs, parameters, self._device)

    def _lent(
        self, args: Any, kwargs: dict[str, Any], then: Callable[[Loan, Any], Any] | None
    ) -> Any:
        with self._lock:
            stand_ins = self._stand_ins()
            if not stand_ins and then is None:
                return self.__wrapped__(*args, **kwargs)
            # A graph can't wait for a comparison.
            lenders = (it._memlane_source.lender for it in stand_ins[:1])
            is_trusted = self._is_trusted or any(map(capture_of, lenders))
            loan = Loan(self.module, stand_ins, is_trusted=is_trusted, may_lease=self._may_lease)
            try:
                loan.begin()
                return (then or Loan.cut_off)(loan, self.__wrapped__(*args, **kwargs))
            except BaseException as error:
                # Its frames would hold the leases for as long as anyone holds it.
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                loan.end()

    def _stand_ins(self) -> list[Weight]:
        found: list[Weight] = []

        def note(tensor: torch.Tensor, _: str) -> torch.Tensor:
            if isinstance(tensor, Weight):
                found.append(tensor)
            return tensor

        # A kernel may take an address at its first call.
        refuse_addresses(self.name, Walk(note).through(self.module))
        return found
