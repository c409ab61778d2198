"""Cases that share their set-up are a job, and each job has a process of its own.

So a crash, a hang or a broken CUDA context ends only that job. All start at once, since importing
takes longer than many cases do, and none measures until every other is idle.
"""

import importlib
import multiprocessing
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

from harness import Failed, Outcome, Settings, Skipped, describe

ALLREDUCE_RANKS = (2, 4, 8, 16)
ALLREDUCE_SIZES = (8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)
THREADED_RANKS, THREADED_SIZES = ALLREDUCE_RANKS[:2], ALLREDUCE_SIZES[-3:]
# The budgets at which decoding stands beside accelerate's, in hundredths of the model.
SHARES = (100, 90, 50, 25, 10)


@dataclass(frozen=True)
class Job:
    module: str
    function: str
    """It takes the settings and returns the outcomes, which it measures as they are asked for."""
    cases: tuple[str, ...]
    uses_device: bool = True


JOBS = (
    Job("loaders", "cases", ("load-warm", "load-cold")),
    Job("offload", "from_host", ("offload-ceiling", "offload-host")),
    Job("offload", "from_disk", ("offload-disk",)),
    Job(
        "decoding",
        "llama",
        ("decode-fits", "decode-90", "decode-graph", *(f"budget/llama/{it}" for it in SHARES)),
    ),
    Job(
        "decoding",
        "mixture",
        ("experts", "experts-graph", *(f"budget/mixture/{it}" for it in SHARES)),
    ),
    Job("prefixes", "cases", ("prefix-restore",)),
    Job("train_steps", "lora", ("train-lora/2048", "train-lora/8192")),
    Job("train_steps", "full", ("train-optimizer", "train-activations")),
    Job("diffusion", "cases", ("diffusion-step",)),
    Job("beside_uploads", "cases", ("product-beside-uploads", "product-beside-uploads/both")),
    Job(
        "sleep_wake",
        "cases",
        (
            "sleep-wake-host",
            "sleep-wake-host/first-sleep",
            "sleep-wake-host/peer-defaults",
            "sleep-wake-disk",
        ),
    ),
    Job(
        "collectives",
        "cases",
        tuple(f"allreduce/{ranks}/{size}" for ranks in ALLREDUCE_RANKS for size in ALLREDUCE_SIZES),
        uses_device=False,
    ),
    Job(
        "collectives",
        "with_threads",
        tuple(
            f"allreduce-threads/{ranks}/{size}"
            for ranks in THREADED_RANKS
            for size in THREADED_SIZES
        ),
        uses_device=False,
    ),
)


class Worker:
    """A job's process. It sends None when it is ready, and again after its outcomes."""

    def __init__(self, job: Job, settings: Settings, patience: float) -> None:
        self.left = list(settings.wanted)
        self.patience = patience
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, settings, theirs))
        self.process.start()
        theirs.close()

    def get_ready(self) -> None:
        """If it doesn't, `outcomes` tells."""
        self.pipe.poll(self.patience)

    def outcomes(self) -> Iterator[Outcome]:
        deadline = time.monotonic() + self.patience
        try:
            self._receive(deadline)
            self.pipe.send("start")
            while (outcome := self._receive(deadline)) is not None:
                if outcome.case in self.left:
                    self.left.remove(outcome.case)
                    yield outcome
        except TimeoutError:
            why = f"it took more than {self.patience:g} s; raise --timeout or lower --scale"
            yield from (Failed(case, why) for case in self.left)
        except (EOFError, ConnectionError):
            self.process.join(5)
            why = f"its process ended with status {self.process.exitcode}"
            yield from (Failed(case, why) for case in self.left)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def _receive(self, deadline: float) -> Outcome | None:
        if not self.pipe.poll(max(0, deadline - time.monotonic())):
            raise TimeoutError
        outcome: Outcome | None = self.pipe.recv()
        return outcome


def _serve(job: Job, settings: Settings, pipe: Connection) -> None:
    try:
        outcomes = _prepare(job, settings)
    except Exception as error:
        outcomes = _none_because(error, settings)
    pipe.send(None)
    pipe.recv()
    try:
        for outcome in outcomes:
            pipe.send(outcome)
    except Exception as error:
        for outcome in _none_because(error, settings):
            pipe.send(outcome)
    pipe.send(None)


def _prepare(job: Job, settings: Settings) -> Iterable[Outcome]:
    import torch

    if job.uses_device and settings.device == "cuda":
        if not torch.cuda.is_available():
            return [Skipped(case, "it needs a GPU") for case in settings.wanted]
        torch.cuda.synchronize()
    torch.set_grad_enabled(False)
    outcomes: Iterable[Outcome] = getattr(importlib.import_module(job.module), job.function)(
        settings
    )
    return outcomes


def _none_because(error: Exception, settings: Settings) -> list[Outcome]:
    peers = ("accelerate", "diffusers", "peft", "safetensors", "transformers")
    if isinstance(error, ModuleNotFoundError) and error.name in peers:
        return [Skipped(case, f"{error.name} isn't installed") for case in settings.wanted]
    traceback.print_exception(error)
    return [Failed(case, describe(error)) for case in settings.wanted]
