"""Runs PyTorch's own distributed tests on a rank, each in a new process group.

Their harness starts an interpreter for each rank of each test, and knows backends by name. This one
keeps its processes, and lifts the skips that only ask for a name.
"""

import functools
import inspect
import os
import re
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist

SIZE = 0

# The tests that don't apply, by a pattern for their names.
NOT_OURS = {
    r"mixed_backend": "makes groups on Gloo and NCCL, and none on ours",
    r"profil": "looks for Gloo's or NCCL's own profiler events",
    r"monitored_barrier|barrier_timeout": "expects the wording of Gloo's errors",
}

# These take their GPU from a table, so ranks can share one.
SHARE_A_GPU = re.compile(r"test_(all_|broadcast_|reduce_|gather_|scatter_|barrier_)\w*cuda\w*")


def set_size(rank, size):
    global SIZE
    SIZE = size


def has_gpus(test):
    gpus = torch.cuda.device_count()
    if (
        gpus
        and SHARE_A_GPU.fullmatch(test.__name__)
        and "multigpu_helper" in inspect.getsource(test)
    ):
        return True
    return gpus >= SIZE or bool(gpus and test.__name__ == "test_sparse_all_reduce_sum_cuda")


def lack():
    return "needs a GPU for each rank" if torch.cuda.device_count() else "needs a GPU"


class Name(str):
    """Where a test's body branches on the backend, ours takes Gloo's branch."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("memlane", "gloo")

    def __ne__(self, other):
        return not self == other


@functools.cache
def suite():
    os.environ.update(BACKEND="memlane", WORLD_SIZE=str(SIZE))
    from torch.testing._internal import common_distributed, common_utils

    skip_if = common_utils.skip_but_pass_in_sandcastle_if

    def unless_by_name(condition, reason):
        return skip_if(condition and not re.search("(?i)nccl|gloo|mpi|backend", reason), reason)

    def needing(reason, is_met):
        return lambda test: test if is_met(test) else unittest.skip(reason)(test)

    gpus, lacking = torch.cuda.device_count(), lack()
    common_utils.skip_but_pass_in_sandcastle_if = unless_by_name
    common_utils.skip_but_pass_in_sandcastle = functools.partial(unless_by_name, True)
    common_distributed.skip_if_small_worldsize = needing("needs three ranks", lambda _: SIZE > 2)
    common_distributed.skip_if_no_gpu = needing(lacking, has_gpus)
    common_distributed.skip_if_lt_x_gpu = lambda count, allow_cpu=False: needing(
        lacking, lambda _: gpus >= max(count, SIZE) or (allow_cpu and not gpus)
    )
    common_distributed.init_multigpu_helper = lambda size, _: {
        rank: [rank % max(gpus, 1)] for rank in range(size)
    }
    if gpus:
        set_device = torch.cuda.set_device
        torch.cuda.set_device = lambda it: set_device(it % gpus if isinstance(it, int) else it)
    for backends in common_distributed.DistTestCases.backend_feature.values():
        backends.add("memlane")
    from torch.testing._internal.distributed import distributed_test as theirs

    theirs.BACKEND = Name("memlane")

    class Suite(theirs.DistributedTest._DistTestBase, common_utils.TestCase):
        world_size = SIZE

    return theirs, Suite, common_distributed.TEST_SKIPS


def names(rank):
    return unittest.defaultTestLoader.getTestCaseNames(suite()[1])


def run(rank, name, directory):
    """Gives the reason for skipping it, or `None` if it has passed."""
    theirs, Suite, skips = suite()
    case = Suite(name)
    test = getattr(case, name)
    if getattr(test, "__unittest_skip__", False):
        return test.__unittest_skip_why__
    for pattern, reason in NOT_OURS.items():
        if re.search(pattern, name):
            return reason
    # Some relied on their skip by name to tell that there are GPUs.
    if re.search("cuda|nccl|irecv_op_err", name) and not has_gpus(test):
        return lack()
    case.rank, case.file_name = rank, os.path.join(directory, "store")
    case.init_method = f"file://{case.file_name}"
    os.environ["TEMP_DIR"] = directory
    theirs.INIT_METHOD = f"file://{directory}/second-store"
    theirs.Barrier.barrier_id = 0
    timeout = timedelta(seconds=theirs.CUSTOM_PG_TIMEOUT.get(name, 30))
    dist.init_process_group("memlane", case.init_method, timeout, SIZE, rank)
    torch.manual_seed(1234)
    try:
        case._barrier()
        test()
        case._barrier()
    except unittest.SkipTest as skip:
        return str(skip)
    except SystemExit as exit:
        return next(skip.message for skip in skips.values() if skip.exit_code == exit.code)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return None
