import os

import pytest
import torch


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
