"""Lends a quantized module ordinary tensors while its `forward` runs.

Its kernels can then use raw pointers. Tensors that it writes or replaces go back to the store.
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

# These packages' layers write only by assignment or with PyTorch's operations. We can detect both.
_TRUSTED = frozenset({"torch", "torchao", "bitsandbytes", "transformers", "diffusers", "memlane"})


def has_weights_within(module: torch.nn.Module) -> bool:
    """Whether a submodule has weights.

    Such a module is lent copies, because its leases would leave no room for its submodules' leases.
    """
    return any(it._parameters or is_quantized(it) for it in module.modules() if it is not module)


def refuse_addresses(name: str, walk: Walk) -> None:
    if walk.addresses:
        where = f"{name}.{walk.addresses[0]}".lstrip(".")
        raise UnsupportedError(
            f"{where} looks like an address that a quantizer's kernel keeps, and offloaded weights "
            "move; load the model with a kernel that takes its tensors at each call"
        )


def _refuse_cpu_layout(name: str, module: torch.nn.Module) -> None:
    """Refuses a weight that bitsandbytes repacked for the CPU, which its GPU kernels misread."""
    state = getattr(module._parameters.get("weight"), "quant_state", None)
    if getattr(state, "packing_format_for_cpu", False):
        raise UnsupportedError(
            f"bitsandbytes has repacked {name or 'the layer'} for this CPU, so it can't run on a "
            "GPU; load the model again"
        )


class Lending:
    """Manages one model's quantized modules. It is created before any weight is replaced."""

    def __init__(
        self, model: torch.nn.Module, holders: list[torch.nn.Module], lender: Lender
    ) -> None:
        """`holders` are the quantized modules, and any other modules that are tied to them."""
        # All modules use one lock, since they may share state.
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
        """Gives the modules ordinary tensors again, on `device` or on their original devices."""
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
    """Replaces a quantized module's `forward`.

    Hooks would miss a direct call of `forward`, and the end of a call that Ctrl-C interrupts.
    """

    def __init__(
        self, name: str, module: torch.nn.Module, lock: threading.RLock, device: torch.device
    ) -> None:
        self.name, self.module, self._lock, self._device = name, module, lock, device
        self.__wrapped__ = module.forward
        self._before = vars(module).get("forward")
        self._is_over = False
        self.is_exposed = False
        """Whether all the module's tensors are ordinary ones that stay on the device."""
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
        # If another library has since wrapped this object, it stays in place and only forwards
        # calls.
        self._is_over = True
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            if self._before is not None:
                vars(self.module)["forward"] = self._before

    def __reduce__(self) -> Any:
        """Pickles as the original `forward`, since a copy of the module has ordinary tensors."""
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
        """Runs the call under autograd, or returns `NotImplemented` if nothing needs a gradient."""
        has_input = any(it.requires_grad for it in tensors((args, kwargs)))
        if has_input and type(self.module).__module__.startswith("bitsandbytes."):
            # Its forward and backward kernels are all PyTorch operators, which accept stand-ins.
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
            # Checking for writes waits for a comparison, which a graph capture can't do.
            lenders = (it._memlane_source.lender for it in stand_ins[:1])
            is_trusted = self._is_trusted or any(map(capture_of, lenders))
            loan = Loan(self.module, stand_ins, is_trusted=is_trusted, may_lease=self._may_lease)
            try:
                loan.begin()
                return (then or Loan.cut_off)(loan, self.__wrapped__(*args, **kwargs))
            except BaseException as error:
                # The traceback's frames would keep the leases for as long as the error lives.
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

        # Check on every call, since a kernel may store a pointer when it first runs.
        refuse_addresses(self.name, Walk(note).through(self.module))
        return found
