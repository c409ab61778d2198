import os
import signal

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("is slow; add --slow to run it")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    # A shell's background job starts with SIGINT ignored, and Python then installs no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def need_gpu():
    if not torch.cuda.is_available():
        if os.environ.get("MEMLANE_TEST_NEEDS_GPU") == "1":
            pytest.fail("MEMLANE_TEST_NEEDS_GPU asks for a GPU, and PyTorch finds none")
        pytest.skip("needs a GPU")


@pytest.fixture
def gpu():
    need_gpu()
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def deterministic():
    """On CUDA, many mixtures would add up their experts' results in any order."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
