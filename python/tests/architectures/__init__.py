"""A tiny model, and inputs for it, of any architecture of the installed `transformers`."""

from .catalogue import NAMES, is_mixture
from .tiny import Unbuildable, build, outputs_of

__all__ = ["NAMES", "Unbuildable", "build", "is_mixture", "outputs_of"]
