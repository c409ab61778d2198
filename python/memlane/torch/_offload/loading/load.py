"""One run of a library's loader, and the replacement of the functions through which it reads."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from ...._native import Buffer, Store
from ..slots import is_plain
from .lazy import Lazy
from .quantizers import put_away_parts

# A file's tensors, and its metadata.
Opened = tuple[dict[str, Lazy], dict[str, Any]]

_CURRENT: ContextVar[Load | None] = ContextVar("load", default=None)
# Loads run one at a time, since overlapping replacements could be undone in the wrong order.
_TURN = threading.RLock()


class Load:
    """One run of a loader. Calls to the libraries from other threads are unaffected by it."""

    def __init__(self, store: Store, device: torch.device) -> None:
        self.store, self.device = store, device
        """The device on which the model will run."""
        self.keys: dict[str, str] = {}
        """The file of each tensor that the loader was given."""
        self._undo = ExitStack()

    @contextmanager
    def running(self) -> Iterator[None]:
        with _TURN, self._undo, torch.inference_mode(False):
            self._undo.callback(_CURRENT.reset, _CURRENT.set(self))
            yield

    def join(self) -> None:
        """Makes this thread use the load's replacements. The thread must end with the load."""
        _CURRENT.set(self)

    def enter(self, context: AbstractContextManager[None]) -> None:
        """Enters `context`, and exits it when the load ends."""
        self._undo.enter_context(context)

    def replace(self, owner: Any, name: str, ours: Callable[..., Any]) -> None:
        """Until the load ends, `owner.name(...)` calls `ours(load, theirs, ...)`.

        The function is also replaced in the modules of the same package that have imported it.
        """
        theirs = getattr(owner, name)

        @functools.wraps(theirs, updated=())
        def either(*args: Any, **kwargs: Any) -> Any:
            load = _CURRENT.get()
            return theirs(*args, **kwargs) if load is None else ours(load, theirs, *args, **kwargs)

        is_own = getattr(theirs, "__module__", None) == owner.__name__
        others = _modules_of(owner.__name__.partition(".")[0], len(sys.modules)) if is_own else []
        for holder in (owner, *others):
            if holder is not None and vars(holder).get(name) is theirs:
                setattr(holder, name, either)
                self._undo.callback(setattr, holder, name, theirs)

    def open(self, path: str | os.PathLike[str], variant: str | None = None) -> Opened:
        buffers = self.store.open_checkpoint(path, variant=variant).state_dict()
        made: dict[Buffer, Lazy] = {}
        for key, buffer in buffers.items():
            self.keys[key] = os.fspath(path)
            if buffer not in made:
                made[buffer] = Lazy.of_file(self.store, buffer, key)
        return {key: made[it].detach() for key, it in buffers.items()}, buffers.metadata  # type: ignore[misc]

    def put_away(self, module: torch.nn.Module, name: str, full_name: str) -> None:
        """Moves a parameter that the loader computed to the store's host memory or spill files."""
        put_away_parts(self, module, full_name.rpartition(".")[0])
        old = module._parameters.get(name)
        if old is None or isinstance(old, Lazy) or old.is_meta or not is_plain(old):
            return
        new = torch.nn.Parameter(Lazy.of_tensor(self.store, old, full_name), old.requires_grad)
        vars(new).update(vars(old))
        module._parameters[name] = new


@functools.lru_cache(maxsize=4)
def _modules_of(package: str, count: int) -> list[Any]:
    """Lists a package's imported modules. `count` is `len(sys.modules)`, and keys the cache."""
    return [it for key, it in sys.modules.copy().items() if key.startswith(f"{package}.")]


def skip(*_: Any, **__: Any) -> None:
    """Takes the place of a function that reserves the whole model's memory."""
