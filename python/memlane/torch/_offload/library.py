"""What `transformers` and `diffusers` do with a checkpoint, beyond copying tensors by name."""

import copy
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..._errors import DataError
from . import folder
from .loading import diffusers, gguf, transformers
from .loading.conversions import convert
from .loading.lazy import Lazy
from .loading.load import Load
from .twins import empty_twin, main_dtype

_HALVES = (torch.float16, torch.bfloat16)
# Old checkpoints hold these constants, which models now work out.
_CONSTANTS = r"(^|\.)(rotary_emb\.inv_freq|position_ids|masked_bias)$"
_NEVER_A_HEAD = r"lora|adapter|^[^.]*(?<!logit_)scale"


@dataclass(eq=False)
class Saved:
    """A tensor that comes from the checkpoint."""

    key: str
    """Its key, or the first of those that it is made of."""
    value: torch.Tensor
    """As the model uses it."""

    @property
    def is_in_files(self) -> bool:
        """Whether it needs no room on the host or in the spill."""
        value = self.value
        return isinstance(value, Lazy) and not value.stored.casts and value.in_files() is not None


@dataclass
class Loaded:
    """What a library makes of a checkpoint."""

    targets: dict[str, str]
    """The name that each key leads to. The model may lack it."""
    saved: list[tuple[str, Saved]]
    """The values for those names."""
    failures: dict[str, str] = field(default_factory=dict)
    """The cause, for each name whose value couldn't be made."""
    settings: dict[str, object] = field(default_factory=dict)


class Library:
    """The rules for a plain module: names are taken as they are, and nothing is left out."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model: Any = model

    def load(
        self, load: Load, tensors: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor]
    ) -> Loaded:
        """Takes the checkpoint's tensors and the model's, and changes neither."""
        targets = {key: self.name_of(key, own) for key in tensors}
        saved = [
            (name, Saved(key, tensors[key].to(self.dtype_of(name, own[name].dtype))))
            for key, name in targets.items()
            if name in own
        ]
        return Loaded(targets, saved)

    def load_twin(self, load: Load, path: Path, variant: str | None) -> tuple[Any, Any] | None:
        """A new model from the library's own loader, and its report, for a quantized checkpoint."""
        return None

    def name_of(self, key: str, own: Mapping[str, torch.Tensor]) -> str:
        return key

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

    def settings(self, home: Path) -> dict[str, object]:
        """The attributes of the model that come from the folder's other files."""
        return {}

    def finish(self, settings: dict[str, object]) -> None:
        """Does what the library does once a model has loaded."""

    def _is_listed(self, patterns: str, name: str) -> bool:
        return any(re.search(it, name) for it in getattr(self.model, patterns, None) or ())


class _Diffusers(Library):
    def load_twin(self, load: Load, path: Path, variant: str | None) -> tuple[Any, Any] | None:
        if not path.is_dir():
            return None
        diffusers.intercept(load)
        options = {"variant": variant, "torch_dtype": main_dtype(self.model)}
        twin, report = type(self.model).from_pretrained(path, output_loading_info=True, **options)
        return twin, report

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        kept = self.model._keep_in_fp32_modules or []
        kept = [kept] if isinstance(kept, str) else kept
        return torch.float32 if dtype in _HALVES and set(kept) & set(name.split(".")) else dtype

    def finish(self, settings: dict[str, object]) -> None:
        self.model.eval()


class _Transformers4(Library):
    """Before version 5, the library converts no tensor."""

    def name_of(self, key: str, own: Mapping[str, torch.Tensor]) -> str:
        """A model with a head can load the checkpoint of one without, and the reverse."""
        prefix = f"{self.model.base_model_prefix}."
        return next((it for it in (key.removeprefix(prefix), prefix + key) if it in own), key)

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

    def settings(self, home: Path) -> dict[str, object]:
        if not self.model.can_generate():
            return {}
        own = self.model.generation_config
        # Older folders keep their generation settings among the model's.
        files = {"generation_config.json": {}, "config.json": {"_from_model_config": True}}
        name = next((it for it in files if (home / it).exists()), None)
        if name is None:
            return {}
        try:
            loaded = type(own).from_pretrained(home, config_file_name=name, **files[name])
        except (OSError, ValueError, TypeError) as error:
            message = f"{home / name} has no generation settings that load: {error}"
            raise DataError(message, "Checkpoint", path=home / name) from error
        if getattr(own, "_from_model_config", False):
            # What the user has set since the model was built stays.
            built = vars(type(own).from_model_config(self.model.config))
            changed = {key: it for key, it in vars(own).items() if it != built.get(key)}
            vars(loaded).update({key: it for key, it in changed.items() if key[0] != "_"})
        return {"generation_config": loaded}

    def finish(self, settings: dict[str, object]) -> None:
        vars(self.model).update(settings)
        self.model.eval()


class _Transformers(_Transformers4):
    def load(
        self, load: Load, tensors: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor]
    ) -> Loaded:
        twin = empty_twin(self.model)
        # The library knows nothing of the names that PEFT or `torch.compile` give.
        wrapped = (tensors.keys() & own.keys()) - twin.state_dict().keys()
        loaded = super().load(load, {key: tensors[key] for key in sorted(wrapped)}, own)
        others = {key: it for key, it in tensors.items() if key not in wrapped}
        found = convert(load, twin, others, main_dtype(twin))

        loaded.targets |= found.targets
        firsts: dict[str, str] = {}
        for key, name in found.targets.items():
            first = firsts.setdefault(name, key)
            if first != key and not found.renamed.isdisjoint((first, key)) and name in own:
                # The library would drop it in silence.
                loaded.saved.append((name, Saved(key, tensors[key])))
        loaded.saved += [(at, Saved(firsts.get(at, at), it)) for at, it in found.values.items()]
        loaded.failures, loaded.settings = found.failures, {"_weight_conversions": found.used}
        return loaded

    def load_twin(self, load: Load, path: Path, variant: str | None) -> tuple[Any, Any] | None:
        transformers.intercept(load)
        config = copy.deepcopy(self.model.config)
        options = {"config": config, "dtype": main_dtype(self.model), "output_loading_info": True}
        # A shape that differs is then reported, and refused unless the model keeps that tensor.
        options["ignore_mismatched_sizes"] = True
        if gguf.is_gguf(path):
            twin, report = gguf.load_file(type(self.model), path, **options)
            return twin, report
        config.quantization_config = folder.quantization_of(
            folder.config_of(folder.folder_of(path))
        )
        if not path.is_dir():
            options["state_dict"] = load.open(path)[0]
        source = path if path.is_dir() else None
        twin, report = type(self.model).from_pretrained(source, variant=variant, **options)
        # The library passes over a method that it doesn't know.
        return (twin, report) if hasattr(twin, "is_quantized") else None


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
        is_old = int(sys.modules["transformers"].__version__.partition(".")[0]) < 5
        return _Transformers4(model) if is_old else _Transformers(model)
    return _Diffusers(model) if ("diffusers", "ModelMixin") in bases else Library(model)
