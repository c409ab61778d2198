"""Works out the calls that need none of a weight's bytes: views, and moves that change nothing."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .._arguments import mapped, tensors
from .source import Source, View

# Some of them copy, where the strides allow no view.
VIEWS = frozenset(
    """view reshape flatten unflatten ravel contiguous t T mT H mH transpose swapaxes swapdims
    permute movedim squeeze unsqueeze select narrow slice chunk split split_with_sizes unbind expand
    as_strided diagonal alias __getitem__""".split()  # noqa: SIM905
)
RESHAPES_IN_PLACE = frozenset(
    """t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ resize_
    resize_as_""".split()  # noqa: SIM905
)
CONVERSIONS = frozenset({"to", "type_as", "cpu", "cuda", "float", "half", "bfloat16", "double"})


def plain_index(index: Any) -> tuple[Any, ...] | None:
    """The index with numbers for its tensors of no dimension, or `None` if it makes a copy."""
    items = index if isinstance(index, tuple) else (index,)
    if all(_is_number(it) or it is None or it is ... or type(it) is slice for it in items):
        return tuple(int(it) if _is_number(it) else it for it in items)
    return None


def _is_number(item: Any) -> bool:
    if type(item) is torch.Tensor:
        return item.dim() == 0 and item.dtype in (torch.int64, torch.int32)
    return type(item) is int


def on_meta(source: Source, view: View, requires_grad: bool) -> torch.Tensor:
    # A parameter is no inference tensor, and its views' `requires_grad` goes by that.
    with torch.inference_mode(False):
        return view.within(source.on_meta()).requires_grad_(requires_grad)


@functools.lru_cache(maxsize=256)
def transposed(view: View, dims: tuple[int, ...], modes: tuple[bool, ...]) -> tuple[View, bool]:
    """Its transpose, and whether that requires a gradient. The first mode is whether it does."""
    with torch.inference_mode(False):
        flat = torch.empty(view.offset + view.span, dtype=view.dtype, device="meta")
        like = view.within(flat).requires_grad_(modes[0])
    result = like.transpose(*dims)
    return View.of(result), result.requires_grad


def viewed(func: Any, name: str, like: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's result with `like` as its first argument, or `None` unless that views it."""
    rest = args[1:]
    if name == "__getitem__":
        if (index := plain_index(rest[0])) is None:
            return None
        rest = (index,)
    elif tensors((rest, kwargs)):
        return None
    result, storage = func(like, *rest, **kwargs), like.untyped_storage()
    if not all(it.untyped_storage() is storage for it in tensors(result)):
        return None
    # On the meta device, nothing keeps a view within its storage.
    ends = ((View.of(it).offset + View.of(it).span) * it.itemsize for it in tensors(result))
    return result if name != "as_strided" or max(ends) <= storage.nbytes() else None


def without_elements(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def changes_nothing(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a conversion would give its first argument back."""
    if kwargs.get("memory_format", torch.preserve_format) != torch.preserve_format:
        return False
    args, kwargs = mapped((args, kwargs), without_elements)
    return func(*args, **kwargs) is args[0]
