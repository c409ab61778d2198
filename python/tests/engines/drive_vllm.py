"""Runs vLLM's scheduler, connector, tiers and loaders on the CPU.

No model runs. In the GPU's place, this module does the scheduler's copies to and from the CPU
tier, with bytes that follow from the tokens.
"""

import contextlib
import hashlib
import tempfile
import time

import numpy
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

BLOCK = 32


@contextlib.contextmanager
def _configured(model, **arguments):
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 512}
    config = EngineArgs(model=model, **settings | arguments).create_engine_config()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
        yield config


def weights(model, **arguments):
    """The loader's class, and a digest of each parameter that it has filled."""
    with _configured(model, **arguments) as config:
        loader = get_model_loader(config.load_config)
        with set_default_torch_dtype(config.model_config.dtype):
            built = loader.create_model(config, config.model_config)
            # What follows this step, packing the weights for the kernels, needs those kernels.
            loader.load_weights(built, config.model_config)
    digests = {
        name: hashlib.sha256(it.detach().flatten().view(torch.uint8).numpy()).hexdigest()
        for name, it in built.named_parameters()
    }
    return {"loader": type(loader).__name__, "digests": digests}


def _scheduler(model, tier, arguments):
    transfer = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={
            "spec_name": "TieringOffloadingSpec",
            "cpu_bytes_to_use": 4 << 20,
            "secondary_tiers": [{"type": "MemlaneTier", "module_path": "memlane.vllm"} | tier],
        },
    )
    settings = {"kv_transfer_config": transfer, "block_size": BLOCK, "async_scheduling": False}
    with _configured(model, **settings | arguments) as config:
        with set_default_torch_dtype(config.model_config.dtype):
            get_model_loader(config.load_config).create_model(config, config.model_config)
        layers = get_kv_cache_layer_configs(config)
    resolve_kv_cache_layout(config, [["LBHNC"]], list(layers.values()))
    groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
    plan, _ = kv_cache_planning.plan_kv_cache(config, [layers], [16 << 20], groups)
    config.cache_config.num_gpu_blocks = plan.num_blocks
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
    plan.hash_block_size = sizes[1]
    plan.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
        plan, config, *sizes
    )
    return Scheduler(config, plan, StructuredOutputManager(config), *sizes)


class _Server:
    def __init__(self, model, tier, arguments):
        self.scheduler = _scheduler(model, tier, arguments)
        self.manager = self.scheduler.connector.connector_scheduler.manager
        (self.tier,) = self.manager.secondary_tiers
        hashing = get_hash_fn_by_name(self.scheduler.cache_config.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(hashing)
        self.block = self.scheduler.block_size
        self.hasher = kv_cache_utils.get_request_block_hasher(self.block, hashing)
        self.prompts, self.restored, self.steps = {}, {}, 0

    def answer(self, prompt):
        """Runs a request to its end. Says how many of its tokens came from the offloading tiers."""
        name = str(len(self.prompts))
        self.prompts[name], self.restored[name] = prompt, 0
        sampling = SamplingParams(max_tokens=1)
        self.scheduler.add_request(Request(name, prompt, sampling, None, block_hasher=self.hasher))
        deadline = time.monotonic() + 60
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline, "the scheduler never finishes the request"
            self.step()
            time.sleep(0.001)
        return self.restored[name]

    def step(self):
        self.steps += 1
        output = self.scheduler.schedule()
        jobs, done = output.kv_connector_metadata, OffloadingWorkerMetadata(ready_ranks={0})
        for job in jobs.store_jobs.values():
            for chunk, wanted in self._chunks(job.req_id, job.src_spec, job.dst_spec):
                chunk[:] = wanted
        for job in jobs.load_jobs.values():
            for chunk, wanted in self._chunks(job.req_id, job.dst_spec, job.src_spec):
                assert numpy.array_equal(chunk, wanted), "a page came back with other bytes"
                self.restored[job.req_id] += self.block
        for number in [*jobs.store_jobs, *jobs.load_jobs]:
            done.mark_completed(number)
        arrived = {job.req_id for job in jobs.load_jobs.values() if not job.sync}
        names = list(output.num_scheduled_tokens)
        result = ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=[[0] for _ in names],
            kv_connector_output=KVConnectorOutput(
                finished_recving=arrived, kv_connector_worker_meta=done
            ),
        )
        self.scheduler.update_from_output(output, result)

    def _chunks(self, name, gpu, cpu):
        memory = numpy.asarray(self.manager.primary_tier.get_kv_memoryview()).view(numpy.uint8)
        for place, chunk in enumerate(cpu.chunk_ids, gpu.block_indices[0] + 1):
            random = numpy.random.default_rng(self.prompts[name][: place * self.block])
            yield memory[chunk], random.integers(256, size=memory.shape[1], dtype=numpy.uint8)


class _BadDisk:
    """memlane's cache, with transfers that fail, or calls that stall for 20 scheduler steps."""

    def __init__(self, server, fault):
        self._cache, self._server, self._fault = server.tier.cache, server, fault

    def __getattr__(self, name):
        if self._fault == "failing" and name in ("put_spans", "load_spans"):
            from memlane import IoError

            raise IoError("the disk has failed")
        if self._fault == "stalling" and name in ("contains", "put_spans", "load_spans"):
            steps, deadline = self._server.steps, time.monotonic() + 20
            while self._server.steps < steps + 20:
                assert time.monotonic() < deadline, "the scheduler waits for the disk"
                time.sleep(0.001)
        return getattr(self._cache, name)


def serve(model, tier, prompts, between=None, disk=None, **arguments):
    """Says for each prompt how many tokens were restored. `between` happens after each."""
    server = _Server(model, tier, arguments)
    if disk == "closed":
        server.tier.cache.close()
    elif disk:
        server.tier.cache = _BadDisk(server, disk)
    restored = []
    try:
        for prompt in prompts:
            restored.append(server.answer(prompt))
            if between == "reset":
                assert server.scheduler.reset_prefix_cache(reset_connector=True)
    finally:
        server.scheduler.shutdown()
    return restored
