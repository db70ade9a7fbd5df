import pytest

from bdlrun.runs.driver import Driver
from tests.runs.tiny import GIBBS, config_of, run_in


@pytest.fixture(scope="package")
def gibbs():
    return config_of(*GIBBS)


@pytest.fixture(scope="package")
def unbroken(gibbs, tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("unbroken"), gibbs)


@pytest.fixture
def after_step(monkeypatch):
    """`after_step(n, action)` acts once, inside the n-th step from now. It returns the steps."""
    take_step = Driver._timed_step

    def arrange(count=0, action=None):
        steps = []

        def counted(driver, state):
            steps.append(take_step(driver, state))
            if len(steps) == count:
                action()
            return steps[-1]

        monkeypatch.setattr(Driver, "_timed_step", counted)
        return steps

    return arrange
