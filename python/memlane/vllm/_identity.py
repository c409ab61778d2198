"""Everything in vLLM's configuration that decides what a page's bytes mean."""

import inspect
from typing import Any

from vllm.config import VllmConfig

from .._engines import weights_of
from .._errors import UnsupportedError

_MODEL = (
    "model",
    "model_weights",
    "revision",
    "code_revision",
    "dtype",
    "quantization",
    "quantization_config",
    "model_impl",
    "model_class_overrides",
    "disable_sliding_window",
)
_CACHE = (
    "cache_dtype",
    "kv_cache_dtype_skip_layers",
    "sliding_window_cache_dtype",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "kv_sharing_fast_prefill",
    "prefix_caching_hash_algo",
)
_ATTENTION = ("backend", "backend_per_kind", "indexer_kv_dtype", "use_non_causal")
_RANKS = ("world_size", "tp_size", "pp_size", "pcp_size", "dcp_size")
_LAYOUT = (
    "groups",
    "cache",
    "worker_kv_bytes_per_block",
    "kv_cache_layout",
    "replicated_layout",
    "canonical_layout",
    "canonical_kv_replicas",
)


def facts_of(offloading: Any, page_len: int) -> dict[str, object]:
    """A page holds the bytes of every worker, so their number counts and no rank does."""
    engine = _engine_config()
    load, draft = engine.load_config, engine.speculative_config
    draft_model = draft and draft.draft_model_config
    return {
        "model": _model(engine.model_config, load.download_dir),
        "draft": draft_model and _model(draft_model, load.download_dir),
        "has_random_weights": load.load_format == "dummy",
        "cache": _some(engine.cache_config, _CACHE),
        "attention": _some(engine.attention_config, _ATTENTION),
        "dtype": offloading.model.dtype,
        "ranks": _some(offloading.parallel, _RANKS),
        "interleave": engine.parallel_config.cp_kv_cache_interleave_size,
        "layout": _some(offloading, _LAYOUT),
        "page_len": page_len,
    }


def _model(config: Any, download_dir: str | None) -> object:
    # A branch's name carries the commit that vLLM has resolved it to.
    revision = getattr(config.revision, "resolved", config.revision)
    weights = weights_of(config.model, revision, download_dir)
    # Some rotary embeddings, such as LongRoPE, choose their scale by the longest request.
    rope = str(getattr(config.hf_text_config, "rope_parameters", None))
    length = config.max_model_len if "longrope" in rope or "dynamic" in rope else None
    return _some(config, _MODEL), config.hf_config.to_dict(), weights, length


def _some(config: Any, names: tuple[str, ...]) -> dict[str, object]:
    return {name: getattr(config, name) for name in names}


def _engine_config() -> Any:
    """The configuration of the connector that is making the tier, from that caller's frame.

    vLLM hands a tier the model's name, but not its revision or quantization, and it sets no current
    configuration in the scheduler's process.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(config := frame.f_locals.get("vllm_config"), VllmConfig):
            return config
    raise UnsupportedError(
        "MemlaneTier can't tell which model its pages are for; vLLM's OffloadingConnector must be "
        "what makes it",
        "Unsupported",
    )
