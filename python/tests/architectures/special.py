"""The settings that no general rule gives, by the type of the model or of its part."""

_TWO_LAYERS = {"num_hidden_layers": 2}
_HYBRID = _TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]}
_SLIDING = {"sliding_window": 4}

SPECIAL = {
    "bailing_hybrid": {"num_experts_per_token": 2},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 24, "moe_top_k": 2},
        "num_key_value_heads": 2,
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma": {
        "vision_config": _TWO_LAYERS
        | {"model_type": "gemma4_vision", "hidden_size": 64, "intermediate_size": 80}
        | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
        | {"position_embedding_size": 64}
    },
    "dots3_note_audio_encoder": {"adapter_input_size": 64},
    "flint": {"mlp_only_layers": [0]},
    "granitemoehybrid": _HYBRID,
    # With fewer layers it needs SciPy.
    "inkling_vision": {
        "n_layers": 3,
        "num_hidden_layers": 3,
        "patch_size": 2,
        "temporal_patch_size": 2,
    },
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": _TWO_LAYERS
    | {"layer_types": ["sliding_attention", "indexed_attention"], "mlp_only_layers": [0]}
    | {"index_layers": [1], "kv_source_layers": [0, 1], "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    # Otherwise it has layers that it doesn't register, and so neither saves nor loads.
    "mask2former": {"feature_size": 64, "hidden_dim": 64},
    "muse_spark_audio": {"num_hidden_layers": 4, "patch_sizes": [16, 6, 5, 4]},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "step3p5": _SLIDING,
    "vitpose_backbone": {"part_features": 16, "num_experts": 2},
}
