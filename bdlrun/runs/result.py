"""What `bdlrun.run` and `bdlrun.fit` return."""

from dataclasses import dataclass, field
from typing import Any

from bdlrun.runs.finished import FinishedRun


@dataclass(frozen=True)
class Result(FinishedRun):
    """A finished run.

    Attributes:
        folder: Where its files are.
        record: The content of `run.json`, with `notes` and `warnings`.
        metrics: Its scores, diagnostics and cost, by name.
    """

    # The `module`, `likelihood` and `dataset` of a run that was just made from Python objects.
    given: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def to_arviz(self, **options: Any) -> Any:
        """The stored draws as an `xarray.DataTree`. `options` are those of `bdlrun.load`."""
        from bdlrun.runs.export import to_arviz

        return to_arviz(self, **self.given | options)
