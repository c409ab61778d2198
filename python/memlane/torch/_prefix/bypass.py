"""The calls and the models for which a restored prefix could be wrong."""

import json
from typing import Any

import torch

# What `transformers` calls the cache among a model's arguments, now and in earlier releases.
_CACHE_NAMES = ("cache", "past_key_values")
_HARMLESS_ARGUMENTS = frozenset({"attention_mask", "position_ids", "use_cache", "logits_to_keep"})
# These rotate a token by an angle that depends on the whole prompt's length.
_LENGTH_DEPENDENT_ROTATIONS = ("dynamic", "longrope", "long_mscale")
# Their hooks change no result.
_KNOWN_HOOKS = ("memlane.torch._offload.", "transformers.utils.")


class Bypass(Exception):
    """The prompt must be computed in full. The message says why."""


def cache_name(arguments: dict[str, Any]) -> str:
    name = next((it for it in _CACHE_NAMES if arguments.get(it) is not None), None)
    if name is None:
        raise Bypass("the call uses no KV cache")
    return name


def check_call(tokens: torch.Tensor, settings: Any, arguments: dict[str, Any]) -> None:
    """Passes a call whose keys and values depend on nothing but the model and the tokens."""
    name = cache_name(arguments)
    _check_cache(arguments[name])
    for other, value in arguments.items():
        is_given = value is not None and value is not False
        if is_given and other != name and other not in _HARMLESS_ARGUMENTS:
            raise Bypass(f"the call has `{other}`")
    if settings.output_attentions or settings.output_hidden_states:
        raise Bypass("the call asks for the attentions or the hidden states of every token")
    if tokens.dim() != 2 or tokens.is_floating_point():
        raise Bypass("the prompt isn't a row of tokens")
    kept = arguments.get("logits_to_keep", 1)
    if not isinstance(kept, int) or kept != 1:
        raise Bypass("the call has `logits_to_keep`")

    # `generate` leaves the cached tokens out only if a mask was as long as the prompt.
    mask, length = arguments.get("attention_mask"), tokens.shape[1]
    if mask is None and getattr(settings, "_mask_length", None) != length:
        raise Bypass("the call has no attention mask of the prompt's length")
    if mask is not None and (mask.shape != tokens.shape or not bool((mask == 1).all())):
        raise Bypass("the prompts are padded or masked")
    if (positions := arguments.get("position_ids")) is not None:
        plain = torch.arange(length, device=positions.device)
        if positions.shape[1:] != plain.shape or not bool((positions == plain).all()):
            raise Bypass("the positions don't count from 0")


def _check_cache(past: Any) -> None:
    from transformers.cache_utils import DynamicCache, DynamicLayer

    if getattr(past, "_is_user_defined", False):
        raise Bypass("the call has a KV cache of its own")
    if type(past) is not DynamicCache or past.offloading:
        raise Bypass("the KV cache is of a special kind, as for a `cache_implementation`")
    if any(type(it) is not DynamicLayer for it in past.layers):
        raise Bypass("the model has sliding-window, recurrent or other special layers")
    if past.get_seq_length():
        raise Bypass("the call has a KV cache of its own")


def check_model(model: Any, config: dict[str, Any]) -> None:
    if config.get("is_encoder_decoder"):
        raise Bypass("the model has an encoder")
    if getattr(model, "_is_stateful", False):
        raise Bypass("the model keeps a state outside its KV cache")
    if type(model).__module__.startswith("transformers_modules"):
        raise Bypass("the model's code comes from its checkpoint")
    # Some quantized layers scale their inputs by the whole prompt's.
    if config.get("quantization_config"):
        raise Bypass("the model is quantized")
    if "prepare_inputs_for_generation" in vars(model) and _has_learned_prompt(model):
        raise Bypass("the model has a learned prompt")
    _check_settings(config)


def _has_learned_prompt(model: Any) -> bool:
    """PEFT puts a method of its wrapper on the model for the length of a call."""
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
    return getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False)


def _check_settings(config: dict[str, Any]) -> None:
    for name, value in config.items():
        if name in ("rope_parameters", "rope_scaling"):
            text = json.dumps(value, default=str)
            if any(it in text for it in _LENGTH_DEPENDENT_ROTATIONS):
                raise Bypass("the model's rotary scaling depends on the prompt's length")
        elif (name, value) == ("is_causal", False) or (
            name == "use_bidirectional_attention" and value in (True, "all")
        ):
            raise Bypass("the model's attention isn't causal")
        elif isinstance(value, dict):
            _check_settings(value)


def check_modules(modules: list[torch.nn.Module], *, ignore_hooks: bool) -> None:
    if any(it.training for it in modules):
        raise Bypass("the model is in training mode; `eval()` ends that")
    if ignore_hooks:
        return
    everywhere = torch.nn.modules.module
    shared = (
        *everywhere._global_forward_pre_hooks.values(),
        *everywhere._global_forward_hooks.values(),
    )
    for module in modules:
        own = vars(module)
        before, after = own["_forward_pre_hooks"], own["_forward_hooks"]
        if not (shared or before or after or "forward" in own):
            continue
        for hook in (*before.values(), *after.values(), *shared, own.get("forward")):
            if hook is not None and not _is_harmless(hook, module):
                raise Bypass(
                    "the model has a hook or a replaced `forward`, which may change its results; "
                    "if none does, pass `ignore_hooks=True`"
                )


def _is_harmless(hook: Any, module: torch.nn.Module) -> bool:
    if getattr(hook, "__func__", None) is type(module).forward:
        return True
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_KNOWN_HOOKS)
