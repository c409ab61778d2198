"""Asks an engine's factories for the plug-ins, in ways that older releases have too."""

import types


def vllm_loader(load_format):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return type(get_model_loader(LoadConfig(load_format=load_format))).__name__


def vllm_tier():
    from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory

    SecondaryTierFactory.get_tier_class({"type": "MemlaneTier", "module_path": "memlane.vllm"})


def sglang_backend():
    from sglang.srt.mem_cache.storage import StorageBackendFactory

    extra = {
        "backend_name": "memlane",
        "module_path": "memlane.sglang",
        "class_name": "MemlaneStorage",
    }
    StorageBackendFactory.create_backend("dynamic", types.SimpleNamespace(extra_config=extra), None)
