"""Shrinks a default device budget when PyTorch needs memory, and grows it again afterwards."""

import functools
import logging

import torch

from ..._native import Elastic, Store, guard_allocations
from .budgets import Needs
from .source import Lender

# Emptying PyTorch's cache waits for every kernel, which isn't worth it for less than this.
_WORTH_EMPTYING = 64 << 20


def elastic_budget(store: Store, device: torch.device) -> Elastic:
    return Elastic(store, is_guarded=bool(guarded_calls(device)))


def take_spare(elastic: Elastic, device: torch.device, needs: Needs) -> None:
    """Takes as much of what is free now as the model can use."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elastic.set_range(needs.at_once, needs.stored)
    if needs.at_once < needs.largest <= elastic.budget // 2:
        # An operation that takes all of a table would need as much for its copy.
        elastic.set_range(needs.largest, needs.stored)


def guarded_calls(device: torch.device) -> list[str]:
    """Redirects PyTorch's allocations to make room first, and returns the redirected functions."""
    if device.type != "cuda":
        return []
    calls = []
    if torch.cuda.get_allocator_backend() == "native":
        # The loader binds a function at its first call, so allocate once before searching for it.
        tensor = torch.empty(1, device=device)
        library = "libc10_hip.so" if torch.version.hip else "libc10_cuda.so"
        calls = guard_allocations(library, str(device))
        is_mapped = any(it.get("is_expandable") for it in torch.cuda.memory_snapshot())
        if is_mapped and not any(it.endswith("MemCreate") for it in calls):
            calls = []
        del tensor
    if not calls:
        _warn_of_no_guard()
    return calls


@functools.cache
def _warn_of_no_guard() -> None:
    logging.getLogger("memlane").warning(
        "PyTorch's allocations can't be seen beforehand, so a default `device_budget` gives way "
        "only between passes; it leaves an eighth of the GPU free for activations"
    )


def begin_pass(lender: Lender) -> None:
    elastic, device = lender.limit, lender.device
    if isinstance(elastic, int):
        return
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        elastic.begin_pass(functools.partial(_empty_cache, device))


def _empty_cache(device: torch.device) -> None:
    if device.type == "cuda" and (
        torch.cuda.get_allocator_backend() != "native"
        or torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        >= _WORTH_EMPTYING
    ):
        torch.cuda.empty_cache()
