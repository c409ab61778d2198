"""memlane for PyTorch. Importing it registers the `torch.distributed` backend `memlane`."""

from . import _distributed as _distributed
from ._channels import recv, send
from ._leases import read, write
from ._offload import (
    Activations,
    Offload,
    OptimizerOffload,
    from_pretrained,
    offload,
    offload_activations,
    offload_optimizer,
)
from ._offload.handle import handle
from ._prefix import PrefixCache, PrefixStats, cache_prefixes
from ._region import Region, RegionStats

__all__ = [
    "Activations",
    "Offload",
    "OptimizerOffload",
    "PrefixCache",
    "PrefixStats",
    "Region",
    "RegionStats",
    "cache_prefixes",
    "from_pretrained",
    "handle",
    "offload",
    "offload_activations",
    "offload_optimizer",
    "read",
    "recv",
    "send",
    "write",
]
