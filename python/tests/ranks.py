"""Real processes that run a test's functions. They fork from a server that has PyTorch loaded."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from memlane._native import DeviceStream
from memlane.torch import _distributed_tensors as tensors

CONTEXT = multiprocessing.get_context("forkserver")
# DDP imports Dynamo, which might start CUDA, and that doesn't survive a fork.
CONTEXT.set_forkserver_preload(
    ["torch", "pytest", *([] if torch.cuda.is_available() else ["torch._dynamo"])]
)


def _serve(pipe):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    while job := pipe.recv():
        try:
            pipe.send((True, job[0](*job[1])))
        except BaseException:
            pipe.send((False, traceback.format_exc(limit=-5)))


def _in_group(rank, size, path, timeout, function, arguments):
    limit = timedelta(seconds=timeout)
    dist.init_process_group("memlane", f"file://{path}", limit, size, rank)
    try:
        return function(rank, *arguments)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


class Ranks:
    """They serve one test after another, and are replaced if one dies or hangs."""

    def __init__(self, size, context=CONTEXT):
        self.size, self.context, self.processes, self.pipes = size, context, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def start(self, function, *arguments):
        """Has each call `function(rank, *arguments)`."""
        if not all(process.is_alive() for process in self.processes):
            self.kill()
        while len(self.processes) < self.size:
            ours, theirs = self.context.Pipe()
            process = self.context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)
        for rank, pipe in enumerate(self.pipes):
            pipe.send((function, (rank, *arguments)))

    def results(self, dying=(), patience=90):
        results, failures, deadline = [], [], time.monotonic() + patience
        for rank, pipe in enumerate(self.pipes):
            try:
                is_ready = pipe.poll(max(0, deadline - time.monotonic()))
                is_ok, result = pipe.recv() if is_ready else (False, "it hangs")
            except (EOFError, ConnectionError):
                self.processes[rank].join()
                is_ok, result = rank in dying, f"it ended with {self.processes[rank].exitcode}"
            if not is_ok:
                failures.append(f"rank {rank}: {result}")
                deadline = min(deadline, time.monotonic() + 2)
            results.append(result)
        if failures:
            if "it hangs" in results:
                self.kill()
            raise AssertionError("\n".join(failures))
        return results

    def alone(self, function, *arguments, dying=()):
        """Each one's result, with no process group."""
        self.start(function, *arguments)
        return self.results(dying)

    def run(self, function, *arguments, dying=(), timeout=30):
        """Each one's result, in a new process group."""
        with tempfile.TemporaryDirectory() as directory:
            path = os.path.join(directory, "store")
            return self.alone(_in_group, self.size, path, timeout, function, arguments, dying=dying)


def pass_for_a_host(rank, settings=()):
    """Ranks on one GPU then talk through NCCL, over loopback."""
    os.environ.update(MEMLANE_HOST_ID=str(rank), NCCL_HOSTID=f"host-{rank}", NCCL_IB_DISABLE="1")
    os.environ.update(settings, NCCL_SOCKET_IFNAME="lo")


def interrupt_soon():
    """Presses Ctrl-C from a Python thread, which runs only if the wait has released the GIL."""
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()


def device_path_on_cpu(is_on):
    """Sends CPU tensors down the path of a GPU's, through the host backend."""
    usual = vars(tensors).setdefault("usual_stream_on", tensors.stream_on)
    stream = DeviceStream("cpu", 0) if is_on else None
    tensors.stream_on = (lambda _: stream) if is_on else usual


def on_path(rank, path, function, *arguments):
    """Calls `function(rank, device, *arguments)`, for `cpu`, `cuda` or `host-backend`."""
    device_path_on_cpu(path == "host-backend")
    try:
        return function(rank, torch.device("cuda:0" if path == "cuda" else "cpu"), *arguments)
    finally:
        device_path_on_cpu(False)
