"""memlane for PyTorch."""

from ._leases import read, write
from ._offload import Offload, offload
from ._region import Region, RegionStats

__all__ = ["Offload", "Region", "RegionStats", "offload", "read", "write"]
