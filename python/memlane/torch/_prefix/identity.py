"""What tells one model's keys and values from another's.

It is worked out for every prompt, since PyTorch counts no write that goes through `.data`, and that
is how adapters are merged and many trainers send their weights.
"""

import functools
import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..._native import fingerprints
from .._devices import current_stream
from .._offload.calling import is_stand_in
from .._offload.reading import read_elements
from .._offload.source import Source, View
from . import bypass

# A weight is fingerprinted in parts, so that an offloaded one needs little memory for it.
_PART = 256 << 20
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SCALARS = frozenset({bool, int, float, str})
# PEFT's layers say in these which adapters run.
_PRIVATE_SETTINGS = frozenset({"_active_adapter", "_disable_adapters"})
# These differ between two loads of one model.
_INCIDENTAL = frozenset({"name_or_path", "_name_or_path", "architectures"})

_Range = tuple[int, int]


class Identity(NamedTuple):
    structure: str
    """A digest of the code that runs, its settings, and the types and shapes of the weights."""
    weights: str
    """A digest of their bytes."""

    def digest(self) -> str:
        return _digest(tuple(self))


@contextmanager
def identifying(
    model: Any, named: Mapping[str, torch.nn.Module], *, ignore_hooks: bool
) -> Iterator[Callable[[], Identity]]:
    """Gives a function for the identity, while another thread has the weights fingerprinted.

    `named` are the model's modules. Both raise `Bypass` for a model that has no such identity.
    """
    config = model.config.to_dict()
    bypass.check_model(model, config)
    modules = [(path, it, _contents_of(it)) for path, it in named.items()]
    tensors = [it for *_, contents in modules for _, it in contents if isinstance(it, torch.Tensor)]
    layouts = list(map(_describe, tensors))

    def identify() -> Identity:
        bypass.check_modules(list(named.values()), ignore_hooks=ignore_hooks)
        structure = [*_settings_of(model, config), layouts]
        for path, module, contents in modules:
            structure += path, type(module).__qualname__
            for name, value in contents:
                if type(value) in _SCALARS:
                    structure += name, value
                elif isinstance(value, torch.Tensor):
                    structure.append(name)
                elif value is not None and _is_setting(value):
                    structure += name, value
        return Identity(_digest(structure), _digest(of_weights.result()))

    def run() -> None:
        try:
            of_weights.set_result(take())
        except Exception as error:
            of_weights.set_exception(error)

    # An executor would refuse a thread that generates after the main one has ended.
    take, of_weights = _fingerprinting(tensors), Future[list[list[int]]]()
    thread = threading.Thread(target=run, name="memlane-fingerprints")
    thread.start()
    try:
        yield identify
    finally:
        thread.join()


def _settings_of(model: Any, config: dict[str, Any]) -> list[object]:
    import transformers

    device = model.device.type
    return [
        json.dumps(_without_incidentals(config), sort_keys=True, default=str),
        model.config._attn_implementation,
        getattr(model.config, "_experts_implementation", None),
        transformers.__version__,
        device,
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
    ]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _without_incidentals(config: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(name): _without_incidentals(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _INCIDENTAL
    }


def _contents_of(module: torch.nn.Module) -> list[tuple[str, Any]]:
    own = vars(module)
    attributes = [(it, own[it]) for it in _names_that_count(tuple(own))]
    return [*own["_parameters"].items(), *own["_buffers"].items(), *attributes]


@functools.lru_cache(1024)
def _names_that_count(names: tuple[str, ...]) -> list[str]:
    return [
        it for it in names if (it[0] != "_" and it not in _INCIDENTAL) or it in _PRIVATE_SETTINGS
    ]


def _is_setting(value: Any) -> bool:
    """Whether its `repr` says all of it, and is the same in every process."""
    kind = type(value)
    if kind is dict:
        return all(map(_is_setting, value.items()))
    return kind in _SCALARS or (kind in (list, tuple) and all(map(_is_setting, value)))


def _describe(tensor: Any) -> tuple[object, ...]:
    if is_stand_in(tensor):
        view = tensor._memlane_view
        return view.dtype, tuple(view.shape), tuple(view.strides), view.offset
    if type(tensor) not in _PLAIN_TENSORS or tensor.layout != torch.strided or tensor.is_quantized:
        raise bypass.Bypass(f"the model has a weight of a special kind, {type(tensor).__name__}")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise bypass.Bypass(f"the model has a weight on the device {tensor.device}")
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), 0


def _fingerprinting(tensors: list[Any]) -> Callable[[], list[list[int]]]:
    """A call for any thread, which gives those of each tensor's parts.

    An offloaded one has the resident one's.
    """
    found: list[list[int]] = [[] for _ in tensors]
    # By device and range, the places in `found` of the tensors that lie there.
    wanted: dict[torch.device, dict[_Range, list[int]]] = defaultdict(lambda: defaultdict(list))
    # Another thread may conceal an offloaded weight that is on the device now.
    kept = []
    for place, tensor in enumerate(tensors):
        if is_stand_in(tensor):
            source = tensor._memlane_source
            if (tensor := source.elements()) is None:
                found[place] = _of_stored(source)
                continue
        kept.append(tensor.untyped_storage())
        length = tensor.nbytes if tensor.is_contiguous() else View.of(tensor).span * tensor.itemsize
        wanted[tensor.device][tensor.data_ptr(), length].append(place)
    streams = {it: current_stream(it) for it in wanted}

    def take() -> list[list[int]]:
        for device, ranges in wanted.items():
            parts = {it: _parts_of(*it) for it in ranges}
            in_a_row = [part for it in parts.values() for part in it]
            results = iter(fingerprints(in_a_row, str(device), streams[device]))
            for whole, places in ranges.items():
                of_whole = [next(results) for _ in parts[whole]]
                for place in places:
                    found[place] = of_whole
        kept.clear()
        return found

    return take


def _parts_of(start: int, length: int) -> list[_Range]:
    return [(start + at, min(_PART, length - at)) for at in range(0, length, _PART)]


def _of_stored(source: Source) -> list[int]:
    """The store sees every write to these bytes, so they are read only after one."""
    if source.fingerprints is not None and source.buffer is not None:
        return source.fingerprints
    found, size = [], source.dtype.itemsize
    for start, length in _parts_of(0, source.nbytes):
        part = read_elements(source, start // size, length // size)
        found += fingerprints([(part.data_ptr(), length)], "cpu", None)
    source.fingerprints = found
    return found
