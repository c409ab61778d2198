"""Finds the checkpoint that a path or a model's name on the hub stands for."""

import errno
import importlib.util
import json
import re
from os import PathLike
from pathlib import Path

from ..._errors import DataError, IoError

_HUB_NAME = r"(\w[\w.-]*/)?\w[\w.-]*"
_FILE_NAME = r".*\.(safetensors|json|bin|pt|pth|ckpt|gguf)"
# In the order in which the libraries look for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)


def locate(checkpoint: str | PathLike[str], variant: str | None) -> Path:
    """A path wins. Only a string that could be no file's name is looked up on the hub."""
    path = Path(checkpoint).expanduser()
    if (
        not isinstance(checkpoint, str)
        or not re.fullmatch(_HUB_NAME, checkpoint)
        or re.fullmatch(_FILE_NAME, checkpoint)
        or path.exists()
        or importlib.util.find_spec("huggingface_hub") is None
    ):
        return path
    errors = importlib.import_module("huggingface_hub.errors")
    try:
        return _download(checkpoint, variant)
    except (OSError, errors.HFValidationError) as error:
        message = (
            f"{checkpoint} isn't a file or folder, and fetching it from the hub failed: {error}"
        )
        raise IoError(message, "Io", code=errno.ENOENT, path=path) from error


def _download(name: str, variant: str | None) -> Path:
    """Fetches one set of weights and its settings, by name: some mirrors can't list files."""
    hub = importlib.import_module("huggingface_hub")
    revision: str | None = None

    def fetch(file: str) -> Path:
        nonlocal revision
        found = Path(hub.hf_hub_download(name, file, revision=revision))
        # The rest must come from the same commit.
        revision = revision or found.parent.name
        return found

    def fetch_if_there(file: str) -> Path | None:
        try:
            return fetch(file)
        except hub.errors.EntryNotFoundError:
            return None

    config = fetch_if_there("config.json")
    named = config and _json_of(config).get("transformers_weights")
    files = [named] if isinstance(named, str) else [_of_variant(it, variant) for it in _WEIGHTS]
    weights = next(filter(None, map(fetch_if_there, files)), None)
    if weights is None:
        raise FileNotFoundError(f"found none of {', '.join(files)}")
    if weights.suffix == ".json":
        shards = _json_of(weights).get("weight_map")
        for shard in sorted(set(shards.values())) if isinstance(shards, dict) else ():
            fetch(shard)
    for file in ("generation_config.json", "adapter_config.json"):
        fetch_if_there(file)
    return (config or weights).parent


def _of_variant(file: str, variant: str | None) -> str:
    stem, _, suffix = file.rpartition(".")
    return file if variant is None else f"{stem}.{variant}.{suffix}"


def _json_of(path: Path) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DataError(f"{path} can't be read: {error}", "Checkpoint", path=path) from error
