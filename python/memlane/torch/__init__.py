"""memlane for PyTorch."""

from ._leases import read, write
from ._offload import Offload, offload

__all__ = ["Offload", "offload", "read", "write"]
