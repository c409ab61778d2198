"""The progress bar of long work."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")


def with_progress(
    items: Sequence[_Item], work: str, size_of: Callable[[_Item], int]
) -> Iterator[_Item]:
    """The items. After a second, a bar on standard error counts their bytes, if that is a terminal."""
    sizes = [size_of(it) for it in items]
    options = {"unit": "B", "unit_scale": True, "delay": 1, "leave": False, "disable": None}
    with tqdm(desc=work, total=sum(sizes), **options) as bar:
        for item, size in zip(items, sizes, strict=True):
            yield item
            bar.update(size)
