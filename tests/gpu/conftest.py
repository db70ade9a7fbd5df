import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from unittest import mock

import pytest
import torch


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def triton():
    if find_spec("triton") is None:
        pytest.skip("needs triton")


@pytest.fixture(scope="session")
def interpreted(triton):
    """`interpreted(function, *args)` calls it where Triton's kernels run on the CPU.

    That takes a process of its own, since Triton reads the switch when it is imported.
    """
    from tests.gpu.interpreter import can_loop

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            if not pool.submit(can_loop).result():
                pytest.skip("this Triton's interpreter does not work with this NumPy")
        yield lambda function, *args: pool.submit(function, *args).result()
