"""What `transformers` and `diffusers` do with a checkpoint, beyond copying tensors by name."""

import contextlib
import copy
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..._errors import DataError

_HALVES = (torch.float16, torch.bfloat16)
# Old checkpoints hold these constants, which models now work out.
_CONSTANTS = r"(^|\.)(rotary_emb\.inv_freq|position_ids|masked_bias)$"
_NEVER_A_HEAD = r"lora|adapter|^[^.]*(?<!logit_)scale"


class Target(NamedTuple):
    """Where a checkpoint's tensor goes."""

    name: str
    is_converted: bool = False
    """Whether the library merges, splits or reorders it on the way."""


class Library:
    """The rules for a plain module: names are taken as they are, and nothing is left out."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model: Any = model

    def targets(self, saved: Mapping[str, Any], own: dict[str, torch.Tensor]) -> dict[str, Target]:
        """The target of each key. `saved` has their shapes, and `own` the model's tensors."""
        return {key: Target(key) for key in saved}

    def may_lack(self, name: str) -> bool:
        """Whether the model's class expects checkpoints without this tensor."""
        return self._is_listed("_keys_to_ignore_on_load_missing", name)

    def needless(self, unused: dict[str, str], used: list[str], config: dict[str, Any]) -> set[str]:
        """The keys among `unused`, which has their targets, that change nothing of the model."""
        listed = "_keys_to_ignore_on_load_unexpected"
        return {key for key, name in unused.items() if self._is_listed(listed, name)}

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The type in which a tensor is loaded, if the model was built with `dtype` for it."""
        return dtype

    def settings(self, folder: Path) -> dict[str, object]:
        """The attributes of the model that come from the folder's other files."""
        return {}

    def finish(self, settings: dict[str, object]) -> None:
        """Does what the library does once a model has loaded."""

    def _is_listed(self, patterns: str, name: str) -> bool:
        return any(re.search(it, name) for it in getattr(self.model, patterns, None) or ())


class _Diffusers(Library):
    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        kept = self.model._keep_in_fp32_modules or []
        kept = [kept] if isinstance(kept, str) else kept
        return torch.float32 if dtype in _HALVES and set(kept) & set(name.split(".")) else dtype

    def finish(self, settings: dict[str, object]) -> None:
        self.model.eval()


class _Transformers(Library):
    def targets(self, saved: Mapping[str, Any], own: dict[str, torch.Tensor]) -> dict[str, Target]:
        if int(sys.modules["transformers"].__version__.partition(".")[0]) < 5:
            return {key: Target(self._with_prefix(key, own)) for key in saved}
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        changes = get_model_conversion_mapping(self.model)
        renamings = [it for it in changes if isinstance(it, loading.WeightRenaming)]
        converters = [it for it in changes if isinstance(it, loading.WeightConverter)]
        by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
        targets = {}
        # Some renamings depend on the keys that came before.
        for key in sorted(saved, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters)
            name = self._with_prefix(name, own)
            if name not in own and key in own:
                name, pattern = key, None
            is_converted = pattern is not None and not self._passes_through(
                by_pattern[pattern], name, key, pattern, saved[key].shape
            )
            targets[key] = Target(name, is_converted)
        return targets

    def _with_prefix(self, name: str, own: dict[str, torch.Tensor]) -> str:
        """A model with a head can load the checkpoint of one without, and the reverse."""
        prefix = f"{self.model.base_model_prefix}."
        return next((it for it in (name.removeprefix(prefix), prefix + name) if it in own), name)

    def _passes_through(
        self, converter: Any, name: str, key: str, pattern: str, shape: Any
    ) -> bool:
        """Some conversions look at a tensor's shape, and leave it alone."""
        if len(converter.source_patterns) > 1 or "*" in pattern:
            return False
        converter, tensor = copy.deepcopy(converter), torch.empty(shape, device="meta")
        # One that fails on the meta device, in whatever way, does more than that.
        with contextlib.suppress(Exception):
            converter.add_tensor(name, key, pattern, tensor)
            (result,) = converter.convert(name, model=self.model, config=self.model.config).values()
            return (result[0] if isinstance(result, list) else result) is tensor
        return False

    def needless(self, unused: dict[str, str], used: list[str], config: dict[str, Any]) -> set[str]:
        prefix = f"{self.model.base_model_prefix}."
        has_prefix = any(key.startswith(prefix) for key in used)
        is_of_this_class = type(self.model).__name__ in (config.get("architectures") or ())

        def is_needless(name: str) -> bool:
            if re.search(_CONSTANTS, name):
                return True
            if re.search(_NEVER_A_HEAD, name):
                return False
            if has_prefix and not name.startswith(prefix):
                return _absent_part(self.model, name) is not None
            # It may be a part of the base model, which has no other head than its pooler.
            base, name = self.model.base_model, name.removeprefix(prefix)
            part = _absent_part(base, name)
            return part == "pooler" or (
                part == name.partition(".")[0]
                and base is self.model
                and not (has_prefix or is_of_this_class)
            )

        found = {key for key, name in unused.items() if is_needless(name)}
        return found | super().needless(unused, used, config)

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        kept = list(getattr(self.model, "_keep_in_fp32_modules_strict", None) or ())
        if dtype == torch.float16:
            kept += self.model._keep_in_fp32_modules or ()
        is_kept = dtype in _HALVES and any(re.search(it.replace("*", ".*"), name) for it in kept)
        return torch.float32 if is_kept else dtype

    def settings(self, folder: Path) -> dict[str, object]:
        if not self.model.can_generate():
            return {}
        own = self.model.generation_config
        # Older folders keep their generation settings among the model's.
        files = {"generation_config.json": {}, "config.json": {"_from_model_config": True}}
        name = next((it for it in files if (folder / it).exists()), None)
        if name is None:
            return {}
        try:
            loaded = type(own).from_pretrained(folder, config_file_name=name, **files[name])
        except (OSError, ValueError, TypeError) as error:
            message = f"{folder / name} has no generation settings that load: {error}"
            raise DataError(message, "Checkpoint", path=folder / name) from error
        if getattr(own, "_from_model_config", False):
            # What the user has set since the model was built stays.
            built = vars(type(own).from_model_config(self.model.config))
            changed = {key: it for key, it in vars(own).items() if it != built.get(key)}
            vars(loaded).update({key: it for key, it in changed.items() if key[0] != "_"})
        return {"generation_config": loaded}

    def finish(self, settings: dict[str, object]) -> None:
        vars(self.model).update(settings)
        self.model.eval()


def _absent_part(module: torch.nn.Module, name: str) -> str | None:
    """The first part of `name` that the module lacks, unless it would lie in a layer or a stack."""
    for part in name.split("."):
        has_tensors = module._parameters and not module._modules
        if has_tensors or isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
            return None
        if (child := module._modules.get(part)) is None:
            return part
        module = child
    return None


def library_of(model: torch.nn.Module) -> Library:
    """The rules of the library whose class the model has. Neither library is imported for this."""
    bases = {(it.__module__.partition(".")[0], it.__name__) for it in type(model).__mro__}
    if ("transformers", "PreTrainedModel") in bases:
        return _Transformers(model)
    return _Diffusers(model) if ("diffusers", "ModelMixin") in bases else Library(model)
