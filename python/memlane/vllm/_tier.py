"""A cache as a secondary tier of vLLM's KV offloading."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy
from vllm.logger import init_logger
from vllm.v1.kv_offload.base import Locality, LookupResult, Medium, ReqContext
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager, TransferJob

from .._engines import Spans, open_cache, put_absent
from .._errors import Error
from ._identity import facts_of

# vLLM shows only the loggers under its own.
_log = init_logger(f"vllm.{__name__}")

_LOADS_AT_ONCE = 4
# The seconds that the scheduler waits for a request's lookup, which usually spares it a step.
_LOOKUP_WAIT = 0.002


@dataclass
class _Request:
    """The state of the page lookups of one running request."""

    has: dict[bytes, bool] = field(default_factory=dict)
    lookup: Future[dict[bytes, bool]] | None = None


class MemlaneTier(SecondaryTierManager):
    """Keeps the chunks of vLLM's CPU tier in a `memlane.Cache`, as one page each.

    vLLM calls it from the scheduler, under its manager's lock. So the cache is only ever called on
    the tier's own threads.
    """

    medium = Medium.STORAGE
    # The CPU tier's memory is touched only by jobs, so it needn't be pinned yet.
    allows_deferred_primary = True

    def __init__(
        self,
        offloading_spec: Any,
        parent_ctx: Any,
        tier_type: str,
        backpressure_detector: Any = None,
        access_mode: str = "readwrite",
        locality: str = "LOCAL",
        **options: Any,
    ) -> None:
        super().__init__(offloading_spec, parent_ctx, tier_type, backpressure_detector, access_mode)
        self.locality = Locality(locality)
        self._memory = parent_ctx.kv_view
        self._address = numpy.asarray(self._memory).ctypes.data
        config = offloading_spec.config
        facts = facts_of(config, self.block_size_bytes)
        self.cache = open_cache("vllm", config.model.name, facts, options)
        self._lookups = ThreadPoolExecutor(1, "memlane-lookup")
        self._loads = ThreadPoolExecutor(_LOADS_AT_ONCE, "memlane-load")
        # One thread keeps a request's stores ahead of the touch that follows them.
        self._stores = ThreadPoolExecutor(1, "memlane-store")
        self._jobs: list[tuple[TransferJob, Future[JobResult]]] = []
        self._requests: dict[str, _Request] = {}

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._requests.pop(req_context.req_id, None)
        if keys := list(req_context.get_prefix_keys(None)):
            self._stores.submit(self._touch, keys)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        request = self._requests.setdefault(req_context.req_id, _Request())
        if key not in request.has and not request.lookup:
            # vLLM will ask for the request's other keys next.
            keys = {key, *req_context.get_prefix_keys(None)}.difference(request.has)
            request.lookup = self._lookups.submit(self._look_up, list(keys))
            wait([request.lookup], _LOOKUP_WAIT)
        if request.lookup and request.lookup.done():
            request.has = request.lookup.result() | request.has
            request.lookup = None
        if key not in request.has:
            return LookupResult.RETRY
        return LookupResult.HIT if request.has[key] else LookupResult.MISS

    def submit_store(self, job_metadata: TransferJob) -> None:
        self._submit(self._stores, self._store, job_metadata)

    def submit_load(self, job_metadata: TransferJob) -> None:
        self._submit(self._loads, self._load, job_metadata)

    def get_finished_jobs(self) -> list[JobResult]:
        results, running = [], []
        for job, future in self._jobs:
            if not future.done():
                running.append((job, future))
                continue
            result = future.result()
            if request := self._requests.get(job.req_context.req_id):
                _learn(request, job, result)
            results.append(result)
        self._jobs = running
        return results

    def drain_jobs(self) -> None:
        wait([future for _, future in self._jobs])

    def shutdown(self) -> None:
        self._lookups.shutdown(cancel_futures=True)
        self._loads.shutdown()
        self._stores.shutdown()
        self.cache.close()

    def _submit(
        self,
        threads: ThreadPoolExecutor,
        move: Callable[[list[bytes], Spans], tuple[list[bool], int]],
        job: TransferJob,
    ) -> None:
        future: Future[JobResult]
        if job.materialize():
            future = threads.submit(self._run, move, job)
        else:
            # The CPU tier has no room. vLLM knows that, and expects to hear of a success.
            future = Future()
            future.set_result(JobResult(job.job_id, success=True))
        self._jobs.append((job, future))

    def _run(
        self, move: Callable[[list[bytes], Spans], tuple[list[bool], int]], job: TransferJob
    ) -> JobResult:
        keys, size, start = list(job.keys), self.block_size_bytes, time.monotonic()
        spans = [[(self._address + int(chunk) * size, size)] for chunk in job.chunk_ids]
        try:
            outcomes, moved = move(keys, spans)
        except Error as error:
            _log.warning("A transfer of %d pages has failed: %s", len(keys), error)
            outcomes, moved = [False] * len(keys), 0
        good = [key for key, is_good in zip(keys, outcomes, strict=True) if is_good]
        end = time.monotonic()
        return JobResult(
            job.job_id,
            success=all(outcomes),
            successful_keys=good if job.is_promotion and not all(outcomes) else None,
            transfer_time=end - start,
            transfer_bytes=moved * size,
            finished_at=end,
        )

    def _look_up(self, keys: list[bytes]) -> dict[bytes, bool]:
        try:
            return dict(zip(keys, self.cache.contains(keys), strict=True))
        except Error as error:
            _log.warning_once("A lookup has failed, and counts as a miss: %s", str(error))
            return dict.fromkeys(keys, False)

    def _store(self, keys: list[bytes], spans: Spans) -> tuple[list[bool], int]:
        def put(places: list[int]) -> list[bool]:
            new = [keys[at] for at in places], [spans[at] for at in places]
            return self.cache.put_spans(*new, owner=self._memory).wait()

        before = self.cache.contains(keys)
        after = put_absent(before, put)
        return after, sum(after) - sum(before)

    def _load(self, keys: list[bytes], spans: Spans) -> tuple[list[bool], int]:
        loaded = self.cache.load_spans(keys, spans, owner=self._memory).wait()
        return loaded, sum(loaded)

    def _touch(self, keys: Sequence[bytes]) -> None:
        try:
            self.cache.touch(keys)
        except Error as error:
            _log.warning_once("A prefix can't be marked as used: %s", str(error))


def _learn(request: _Request, job: TransferJob, result: JobResult) -> None:
    if job.is_promotion and not result.success:
        # A failing disk's index may still list these, and vLLM would then ask for them for ever.
        failed = set(job.keys).difference(result.successful_keys or ())
        request.has.update(dict.fromkeys(failed, False))
    elif result.success and not job.is_promotion:
        # The request needs its own pages again if it is preempted.
        request.has.update(dict.fromkeys(job.keys, True))
