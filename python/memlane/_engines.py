"""What the plug-ins for serving engines share: version checks, namespaces and options."""

import dataclasses
import enum
import hashlib
import importlib.metadata
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ._errors import InvalidError, UnsupportedError
from ._native import Cache

# The releases whose interfaces the plug-ins are written for. A shorter one stands for its patches.
SUPPORTED = {"vllm": "0.36", "sglang": "1.0.1"}

# For each page, the address and length of each of its pieces.
Spans = list[list[tuple[int, int]]]

_OPTIONS = ("directory", "disk_budget", "host_budget", "namespace", "stripes", "coding", "timeout")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def version_of(engine: str) -> str:
    try:
        return importlib.metadata.version(engine)
    except importlib.metadata.PackageNotFoundError:
        message = f"this plug-in needs {engine} {SUPPORTED[engine]}, which isn't installed"
        raise UnsupportedError(message, "Unsupported") from None


def check_version(engine: str) -> None:
    found, wanted = version_of(engine), SUPPORTED[engine]
    if not re.match(rf"{re.escape(wanted)}($|[.+])", found):
        raise UnsupportedError(
            f"memlane's plug-ins support {engine} {wanted}, and {found} is installed. The engine's "
            f"interfaces change between releases, so install {engine}=={wanted}.*",
            "Unsupported",
        )


def digest(facts: object) -> str:
    """A short name for the facts, which is the same in every process."""
    text = json.dumps(_plain(facts), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(it) for name, it in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(it) for it in value]
    if isinstance(value, set | frozenset):
        return sorted(digest(it) for it in value)
    if dataclasses.is_dataclass(value):
        return {it.name: _plain(getattr(value, it.name, None)) for it in dataclasses.fields(value)}
    # A value whose text varies between runs causes misses, but never a wrong page.
    return str(value)


def weights_of(model: str, revision: str | None, download_dir: str | None) -> object:
    """Identifies a model's weights, which may change under one name after a fine-tune or a new
    commit.
    """
    path = Path(model)
    if path.is_file():
        return _stamp(path, path.parent)
    if path.is_dir():
        files = [it for it in path.iterdir() if it.suffix in _WEIGHTS]
        files = files or [it for it in path.rglob("*") if it.suffix in _WEIGHTS]
        return [_stamp(it, path) for it in sorted(files) if it.is_file()]
    from huggingface_hub import try_to_load_from_cache

    commits = []
    for folder in (download_dir, None):
        try:
            config = try_to_load_from_cache(model, "config.json", folder, revision)
        except ValueError:  # The name is no repository's. It may be an object store's address.
            break
        if isinstance(config, str):
            commits.append(Path(config).parent.name)
    return [revision, *commits]


def _stamp(file: Path, folder: Path) -> tuple[str, int, int]:
    status = file.stat()
    return str(file.relative_to(folder)), status.st_size, status.st_mtime_ns


def put_absent(is_there: list[bool], put: Callable[[list[int]], list[bool]]) -> list[bool]:
    """Calls `put` with the places of the absent pages, if any. Says which pages are there now."""
    absent = [at for at, it in enumerate(is_there) if not it]
    stored = dict(zip(absent, put(absent) if absent else [], strict=True))
    return [it or stored[at] for at, it in enumerate(is_there)]


def open_cache(engine: str, model: str, facts: object, options: Mapping[str, Any]) -> Cache:
    """The cache that the user's options describe, in the namespace of these facts."""
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise InvalidError(
            f"memlane has no option {', '.join(unknown)}; its options are {', '.join(_OPTIONS)}"
        )
    rest = dict(options)
    directory = rest.pop("directory", None)
    if not directory:
        raise InvalidError('memlane needs the option "directory", which says where pages are kept')
    name = digest([version_of(engine), model, facts, rest.pop("namespace", "")])
    namespace = f"{engine}/{Path(model).name[:64]}/{name}"
    return Cache(os.path.expanduser(directory), namespace=namespace, device="cpu", **rest)
