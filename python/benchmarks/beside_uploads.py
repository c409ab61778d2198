"""How much coded uploads slow matrix products that run beside them. The peer is plain uploads.

Decoding takes cores of the GPU, and a plain upload takes none. The products last about half as long
as the plain uploads do, so either kind runs beside all of them. `product-beside-uploads` is their
time, and `/both` is the time until the uploads have ended too.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness import Row, Settings
from torch.utils.dlpack import from_dlpack
from weights import Tensors, draw, seconds_for, size_of

import memlane

CASE = "product-beside-uploads"
BUFFERS = 32
BUFFER_SIZE = 64 << 20
SIDE = 8192


class Uploads:
    def __init__(self, weights: Tensors, device: str, **options: Any) -> None:
        self.weights, self.device = list(weights.values()), device
        size = size_of(weights)
        self.store = memlane.Store(device, device_budget=size, host_budget=size, **options)
        self.buffers = [self.store.put(it) for it in self.weights]
        self.beside(lambda: None)

    def beside(self, work: Callable[[], object]) -> tuple[float, float]:
        """The milliseconds of `work`, and those of it and the uploads together."""
        for buffer in self.buffers:
            buffer.move_to("host")

        def both() -> tuple[float, list[torch.Tensor]]:
            self.store.prefetch(self.buffers)
            start = time.perf_counter()
            work()
            if self.device == "cuda":
                torch.cuda.current_stream().synchronize()
            seconds = time.perf_counter() - start
            # The default, a pass over the bytes of each lease, isn't a part of an upload.
            return seconds, [from_dlpack(it.read(check=False)) for it in self.buffers]

        together, (alone, found) = seconds_for(both, self.device)
        if not all(map(torch.equal, found, self.weights)):
            raise RuntimeError("a buffer was uploaded with other bytes")
        return alone * 1e3, together * 1e3


def cases(settings: Settings) -> Iterator[Row]:
    scale, device = settings.scale(CASE), settings.device
    rows = math.ceil(BUFFER_SIZE * scale / 2 / SIDE)
    weights = draw({str(number): (rows, SIDE) for number in range(BUFFERS)}, device)
    coded, plain = Uploads(weights, device), Uploads(weights, device, coding="never")
    if (stats := coded.store.stats()).used["host"] >= stats.plain["host"]:
        raise RuntimeError(f"the weights weren't coded; the store's fallbacks: {stats.fallbacks}")

    side = 64 * math.ceil(SIDE * math.sqrt(scale) / 64)
    left, right, out = draw(dict.fromkeys(("left", "right", "out"), (side, side)), device).values()
    expected = left @ right

    def multiply(count: int) -> None:
        for _ in range(count):
            torch.mm(left, right, out=out)

    one = min(seconds_for(lambda: multiply(1), device)[0] for _ in range(3)) * 1e3
    count = max(1, round(plain.beside(lambda: None)[1] / 2 / one))
    alone: list[float] = []
    ours: list[tuple[float, float]] = []
    theirs: list[tuple[float, float]] = []
    for _ in range(5 if settings.quick else 11):
        alone.append(seconds_for(lambda: multiply(count), device)[0] * 1e3)
        for uploads, figures in (coded, ours), (plain, theirs):
            out.zero_()
            figures.append(uploads.beside(lambda: multiply(count)))
            if not torch.equal(out, expected):
                raise RuntimeError("a product differs from the one that ran alone")

    peer = f"plain uploads; {count} products alone take {statistics.median(alone):.2f} ms"
    for which, case in enumerate([CASE, f"{CASE}/both"]):
        yield Row(case, "ms", [it[which] for it in ours], peer, [it[which] for it in theirs])
