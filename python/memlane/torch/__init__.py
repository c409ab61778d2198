"""memlane for PyTorch. Importing it registers the `torch.distributed` backend `memlane`."""

from . import _distributed as _distributed
from ._channels import recv, send
from ._leases import read, write
from ._offload import Offload, from_pretrained, offload
from ._offload.handle import handle
from ._region import Region, RegionStats

__all__ = [
    "Offload",
    "Region",
    "RegionStats",
    "from_pretrained",
    "handle",
    "offload",
    "read",
    "recv",
    "send",
    "write",
]
