"""Acting in the middle of a run."""

from contextlib import contextmanager
from unittest import mock

from bdlrun.runs.driver import Driver


@contextmanager
def after_each_step(action):
    """Calls `action(driver, step)` before any checkpoint of that step, in any release."""
    run = Driver.run

    def watched(driver, state, assessment, show):
        run(driver, state, assessment, lambda step: (show(step), action(driver, step)))

    with mock.patch.object(Driver, "run", watched):
        yield
