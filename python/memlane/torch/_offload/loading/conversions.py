"""Runs the renamings and conversions of `transformers` for a model that has been built already."""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..progress import with_progress
from ..slots import is_plain
from .lazy import Lazy
from .load import Load
from .transformers import intercept


@dataclass
class Converted:
    """The result of converting a checkpoint with `transformers`."""

    targets: dict[str, str] = field(default_factory=dict)
    """Each key's name in the model, which may not exist there. A split key has its first name."""
    renamed: set[str] = field(default_factory=set)
    """The keys that were at most renamed, with no conversion applied."""
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    """The converted tensors by name, even those that match no name and shape in the model."""
    failures: dict[str, str] = field(default_factory=dict)
    """The cause, for each name whose conversion failed."""
    used: list[Any] = field(default_factory=list)
    """The conversions that `save_pretrained` has to reverse."""


def convert(
    load: Load, twin: Any, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype
) -> Converted:
    """Converts `tensors` for `twin`, a meta-device copy of the model that can't be reused."""
    modeling = importlib.import_module("transformers.modeling_utils")
    loading = importlib.import_module("transformers.core_model_loading")
    found, sizes = Converted(), {name: it.nbytes for name, it in twin.state_dict().items()}
    parameters = dict(twin.named_parameters())

    def rename(_: Load, theirs: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
        name, pattern = theirs(key, *args, **kwargs)
        found.targets[key] = name
        (found.renamed.add if pattern is None else found.renamed.discard)(key)
        return name, pattern

    def keep(_: Load, __: Any, model: Any, name: str, value: torch.Tensor, *___: Any) -> None:
        if not isinstance(value, Lazy) and is_plain(value) and name in parameters:
            value = Lazy.of_tensor(load.store, value, name)
        found.values[name] = value

    def show(_: Load, __: Any, items: Any, **___: Any) -> Any:
        return with_progress(list(items), "Loading", lambda it: sizes[it[0]])

    intercept(load)
    load.replace(loading, "rename_source_key", rename)
    load.replace(loading, "set_param_for_module", keep)
    load.replace(loading, "tqdm", show)
    settings = modeling.LoadStateDictConfig(
        dtype=dtype,
        dtype_plan=twin._get_dtype_plan(dtype),
        weight_mapping=modeling.get_model_conversion_mapping(twin),
    )
    report, _ = loading.convert_and_load_state_dict_in_model(twin, dict(tensors), settings)
    for name, trace in report.conversion_errors.items():
        # The library has put the exception's text between a traceback and a line of its own.
        found.failures[name] = trace.strip().splitlines()[-2:][0]
    found.used = twin._weight_conversions
    _initialise(twin, found.values)
    return found


def _initialise(twin: Any, values: dict[str, torch.Tensor]) -> None:
    """Runs the model's initialiser, as the library does after a load. Some change loaded values."""
    tables = {}
    for prefix, module in twin.named_modules():
        vars(module).pop("_is_hf_initialized", None)
        for table in (module._parameters, module._buffers):
            for last, old in table.items():
                name = f"{prefix}.{last}".lstrip(".")
                if old is not None and name in values and values[name].shape == old.shape:
                    new, tables[name] = values[name], (table, last)
                    is_parameter = table is module._parameters
                    table[last] = torch.nn.Parameter(new, False) if is_parameter else new
                if old is not None:
                    table[last]._is_hf_initialized = True
    # The initialiser may look for a layer that the user has replaced.
    with torch.random.fork_rng(devices=[]), contextlib.suppress(AttributeError):
        twin.initialize_weights()
    values.update({name: table[last].detach() for name, (table, last) in tables.items()})
