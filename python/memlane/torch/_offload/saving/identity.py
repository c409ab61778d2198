"""Answers the libraries that compare addresses to find tied weights.

A stand-in has no address, and any other caller is told so: it might read from there.
"""

import sys
from typing import NamedTuple

from ..source import Source

_LIBRARIES = frozenset({"accelerate", "huggingface_hub", "safetensors", "transformers"})
_SEEKERS = frozenset(
    """storage_ptr storage_size get_torch_storage_size id_tensor_storage _end_ptr _find_disjoint
    _find_identical _filter_shared_not_shared _is_complete""".split()  # noqa: SIM905
)


def is_seeking_ties() -> bool:
    """Whether the caller's caller is one of those functions."""
    frame = sys._getframe(2)
    library = frame.f_globals.get("__name__", "").partition(".")[0]
    return frame.f_code.co_name in _SEEKERS and library in _LIBRARIES


class Identity(NamedTuple):
    """What they get in place of a storage."""

    source: Source

    def data_ptr(self) -> int:
        """It lies beyond all memory, and far from any other source's."""
        return id(self.source) << 64

    def nbytes(self) -> int:
        return self.source.nbytes
