"""A layer whose kernel takes its weight's address."""

import torch
import triton
import triton.language as tl


@triton.jit
def add(x, weight, out, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(x + places) + tl.load(weight + places))


class Shifted(torch.nn.Module):
    WIDTH = 1 << 18

    def __init__(self, seed):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weight = torch.nn.Parameter(torch.randn(self.WIDTH, generator=generator))

    def forward(self, x):
        out = torch.empty_like(x)
        add[(self.WIDTH // 1024,)](x, self.weight, out, BLOCK=1024)
        return out


class Overwritten(Shifted):
    def forward(self, x):
        add[(self.WIDTH // 1024,)](x, self.weight, self.weight, BLOCK=1024)
        return x
