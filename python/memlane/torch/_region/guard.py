"""Puts a region to sleep and wakes it, and keeps its models from being used in between."""

import threading
from collections import OrderedDict
from typing import Any

import torch
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from ... import _native
from ..._errors import Error, InvalidError
from .contents import Contents, Span
from .reload import Reload
from .seal import Seal


class Tracker:
    """Tracks a region's state.

    Modules carry its hooks only while they can't run, since hooks disable PyTorch's fast paths.
    """

    def __init__(self, memory: _native.Region, device: torch.device) -> None:
        self._memory = memory
        self.contents = Contents(memory)
        self._seal, self._reload = Seal(memory, device), Reload(self.contents)
        self._if_lowered = self._reload
        """The parameters that will need reloading if the sleeping region is discarded."""
        self._unsaved: list[Span] = []
        self._is_sealed = False
        self._lock = threading.RLock()
        self._key = RemovableHandle(OrderedDict()).id

    @property
    def asleep(self) -> bool:
        """Whether the region is asleep.

        This also unseals the tensors after a wake that finished in the background, after Ctrl-C.
        """
        if self._memory.asleep:
            return True
        if not self._is_sealed:
            return False
        with self._lock, torch._C.DisableTorchFunction():
            is_asleep = self._memory.asleep
            if self._is_sealed and not is_asleep:
                self._open()
            return is_asleep

    def sleep(self, to: str) -> None:
        with self._lock, torch._C.DisableTorchFunction():
            is_awake, tensors, reload = not self.asleep, [], self._reload
            if is_awake:
                self.contents.search()
                tensors, self._unsaved = self.contents.tensors(), self.contents.unsaved()
                # Its parameters can't be looked at once they are sealed.
                self._if_lowered = reload.after_discard(is_awake=False)
            if to == "discard":
                reload = reload.after_discard(is_awake=True) if is_awake else self._if_lowered
            has_begun = True
            try:
                self._memory.sleep(to, self._unsaved)
            except (Error, TypeError):
                has_begun = is_awake and self._memory.asleep
                raise
            finally:
                # After Ctrl-C too, since the sleep goes on.
                if has_begun:
                    self._reload = reload
                    if to == "discard":
                        self._if_lowered = reload
                    if is_awake:
                        self._close(tensors)

    def wake(self) -> None:
        self._memory.wake()
        _ = self.asleep

    def check_call(self, module: Module) -> None:
        with self._lock, torch._C.DisableTorchFunction():
            if missing := self._reload.missing(module):
                names = ", ".join(missing[:3])
                more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
                raise InvalidError(
                    f"the region was discarded, and this {type(module).__name__} still has zeros "
                    f"for {names}{more}; load its weights first, as with load_state_dict()"
                )
            self._reload.settle(module)
            for part in module.modules():
                part._forward_pre_hooks.pop(self._key, None)

    def _close(self, tensors: list[torch.Tensor]) -> None:
        self._is_sealed = True
        call, access = Guard(self, is_call=True), Guard(self)
        for module in self.contents.modules():
            module._forward_pre_hooks[self._key] = call
            module._forward_pre_hooks.move_to_end(self._key, last=False)  # type: ignore[attr-defined]
            module._state_dict_pre_hooks[self._key] = access
            module._load_state_dict_pre_hooks[self._key] = access
        self._seal.close(list(self.contents.storages), tensors)

    def _open(self) -> None:
        self._seal.open()
        for module in self.contents.modules():
            if not self._reload.is_owed_by(module):
                module._forward_pre_hooks.pop(self._key, None)
            module._state_dict_pre_hooks.pop(self._key, None)
            module._load_state_dict_pre_hooks.pop(self._key, None)
        self._is_sealed = False


class Guard:
    """A module's hook, which raises if its region sleeps or its weights were discarded."""

    def __init__(self, tracker: Tracker | None = None, *, is_call: bool = False) -> None:
        self._tracker, self._is_call = tracker, is_call

    def __call__(self, module: Any, *_arguments: object) -> None:
        # The checks would split a compiled graph at every module.
        if torch.compiler.is_compiling():
            return
        if self._tracker is None:
            if isinstance(module, Module):
                hooks = module._forward_pre_hooks
                for key in [key for key, hook in hooks.items() if hook is self]:
                    del hooks[key]
        elif self._tracker.asleep:
            raise InvalidError("the model's region is asleep; call wake() first")
        elif self._is_call:
            self._tracker.check_call(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has tensors of its own, and sheds the hook at its first call."""
        return Guard, ()
