import logging

import pytest

from bdlrun.settings import DatasetSettings, TableSettings
from tests.data.tables import HEADER, ROWS, save
from tests.prediction.runs import fit


@pytest.fixture(scope="package")
def houses(tmp_path_factory):
    """A regression run, and the file of its test rows."""
    folder = tmp_path_factory.mktemp("houses")
    train = save(folder / "train.csv", [HEADER, *ROWS[5:]])
    test = save(folder / "test.csv", [HEADER, *ROWS[:5]])
    settings = TableSettings(path=str(train), test_path=str(test), target="price", ignore="sold")
    return fit(folder / "run", settings), test


@pytest.fixture(scope="package")
def digits(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("digits"), DatasetSettings(train_size=200))


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bdlrun"), "propagate", True)
    caplog.set_level(logging.INFO, "bdlrun")
    return caplog
