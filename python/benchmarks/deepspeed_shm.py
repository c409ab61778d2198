"""DeepSpeed's shared-memory allreduce, built from its package's source with its own flags."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path

import torch

# `cargo xtask bench` installs the package here, where no library comes across it.
_PEERS = Path(__file__).parent.with_name("peers")


def source() -> Path | None:
    found = PathFinder.find_spec("deepspeed", [str(_PEERS), *sys.path])
    return Path(found.origin).parent / "ops/csrc/cpu/comm" if found and found.origin else None


def build() -> object:
    """PyTorch keeps the result, so only the first call takes a minute."""
    from torch.utils.cpp_extension import load

    folder = source()
    assert folder is not None
    files = [str(folder / it) for it in ("shm_interface.cpp", "shm.cpp")]
    return load("deepspeed_shm_comm", files, ["-O2", "-fopenmp"], extra_ldflags=["-fopenmp"])


def joined(rank: int, ranks: int, job: str) -> Callable[[torch.Tensor], object]:
    os.environ.update(LOCAL_SIZE=str(ranks), MASTER_ADDR="memlane-bench", MASTER_PORT=job)
    getattr(build(), "initialize")(ranks, rank)  # noqa: B009
    all_reduce: Callable[[torch.Tensor], object] = torch.ops.deepspeed.inference_all_reduce_.default
    return all_reduce


def remove_files(job: str) -> None:
    for file in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_memlane-bench_{job}_*"):
        file.unlink()
