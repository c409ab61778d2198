"""The files beside a checkpoint's tensors that change what those mean."""

import json
from pathlib import Path
from typing import Any

from ..._errors import DataError

_STANDARD_NAMES = ("model.", "pytorch_model.", "diffusion_pytorch_model.")


def folder_of(checkpoint: Path) -> Path | None:
    """The model's folder, unless the checkpoint is a loose file that merely lies in one."""
    if checkpoint.is_dir():
        return checkpoint
    return checkpoint.parent if checkpoint.name.startswith(_STANDARD_NAMES) else None


def config_of(folder: Path | None) -> dict[str, Any]:
    if folder is None or not (path := folder / "config.json").exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        message = f"{path} can't be read as a model's settings: {error}"
        raise DataError(message, "Checkpoint", path=path) from error


def quantization_of(config: dict[str, Any]) -> Any:
    """The quantizer's settings, if the model or a part that has settings of its own has any."""
    parts = (quantization_of(it) for it in config.values() if isinstance(it, dict))
    return config.get("quantization_config") or next(filter(None, parts), None)


def has_adapter(checkpoint: Path) -> bool:
    return (checkpoint / "adapter_config.json").exists()
