"""The progress bar of long work."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

# In seconds.
PATIENCE = 1
_Item = TypeVar("_Item")


def with_progress(
    items: Sequence[_Item], work: str, size_of: Callable[[_Item], int]
) -> Iterator[_Item]:
    """The items. If standard error is a terminal, a bar there soon counts their bytes."""
    sizes = [size_of(it) for it in items]
    options = {"unit": "B", "unit_scale": True, "delay": PATIENCE, "leave": False, "disable": None}
    with tqdm(desc=work, total=sum(sizes), **options) as bar:
        for item, size in zip(items, sizes, strict=True):
            yield item
            bar.update(size)
