"""What the search for missed modes has found on a problem. It is cached with the reference."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from bdlrun.core.atomic_files import write_atomically
from bdlrun.experiment.references.missed_modes import Examination
from bdlrun.experiment.references.modes import Modes
from bdlrun.experiment.references.search import optima_from_prior, optimised, with_new_modes
from bdlrun.runs.serialise import from_bytes, to_bytes

# So many of the modes that a search finds are kept, since each takes gradients to measure.
_MOST_NEW_MODES = 12


@dataclass(frozen=True)
class Survey:
    modes: Modes
    # The points from which half of a mended reference's chains begin. Others have none.
    starts: Tensor
    # The passes of the searches and their tests.
    passes: int = 0
    # The passes of the rounds that were given up, because they had missed a mode.
    discarded_passes: int = 0

    @property
    def needs_jumps(self) -> bool:
        return len(self.starts) > 0

    @classmethod
    def from_prior(cls, examination: Examination, earlier_positions: Tensor) -> "Survey":
        """Searches from the prior. The chains' `earlier_positions` lead to their own modes."""
        problem, gradients = examination.problem, examination.gradients
        with problem.counting_apart() as count, gradients.sharing_cores():
            own = optimised(gradients, earlier_positions.to(problem.device))
            known = with_new_modes(Modes.of_prior(problem.prior), gradients, own, len(own))
            optima = optima_from_prior(
                problem, gradients, examination.seed, examination.examined.passes
            )
            modes = with_new_modes(known, gradients, optima, _MOST_NEW_MODES)
            starts = examination.starts_for_mending(modes, len(known), may_join=True)
        nothing_found = cls(known, starts[:0])
        return nothing_found._extended(examination, modes, starts, count.rows)

    def with_draws(self, examination: Examination, draws: Tensor) -> "Survey":
        """Goes on with the search from a method's draws."""
        problem, gradients = examination.problem, examination.gradients
        modes, starts = self.modes, self.starts[:0]
        with problem.counting_apart() as count, gradients.sharing_cores():
            if len(followed := examination.worth_following(draws.detach().cpu().float())):
                optima = optimised(gradients, followed.to(problem.device))
                modes = with_new_modes(modes, gradients, optima, _MOST_NEW_MODES)
            if len(modes) > len(self.modes):
                starts = examination.starts_for_mending(modes, len(self.modes), may_join=False)
        return self._extended(examination, modes, starts, count.rows)

    def _extended(
        self, examination: Examination, modes: Modes, starts: Tensor, rows_seen: int
    ) -> "Survey":
        discarded = examination.examined.passes if len(starts) else 0
        return replace(
            self,
            modes=modes,
            starts=_taking_turns(starts, self.starts),
            passes=self.passes + round(rows_seen / examination.problem.rows),
            discarded_passes=self.discarded_passes + discarded,
        )

    def save(self, path: Path) -> None:
        write_atomically(path, to_bytes(self))

    @classmethod
    def load(cls, path: Path) -> "Survey | None":
        """Returns None if the file is missing or damaged, so that the search is made again."""
        with suppress(FileNotFoundError, SafetensorError, KeyError, ValueError):
            saved = from_bytes(path.read_bytes())
            return cls(**saved | {"modes": Modes(**saved["modes"])})
        return None


def _taking_turns(first: Tensor, second: Tensor) -> Tensor:
    """Joins two lists of starts so that even a few chains get some of each."""
    ranks = torch.cat([torch.arange(len(first)), torch.arange(len(second))])
    return torch.cat([first, second])[ranks.argsort(stable=True)]
