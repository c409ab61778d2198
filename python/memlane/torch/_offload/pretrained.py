"""Loads a model with its library's own loader, straight into an offload."""

import importlib.util
import sys
from os import PathLike
from typing import Any

import torch

from ..._errors import InvalidError
from ..._stats import Coding
from .._devices import DeviceLike, resolve
from .handle import adopt
from .loading import diffusers, gguf, transformers
from .loading.load import Load
from .loading.scales import refuse_unscaled
from .parts import parts_of
from .settings import Settings


def from_pretrained(
    kind: Any,
    name: str | PathLike[str],
    /,
    *args: Any,
    device_budget: float | str | None = None,
    host_budget: float | str | None = None,
    spill_dir: str | PathLike[str] | None = None,
    device: DeviceLike | None = None,
    coding: Coding = "auto",
    **options: Any,
) -> Any:
    """Loads a model as `kind.from_pretrained(name, ...)` does, and returns it offloaded.

    The whole model is never in memory at once.

    Args:
        kind: A class of `transformers` or `diffusers`, such as `AutoModelForCausalLM`.
        name: A model's name on the hub, its folder, or a GGUF file.
        device_budget, host_budget, spill_dir, device, coding: As for `offload`.
        args, options: Passed to the class's own loader, such as `dtype`, `revision` and `variant`.

    `handle(model)` returns the model's `Offload`.
    """
    if not callable(getattr(kind, "from_pretrained", None)):
        raise InvalidError(f"the first argument must be a class with `from_pretrained`: {kind!r}")
    device = _device_of(device, options.pop("device_map", None))
    # It would have files read whole. We map none either way.
    options.pop("disable_mmap", None)
    settings = Settings(device, device_budget, host_budget, spill_dir, coding)
    store = settings.store()
    load = Load(store, device)
    with load.running():
        _intercept(load)
        if gguf.is_gguf(name):
            loaded = gguf.load_file(kind, name, *args, **options)
        else:
            loaded = kind.from_pretrained(name, *args, **options)
    # With `output_loading_info`, the report comes after the model.
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    refuse_unscaled(list(parts_of(model).values()), load.keys)
    adopt(model, settings, store)
    return loaded


def _intercept(load: Load) -> None:
    has_diffusers = "diffusers" in sys.modules
    if has_diffusers:
        diffusers.intercept(load)
    # A pipeline imports it only for its text encoders.
    if "transformers" in sys.modules or (
        has_diffusers and importlib.util.find_spec("transformers")
    ):
        transformers.intercept(load)


def _device_of(device: DeviceLike | None, device_map: Any) -> torch.device:
    """A `device_map` that leaves the choice to us, or names one device, stands for `device`."""
    if device_map in (None, "auto", "balanced", "balanced_low_0", "sequential"):
        return resolve(device)
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    if "disk" not in places:
        devices = {resolve(it) for it in (*places, *([] if device is None else [device]))}
        if len(devices) == 1:
            return devices.pop()
    raise InvalidError(
        f"an offloaded model runs on one device, and `device_map` is {device_map!r}; leave it out, "
        "and pass `device` and `device_budget`"
    )
