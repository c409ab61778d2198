import os
import signal

import pytest
import torch


def pytest_configure():
    # A shell's background job starts with SIGINT ignored, and Python then installs no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def need_gpu():
    if not torch.cuda.is_available():
        if os.environ.get("MEMLANE_TEST_GPU") == "1":
            pytest.fail("MEMLANE_TEST_GPU asks for a GPU, and PyTorch finds none")
        pytest.skip("needs a GPU")


@pytest.fixture
def gpu():
    need_gpu()
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else torch.device("cpu")
