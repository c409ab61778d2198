"""The architectures that the library lists, and which of them are mixtures of experts."""

import re

import transformers
from transformers.models.auto import modeling_auto

# An architecture is tried with the first of these heads that it has, and else with any other.
_HEADS = """IMAGE_TEXT_TO_TEXT SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MULTIMODAL_LM MASKED_LM
CAUSAL_LM CTC IMAGE_CLASSIFICATION OBJECT_DETECTION"""
_TABLES = [f"MODEL_FOR_{it}_MAPPING_NAMES" for it in _HEADS.split()] + [
    it for it in vars(modeling_auto) if re.fullmatch(r"MODEL_\w*NAMES", it)
]
_CLASSES: dict[str, dict[str, None]] = {}
for _table in _TABLES:
    for _name, _classes in getattr(modeling_auto, _table, {}).items():
        _CLASSES.setdefault(_name, {})[_classes if isinstance(_classes, str) else _classes[0]] = (
            None
        )

NAMES = sorted(it for it in _CLASSES if it in transformers.CONFIG_MAPPING)
EXPERT_COUNT = r"(.*_)?(num|n)_(local_|routed_|primary_)?experts"


def classes_of(name):
    return list(_CLASSES[name])[:2]


def is_mixture(name):
    """Whether its settings, or those of a part, count experts."""

    def counts_experts(settings):
        return any(
            counts_experts(it) if isinstance(it, dict) else re.fullmatch(EXPERT_COUNT, str(key))
            for key, it in settings.items()
        )

    kind = transformers.CONFIG_MAPPING[name]
    try:
        return counts_experts(kind().to_dict())
    except Exception:
        # It has no defaults, as it is only a frame for other models.
        return counts_experts(vars(kind))
