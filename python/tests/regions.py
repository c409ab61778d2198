"""Tensors in a region, and what the tests of regions ask of them."""

from pathlib import Path

import torch

MIB = 1 << 20


def filled(region, *sizes):
    """Tensors in the region, and copies of them outside it."""
    expected = [torch.randint(1, 1 << 30, (size // 4,), dtype=torch.int32) for size in sizes]
    tensors = [it.clone() for it in expected]
    region.adopt(*tensors)
    return tensors, expected


def same(tensors, expected):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(tensors, expected, strict=True))


def is_mapped(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access = line.split()[:2]
        start, end = (int(it, 16) for it in span.split("-"))
        if start <= address < end:
            return access.startswith("rw")
    return False
