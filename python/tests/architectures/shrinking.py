"""Shrinks an architecture's default settings, by the names of the settings."""

import copy
import re
from dataclasses import dataclass, field

import transformers

from .catalogue import EXPERT_COUNT
from .special import SPECIAL

_VOCABULARY = 160
# The most that a setting may be. The first pattern that matches counts.
_COUNTS = {
    EXPERT_COUNT: 4,
    r".*(experts_per_tok(en)?|top_?k(_experts)?|selected_experts|moe_k)(?<!index_topk)": 2,
    r"(n_|topk_|num_expert_)groups?|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"zero_expert_num|.*_(layer_period|sparse_step)": 2,
    r".*_layer_offset": 1,
    r"(?!.*(offset|divisible)).*vocab(_size.*)?": _VOCABULARY,
    r"max_(position_embeddings|source_positions|target_positions|seq_len)|n_positions|n_ctx": 256,
    r"num_queries|num_denoising|(.*_)?chunk_size": 8,
    r"(.*_)?num_(codebooks|quantizers)|n_codebooks": 4,
}
_WIDTHS = {
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*(head_dim|head_size|dim_head|d_head|d_kv|kv_channels)": 16,
    r".*(key_value|kv)_heads|multi_query_group_num|n_head_kv": 2,
    r"(?!.*patch).*(heads?|_head_num)|num_attention_heads_per_stage": 4,
    r".*(moe|expert).*(size|dim)": 24,
    r".*(intermediate|ffn|feedforward|feed_forward|mlp|inner).*(size|dim)\w*|d_ff|dff|\w_inner": 80,
    r".*(lowrank|d_state|state_size|_rank)": 16,
    r".*(hidden_size|hidden_dim|embed|embedding_size|_dim|proj_size|projection_size)\w*"
    r"(?<!_embeddings)(?<!_groups)|d_model|n_embd|dim|width|linear_units|codebook_size"
    r"|d_latents|upsample_(groups|initial_channel)|(output|latent)_channels": 64,
    r"base_channels": 32,
    r"num_filters": 4,
}
_OF_STAGES = {
    r"depths?|.*num_blocks|num_block_repeats|blocks_per_stage|stage_numb_of_layers": 1,
    r"(.*_)?(hidden_sizes|conv_dim|tdnn_dim|embed_dim|intermediate_size)|downsample_channels": 32,
    r"num_(attention_)?heads": 2,
}
_DEPTHS = r"(.*_)?(num|n)_(\w+_)?(layers?|blocks)|(.*_)?depth|(\w*(coder|ion)_)?layers"
_NOT_BY_LAYER = ("image_size", "patch_size", "depths", "hidden_sizes", "out_indices", "stage_names")
_LAYER_NUMBERS = r"(layers?|attn|block|visual)_(ids|idx|idxs|indexes|indices)|_layers?$"
_TOKENS = r"token_(id|index)s?$|_token$|(pad|bos|eos|unk|mask)_index$"
_SWITCHES = r"(enable|is|use)_moe(_block)?"
# Some have no default, and the model can't do without them.
_OF_MIXTURES = f"{EXPERT_COUNT}|top_k_experts|num_experts_per_tok|moe_intermediate_size"
_NEEDED = f"{_OF_MIXTURES}|head_dim|num_key_value_heads|n_shared_experts|vocab_size"


def settings_of(name):
    """The class of its settings, with each set of them that may work, from the smallest on."""
    for recipe in (
        _Recipe(),
        _Recipe(fills=_NEEDED, sections=[3, 3, 2]),
        _Recipe(fills=_NEEDED, sections=[1, 1, 2]),
        _Recipe(is_shallow=False),
        _Recipe(is_narrow=False),
        _Recipe(enables_experts=False),
    ):
        default = transformers.CONFIG_MAPPING[name]()
        yield type(default), copy.deepcopy(recipe.shrunk(default.to_dict()))


@dataclass
class _Recipe:
    is_narrow: bool = True
    is_shallow: bool = True
    enables_experts: bool = True
    fills: str = _OF_MIXTURES
    """The settings that get a value where they have none."""
    sections: list[int] | None = None
    """How a head's rotations are shared out between an image's height, width and time."""
    tokens: dict[int, int] = field(default_factory=dict)

    def shrunk(self, old):
        new = {key: self._value(str(key), it) for key, it in old.items()}
        if type(side := new.get("image_size")) is int:
            patch = new.get("patch_size")
            new["image_size"] = min(side, max(4 * patch, 32) if type(patch) is int else 64)
        if self.sections and new.get("rope_parameters"):
            new["rope_parameters"]["mrope_section"] = self.sections
        _keep_relations(old, new)
        for key, it in old.items():
            if self.is_shallow and re.fullmatch(_DEPTHS, str(key)) and type(it) is int and it > 2:
                _make_shallow(old, new, key)
        return new | SPECIAL.get(old.get("model_type"), {})

    def _value(self, key, value):
        limits = _COUNTS | (_WIDTHS if self.is_narrow else {})
        if isinstance(value, dict):
            return self.shrunk(value)
        if re.search(_TOKENS, key):
            return self._token(value)
        if re.fullmatch(_SWITCHES, key):
            return value or self.enables_experts
        if value is None and re.fullmatch(self.fills, key):
            return _limited(key, 1000, _COUNTS | _WIDTHS)
        if _are_numbers(value) and self.is_narrow:
            return [_limited(key, it, _OF_STAGES | limits) for it in value]
        return _limited(key, value, limits) if type(value) is int else value

    def _token(self, value):
        """Special tokens stay distinct, at the vocabulary's end."""
        if isinstance(value, list | tuple):
            return [self._token(it) for it in value]
        if type(value) is not int or value < 100:
            return value
        return self.tokens.setdefault(value, _VOCABULARY - 1 - len(self.tokens) % 60)


def _are_numbers(value):
    return isinstance(value, list | tuple) and all(type(it) is int for it in value)


def _limited(key, value, limits):
    return min(value, next((it for at, it in limits.items() if re.fullmatch(at, key)), value))


def _keep_relations(old, new):
    """Settings that must agree with others."""
    if old.get("num_key_value_heads", 0) == old.get("num_attention_heads"):
        new["num_key_value_heads"] = new["num_attention_heads"]
    if new.get("qk_rope_head_dim") is not None and "qk_nope_head_dim" in new:
        if "qk_head_dim" in new:
            new["qk_head_dim"] = new["qk_rope_head_dim"] + new["qk_nope_head_dim"]
        if old.get("head_dim") == old["qk_rope_head_dim"]:
            new["head_dim"] = new["qk_rope_head_dim"]
    expand = new.get("mamba_expand") or new.get("expand")
    for heads, width in (
        ("mamba_n_heads", "mamba_d_head"),
        ("mamba_num_heads", "mamba_head_dim"),
        ("num_heads", "head_dim"),
    ):
        if expand and heads in new and width in new:
            new[width] = new["hidden_size"] * expand // new[heads]
    if "mamba_d_ssm" in new:
        new["mamba_d_ssm"] = new["hidden_size"] * expand


def _make_shallow(old, new, key):
    """Keeps a layer of each kind, and the settings that list or name layers in step."""
    depth = old[key]
    if key == "num_layers" and "depths" in old:
        # It counts stages.
        return
    lists = [at for at, it in new.items() if isinstance(it, list | tuple) and len(it) == depth]
    lists = [it for it in lists if it not in _NOT_BY_LAYER]
    overrides = {int(at): it for at, it in (new.get("per_layer_config") or {}).items()}
    kinds = {}
    for layer in range(depth):
        kind = [new[it][layer] for it in lists if not _are_numbers(new[it])]
        kinds.setdefault(str([kind, layer in overrides]), layer)
    kept = sorted(kinds.values())[:4] if len(kinds) > 1 else [0, 1]
    new[key] = len(kept)
    for at in lists:
        new[at] = [new[at][layer] for layer in kept]
    if overrides and key == "num_hidden_layers":
        found = {at: overrides[layer] for at, layer in enumerate(kept) if layer in overrides}
        new["per_layer_config"] = found
    if len(old.get("stage_names") or ()) == depth + 1:
        new["stage_names"], new["out_features"] = old["stage_names"][: len(kept) + 1], None
        new["out_indices"] = list(range(len(kept) + 1))[-len(old.get("out_indices") or [0]) :]
    for at, value in old.items():
        if at not in lists and re.search(_LAYER_NUMBERS, str(at)) and _are_numbers(value):
            new[at] = sorted({it % len(kept) for it in value})
