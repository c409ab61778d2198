"""Runs and trains a model under a budget that is smaller than its weights."""

from .handle import Offload, offload
from .pretrained import from_pretrained
from .training.activations import Activations, offload_activations
from .training.optimizer import OptimizerOffload, offload_optimizer

__all__ = [
    "Activations",
    "Offload",
    "OptimizerOffload",
    "from_pretrained",
    "offload",
    "offload_activations",
    "offload_optimizer",
]
