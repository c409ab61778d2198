"""Writes a safetensors file a tensor at a time, and never into a file that is there."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ...._errors import InvalidError
from ..calling import is_stand_in
from ..reading import read_tensor


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once it is whole.

    A model that is served from the old one goes on reading that.
    """
    path = Path(path)
    draft = path.with_name(f".memlane-{secrets.token_hex(8)}")
    try:
        # With no name, it leaves nothing behind if the process is killed.
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:
        descriptor = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if not draft.exists():
                # Only with a descriptor among its arguments does Python ask to follow the link.
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def save_file(
    tensors: dict[str, torch.Tensor],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise InvalidError(f"{name} isn't a dense tensor, so safetensors can't hold it")
    if not all(isinstance(it, str) for pair in (metadata or {}).items() for it in pair):
        raise InvalidError("the keys and values of a safetensors file's metadata must be text")
    header: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    # With the wider types first, each tensor is aligned to its elements.
    for name in sorted(tensors, key=lambda it: (-tensors[it].itemsize, it)):
        tensor = tensors[name]
        dtype, values = _type_in_file(tensor.dtype)
        shape = [*tensor.shape[:-1], *(it * values for it in tensor.shape[-1:])]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)

    # The views of one source go in a row, since it may have to be worked out for them.
    by_source: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        by_source.setdefault(tensor._memlane_source if is_stand_in(tensor) else None, []).append(
            name
        )
    with replacing(filename) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in (name for names in by_source.values() for name in names):
            if tensors[name].numel():
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(_bytes_of(tensors[name]).numpy().data)


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    if is_stand_in(tensor):
        return read_tensor(tensor._memlane_source, tensor._memlane_view)
    return tensor.detach().cpu()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    data = on_cpu(tensor).resolve_conj().resolve_neg().contiguous()
    return data.as_strided((data.numel(),), (1,)).view(torch.uint8)


@functools.cache
def _type_in_file(dtype: torch.dtype) -> tuple[str, int]:
    """What the installed safetensors calls it, and how many values it counts in an element."""
    from safetensors.torch import save

    file = save({"one": torch.zeros(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)})
    entry = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])["one"]
    return entry["dtype"], entry["shape"][0]
