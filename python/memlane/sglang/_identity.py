"""Everything in SGLang's configuration that decides what a page's bytes mean."""

from typing import Any

from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from .._engines import weights_of

_ARGUMENTS = (
    "kv_cache_dtype",
    "indexer_kv_cache_dtype",
    "qsa_indexer_dtype",
    "quantization_param_path",
    "modelopt_quant",
    "model_impl",
    "json_model_override_args",
)
_SHAPE = ("layout", "dtype", "page_size", "size_per_token", "storage_format_tag")
_HEADS = ("start_layer", "end_layer", "layer_num", "head_num", "head_dim", "v_head_dim")


def model_facts(config: Any) -> tuple[str, dict[str, object]]:
    """The model's path, and what all the ranks of a server have in common."""
    model = runtime_context.process_model_config()
    arguments, draft = runtime_context.get_model(), runtime_context.get_spec()
    draft_path, draft_revision = (
        draft.speculative_draft_model_path,
        draft.speculative_draft_model_revision,
    )
    return model.model_path, {
        # SGLang puts the type of the keys and values in this name.
        "name": config.model_name,
        "revision": model.revision,
        "weights": weights_of(model.model_path, model.revision, arguments.download_dir),
        "weight_version": runtime_context.get_serving().weight_version,
        "has_random_weights": arguments.load_format == "dummy",
        "config": model.hf_config.to_dict(),
        "dtype": model.dtype,
        "quantization": model.quantization,
        "arguments": {name: getattr(arguments, name) for name in _ARGUMENTS},
        "attention": runtime_context.attention_backends(),
        "draft": [
            draft.speculative_algorithm,
            draft.speculative_draft_model_quantization,
            draft_path,
            draft_path and weights_of(draft_path, draft_revision, arguments.download_dir),
        ],
        "ranks": [config.tp_size, config.pp_size, config.attn_cp_size, config.dcp_size],
    }


def pool_facts(config: Any, name: str, pool: Any) -> dict[str, object]:
    """Whose part of the model a host pool holds, and in what layout."""
    is_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
    # Where ranks have the same keys and values, as with MLA, one writes them for all. Even then
    # each has recurrent states of its own, and its own heads of a draft model.
    is_shared = config.is_rank_replicated and not (
        name == PoolName.MAMBA or (is_draft and isinstance(pool, MHATokenToKVPoolHost))
    )
    tp_rank = None if is_shared else config.tp_rank
    return {
        "name": name,
        "kind": type(pool).__name__,
        "rank": [tp_rank, config.pp_rank, config.attn_cp_rank, config.dcp_rank],
        "shape": {it: getattr(pool, it, None) for it in _SHAPE + _HEADS},
    }
