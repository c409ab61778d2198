"""vLLM's load format `memlane`."""

import copy
import re
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader import default_loader, weight_utils
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from .._errors import UnsupportedError
from .._native import bytes_of
from ._weights import read_weights

_STAGING = "1GiB"


class MemlaneLoader(default_loader.DefaultModelLoader):
    """vLLM's default loader, with memlane as the reader of the files that it picks.

    Its extra configuration has `staging`: the device memory through which the tensors pass.
    """

    counter_before_loading_weights: float

    def __init__(self, load_config: Any) -> None:
        # The default loader finds files only for the formats and options that it knows.
        theirs = copy.copy(load_config)
        theirs.load_format = "auto"
        theirs.model_loader_extra_config = dict(load_config.model_loader_extra_config)
        self._staging = bytes_of(theirs.model_loader_extra_config.pop("staging", _STAGING))
        self._device = torch.device("cpu")
        super().__init__(theirs)

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Any:
        gpus = (it.device for it in model.parameters() if it.is_cuda and torch.version.cuda)
        self._device = next(gpus, torch.device("cpu"))
        return super().get_all_weights(model_config, model)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if self.load_config.safetensors_load_strategy == "torchao":
            message = "the load format memlane can't rebuild torchao's tensors; use the format auto"
            raise UnsupportedError(message, "Unsupported")
        files = self._files_of(source)
        if self.load_config.release_weight_page_cache:
            weight_utils.record_checkpoint_files(files)
        if not self.counter_before_loading_weights:
            self.counter_before_loading_weights = time.perf_counter()

        def is_wanted(name: str) -> bool:
            return not should_skip_weight(name, self.local_expert_ids)

        for name, tensor in read_weights(files, self._device, self._staging, is_wanted):
            yield source.prefix + name, tensor

    def _files_of(self, source: Any) -> list[str]:
        folder, files, are_safetensors, index = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        if are_safetensors and (prefixes := self._encoder_only_lm_prefixes) is not None:
            files = weight_utils.filter_mm_encoder_only_safetensors_files(
                files, folder, index, prefixes, weights_mapper=self._encoder_only_weights_mapper
            )
        if are_safetensors and (is_unused := source.is_unused_weight) is not None:
            files = weight_utils.filter_safetensors_files_by_weight_name(files, is_unused)
        # Shard 2 comes before shard 10.
        return sorted(files, key=lambda it: re.sub(r"\d+", lambda run: run[0].zfill(20), it))
