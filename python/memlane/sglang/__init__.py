"""memlane for SGLang: the storage backend `MemlaneStorage`.

Importing this module doesn't import SGLang. Asking it for the class checks SGLang's version first.
"""

from typing import TYPE_CHECKING, Any

from .._engines import check_version

if TYPE_CHECKING:
    from ._storage import MemlaneStorage

__all__ = ["MemlaneStorage"]


def __getattr__(name: str) -> Any:
    if name == "MemlaneStorage":
        check_version("sglang")
        from ._storage import MemlaneStorage

        return MemlaneStorage
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
