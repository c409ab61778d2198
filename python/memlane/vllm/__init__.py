"""memlane for vLLM: the KV tier `MemlaneTier`, and the load format `memlane`.

Importing this module doesn't import vLLM. Asking it for a class checks vLLM's version first.
"""

import logging
from typing import TYPE_CHECKING, Any

from .._engines import check_version
from .._errors import UnsupportedError

if TYPE_CHECKING:
    from ._loader import MemlaneLoader
    from ._tier import MemlaneTier

__all__ = ["MemlaneLoader", "MemlaneTier", "register"]


def __getattr__(name: str) -> Any:
    if name == "MemlaneTier":
        check_version("vllm")
        from ._tier import MemlaneTier

        return MemlaneTier
    if name == "MemlaneLoader":
        check_version("vllm")
        from ._loader import MemlaneLoader

        return MemlaneLoader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def register() -> None:
    """Adds the load format. Every process of any vLLM calls this, so it never raises."""
    try:
        from vllm.model_executor.model_loader import register_model_loader

        register_model_loader("memlane")(_loader())
    except Exception as error:
        logging.getLogger(__name__).warning("The load format memlane isn't available: %r", error)


def _loader() -> Any:
    """The loader's class, or for another version of vLLM one that says why it can't be used."""
    try:
        return __getattr__("MemlaneLoader")
    except UnsupportedError:
        from vllm.model_executor.model_loader.base_loader import BaseModelLoader

        def refuse(*_arguments: object, **_options: object) -> None:
            check_version("vllm")

        return type("UnsupportedLoader", (BaseModelLoader,), {"__new__": refuse})
