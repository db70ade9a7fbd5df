"""What `bdlrun.run` and `bdlrun.fit` return.

It stands apart from `FinishedRun` because the export needs a posterior, which needs a finished run.
"""

from dataclasses import dataclass, field
from typing import Any

from bdlrun.runs.finished import FinishedRun


@dataclass(frozen=True)
class Result(FinishedRun):
    """A finished run, as `bdlrun.run` and `bdlrun.fit` return it.

    Attributes:
        folder: Where its files are.
        record: The content of `run.json`, with `notes` and `warnings`.
        metrics: Its scores, diagnostics and cost, by name.
    """

    # The `module`, `likelihood` and `dataset` of a run that was just made from Python objects.
    given: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def to_arviz(self, **options: Any) -> Any:
        """Returns the stored draws as an `xarray.DataTree`. `options` are as for `bdlrun.load`."""
        from bdlrun.runs.export import to_arviz  # a table of results does without torch

        return to_arviz(self, **self.given | options)
