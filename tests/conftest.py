import gc
import logging
import math
import os
import signal
from dataclasses import replace
from functools import cache

import pytest
import torch

from bdlrun.core import effort
from bdlrun.experiment import learning
from bdlrun.experiment.caches import cache_folder
from bdlrun.settings import data_folder

pytest_plugins = ["tests.commands"]

REAL_DATA = data_folder()
BRIEF_EFFORT = effort.Effort(
    prior_rounds=30,
    auto_steps=400,
    reference_seconds=0,
    reference_passes=10_000,
    compile_seconds=math.inf,
)
# No test may reach a real address. The download tests lift this for their own local server.
os.environ["BDLRUN_OFFLINE"] = "1"
# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
def brief_effort(request):
    """Priors, references and compiling take long, so the defaults spend little on them in tests.

    The marker `effort` raises single limits, and `full_length` gives those that users have.
    """
    limits = effort.Effort()
    if not request.node.get_closest_marker("full_length"):
        marker = request.node.get_closest_marker("effort")
        limits = replace(BRIEF_EFFORT, **(marker.kwargs if marker else {}))
    with effort.using(limits):
        yield


@pytest.fixture(autouse=True)
def no_real_priors(monkeypatch, tmp_path_factory):
    """Each test learns its own, and leaves none beside the real data."""
    own = cache(lambda: tmp_path_factory.mktemp("priors"))

    def folder(config, name):
        found = cache_folder(config, name)
        return own() if found.parent == REAL_DATA.absolute() else found

    monkeypatch.setattr(learning, "cache_folder", folder)


@pytest.fixture(autouse=True)
def library_logging():
    """The command line takes over the `bdlrun` logger. Give it back, so that caplog sees it."""
    yield
    logger = logging.getLogger("bdlrun")
    logger.handlers.clear()
    logger.propagate = True
    logger.setLevel(logging.NOTSET)
