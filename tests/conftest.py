import gc
import logging
import os

import pytest
import torch

from bdlrun.settings import data_folder

pytest_plugins = ["tests.commands"]

REAL_DATA = data_folder()
# No test may reach a real address. The download tests lift this for their own local server.
os.environ["BDLRUN_OFFLINE"] = "1"


def pytest_collection_finish():
    """The garbage collector would spend much of the run on torch's and pytest's own objects."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def real_data():
    """`real_data("MNIST")` gives the data folder, or skips if it lacks that dataset."""

    def folder_with(*names):
        for name in names:
            if not (REAL_DATA / name).exists():
                reason = f"needs the real {name} data in {REAL_DATA}"
                if os.environ.get("BDLRUN_REQUIRE_DATA"):
                    pytest.fail(reason)
                pytest.skip(reason)
        return REAL_DATA

    return folder_with


@pytest.fixture(autouse=True)
def seeded_layers():
    """Layers draw their first weights from torch's own generator."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def library_logging():
    """The command line takes over the `bdlrun` logger. Give it back, so that caplog sees it."""
    yield
    logger = logging.getLogger("bdlrun")
    logger.handlers.clear()
    logger.propagate = True
    logger.setLevel(logging.NOTSET)
