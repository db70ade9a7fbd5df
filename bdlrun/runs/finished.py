"""The earlier place of `Result`."""

from bdlrun.runs.result import Result as FinishedRun
from bdlrun.runs.result import has_finished

__all__ = ["FinishedRun", "has_finished"]
