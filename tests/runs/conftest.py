import pytest

from tests.runs.tiny import GIBBS, config_of, run_in
from tests.steps import after_each_step


@pytest.fixture(scope="package")
def gibbs():
    return config_of(*GIBBS)


@pytest.fixture(scope="package")
def unbroken(gibbs, tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("unbroken"), gibbs)


@pytest.fixture
def after_step():
    """`after_step(n, action)` acts once, inside the n-th step from now. It returns the steps."""
    current = {"steps": [], "count": 0}

    def counted(_, step):
        current["steps"].append(step)
        if len(current["steps"]) == current["count"]:
            current["action"]()

    def arrange(count=0, action=None):
        current.update(steps=[], count=count, action=action)
        return current["steps"]

    with after_each_step(counted):
        yield arrange
