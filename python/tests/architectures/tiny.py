"""Builds an architecture's tiny model, and runs it."""

from collections.abc import Mapping

import torch
import transformers

from .catalogue import classes_of
from .inputs import candidates
from .shrinking import settings_of

_MOST_PARAMETERS = 8_000_000
_CPU = torch.device("cpu")


class Unbuildable(Exception):
    """The library's own resident model fails, with every setting and input that was tried."""


def build(name, folder):
    """Saves a model in fp32, with every parameter random. Gives it, and inputs that it runs on."""
    failures = []
    try:
        for config_class, settings in settings_of(name):
            for class_name in classes_of(name):
                try:
                    kind = getattr(transformers, class_name)
                    model = _random(kind, config_class.from_dict(settings))
                    inputs = _inputs_of(model)
                    model.save_pretrained(folder)
                    # The library can't load all that it saves.
                    loaded = kind.from_pretrained(folder)
                    outputs_of(loaded, inputs, _CPU, torch.float32)
                    return model, inputs
                except Exception as error:
                    failures.append(error)
    except Exception as error:
        failures.append(error)
    raise Unbuildable(f"{type(failures[0]).__name__}: {failures[0]}"[:300]) from failures[0]


def _random(kind, config):
    count = 0

    def limit(module, name, parameter):
        # Before the memory is touched, and before the rest is built.
        nonlocal count
        count += 0 if parameter is None else parameter.numel()
        if count > _MOST_PARAMETERS:
            raise MemoryError(f"isn't tiny, at {type(module).__name__}{tuple(parameter.shape)}")

    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(limit):
        model = kind._from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in (it for it in model.parameters() if it.is_floating_point()):
            # Noise on top, since many parameters start as all zeros or ones.
            noise = torch.randn_like(parameter) / (2 * max(parameter.shape[1:].numel(), 25) ** 0.5)
            parameter.nan_to_num_().clamp_(-4, 4).add_(noise)
    return model


def _inputs_of(model):
    failures = []
    for inputs in candidates(_runnable(model)):
        try:
            outputs = outputs_of(model, inputs, _CPU, torch.float32)
        except Exception as error:
            failures.append(error)
            continue
        if outputs and not any(it.isnan().any() for it in outputs.values()):
            return inputs
        failures.append(ValueError("gives no numbers"))
    raise failures[0] if failures else ValueError("takes no input that is known here")


def outputs_of(model, inputs, device, dtype, with_graph=False):
    """Every tensor of the output, by its path."""
    inputs = {
        name: it.to(device, dtype if it.is_floating_point() else it.dtype, copy=True)
        for name, it in inputs.items()
    }
    # Some models draw masks or noise even in evaluation mode.
    torch.manual_seed(4)
    with torch.set_grad_enabled(with_graph):
        return dict(_tensors("output", _runnable(model)(**inputs)))


def _runnable(model):
    """A model that can only generate is tried by its first part."""
    return next(it for it in model.modules() if type(it).forward is not torch.nn.Module.forward)


def _tensors(path, value):
    if isinstance(value, torch.Tensor):
        yield path, value.to("cpu", copy=True)
    elif isinstance(value, Mapping | list | tuple):
        for key, it in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{path}.{key}", it)
