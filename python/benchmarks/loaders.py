"""From opening a safetensors file to its tensors on the GPU, beside InstantTensor and safetensors.

Each loader has run before, and keeps what it can between loads: our store its budget and its ring,
InstantTensor its pinned staging, and PyTorch's allocator its device memory. Closing isn't timed.
"""

import importlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import torch
from harness import Outcome, Settings, Skipped, attempt, beside_the_fastest, describe, note
from safetensors.torch import load_file, save_file
from torch.utils.dlpack import from_dlpack
from weights import Tensors, draw, drop_from_cache, seconds_for, size_of, wait_until

import memlane

SIZE = 4 << 30
MIB = 1 << 20
HIDDEN = 4096
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (1024, HIDDEN),
    "self_attn.v_proj": (1024, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (14336, HIDDEN),
    "mlp.up_proj": (14336, HIDDEN),
    "mlp.down_proj": (HIDDEN, 14336),
}

# It loads a file, and leaves on the stack what must happen once the tensors have been checked.
Loader = Callable[[Path, ExitStack], Tensors]


class Checkpoint:
    """A file of a Llama's layers, the last of which is cut short to give the size."""

    def __init__(self, path: Path, size: int, device: str) -> None:
        self.path, self.device = path, device
        shapes, left = {}, size // 2
        for layer, (part, (rows, *rest)) in ((n, it) for n in count() for it in LAYER.items()):
            if left <= 0:
                break
            shape = (min(rows, math.ceil(left / math.prod(rest))), *rest)
            shapes[f"model.layers.{layer}.{part}.weight"] = shape
            left -= math.prod(shape)
        self.weights = draw(shapes, device)
        save_file({name: it.cpu() for name, it in self.weights.items()}, path, {"format": "pt"})
        with path.open("rb") as file:
            os.fsync(file.fileno())

    def speed(self, load: Loader, is_cold: bool) -> float:
        if is_cold:
            drop_from_cache(self.path)
            # The kernel keeps pages that are mapped.
            if str(self.path.resolve()) in Path("/proc/self/maps").read_text():
                raise RuntimeError(f"a loader still maps {self.path}, so it isn't cold")
        with ExitStack() as afterwards:
            seconds, found = seconds_for(lambda: load(self.path, afterwards), self.device)
            afterwards.callback(found.clear)
            for name, expected in self.weights.items():
                if not torch.equal(found[name], expected):
                    raise RuntimeError(f"{name} was loaded with other bytes")
        return size_of(self.weights) / 1e9 / seconds


def cases(settings: Settings) -> Iterator[Outcome]:
    size = int(SIZE * max(map(settings.scale, settings.wanted)))
    store = memlane.Store(settings.device, device_budget=size + 64 * MIB)
    for case in filter(settings.wants, ("load-warm", "load-cold")):
        # It is in the page cache from its writing, as after a download. Each case has its own,
        # since a peer may keep its mapping of the warm one.
        checkpoint = Checkpoint(settings.dir / f"{case}.safetensors", size, settings.device)
        yield attempt(case, partial(contest, case, settings, checkpoint, partial(ours, store)))
    for fallback in store.stats().fallbacks:
        note(f"the store fell back: {fallback}")


def contest(case: str, settings: Settings, checkpoint: Checkpoint, load: Loader) -> Outcome:
    is_cold, device, trial = case == "load-cold", settings.device, checkpoint
    if is_cold:
        trial = Checkpoint(settings.dir / "trial.safetensors", size_of(trial.weights) // 8, device)
    note(f"in {case}, our first load runs at {trial.speed(load, is_cold):.2f} GB/s")

    finalists = fastest(safetensors_loaders(device), partial(trial.speed, is_cold=is_cold))
    try:
        # The first load of each setting pins its staging.
        loaders = instanttensor_loaders(device, size_of(checkpoint.weights), is_cold)
        instant = fastest(loaders, lambda it: max(trial.speed(it, is_cold) for _ in range(2)))
        missing = "no setting of InstantTensor ran"
    except ImportError as error:
        instant, missing = {}, str(error)

    sides = {
        name: partial(checkpoint.speed, it, is_cold) for name, it in (finalists | instant).items()
    }
    rounds = (2 if settings.quick else 3) if is_cold else (3 if settings.quick else 7)
    row = beside_the_fastest(case, rounds, partial(checkpoint.speed, load, is_cold), sides)
    if instant:
        return row
    return Skipped.with_figure(case, row.ours, f"{missing}; {row.ratio():.2f} times {row.peer}")


def fastest(loaders: dict[str, Loader], speed: Callable[[Loader], float]) -> dict[str, Loader]:
    """The fastest of those that work, if any does."""
    speeds = {}
    for name, load in loaders.items():
        try:
            speeds[name] = speed(load)
        except Exception as error:
            note(f"{name} failed: {describe(error)}")
    return {name: loaders[name] for name in sorted(speeds, key=speeds.__getitem__)[-1:]}


def ours(store: memlane.Store, path: Path, afterwards: ExitStack) -> Tensors:
    def moved() -> int:
        return store.stats().moved["file", "device"]

    def check() -> None:
        wait_until(lambda: store.stats().used["device"] == 0, "the store is empty again")
        # The memory may still have held the bytes of the load before.
        wait_until(lambda: moved() - before == size, "the store has counted the whole file")

    before, buffers = moved(), store.open_checkpoint(path)
    store.prefetch(buffers.values())
    size = sum(it.nbytes for it in buffers.values())
    tensors = {name: from_dlpack(it.read()) for name, it in buffers.items()}
    afterwards.callback(check)
    return tensors


def zeroed_afterwards(tensors: Tensors, afterwards: ExitStack) -> Tensors:
    """The allocator hands the same memory to the next load, which mustn't find its bytes there."""
    for tensor in tensors.values():
        afterwards.callback(tensor.zero_)
    return tensors


def safetensors_loaders(device: str) -> dict[str, Loader]:
    def load(backend: str, path: Path, afterwards: ExitStack) -> Tensors:
        tensors = load_file(path, device, backend=backend)
        # On the CPU, a mapped tensor has been neither read nor copied.
        if device == "cpu":
            tensors = {name: it.clone() for name, it in tensors.items()}
        return zeroed_afterwards(tensors, afterwards)

    name = f"safetensors {version('safetensors')}"
    return {f"{name}, {backend}": partial(load, backend) for backend in ("mmap", "pread")}


def instanttensor_loaders(device: str, size: int, is_cold: bool) -> dict[str, Loader]:
    """Its defaults for each buffered backend, and more cores, a shorter queue or no copy."""
    os.environ.setdefault("INSTANTTENSOR_CACHE_BUFFER", "1")
    library, cores = importlib.import_module("instanttensor"), len(os.sched_getaffinity(0))
    # Direct I/O defaults to a depth of 512, which pins 4 GiB. These depths fill a disk as well.
    cold: list[tuple[str, dict[str, int]]] = [
        ("URING", {"io_depth": 64}),
        ("URING", {"io_depth": 8}),
        ("URING", {"io_depth": 32, "chunk_size": MIB}),
        ("AIO", {"io_depth": 16}),
        ("URING_BUFFERED", {}),
    ]
    warm: list[tuple[str, dict[str, int]]] = [
        ("URING_BUFFERED", {}),
        ("URING_BUFFERED", {"io_depth": 2 * cores, "chunk_size": 4 * MIB}),
        ("URING_BUFFERED", {"io_depth": cores, "chunk_size": 2 * MIB}),
        ("MMAP", {}),
        ("MMAP", {"concurrency": cores, "chunk_size": 4 * MIB}),
        ("MMAP", {"copy": False, "buffer_size": size + 64 * MIB}),
    ]

    def load(options: dict[str, Any], path: Path, afterwards: ExitStack) -> Tensors:
        gpu = torch.device(device, 0)
        file = afterwards.enter_context(library.safe_open(str(path), "pt", gpu, **options))
        return zeroed_afterwards(dict(file.tensors()), afterwards)

    loaders: dict[str, Loader] = {}
    for backend, options in cold if is_cold else warm:
        words = [f"InstantTensor {version('instanttensor')}", backend]
        name = ", ".join(words + [f"{key}={value}" for key, value in options.items()])
        loaders[name] = partial(load, {"backend": library.Backend[backend], **options})
    return loaders
