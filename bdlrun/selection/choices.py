"""What was settled for a problem, as the plain values that a run stores."""

from dataclasses import dataclass, field
from typing import Any, Self

from bdlrun.core.remarks import Remark
from bdlrun.methods.empirical_bayes import Learned

_NOISES = {
    "known": "no noise beyond the known one",
    "poisson": "Poisson counts",
    "overdispersed": "negative binomial counts",
    "shared": "one noise for all rows",
    "predicted": "a noise that the network predicts",
    "mixture": "a mixture of Gaussians as its likelihood",
}


@dataclass(frozen=True, kw_only=True)
class Choices:
    # The kind and the keys of the likelihood, if it is not the user's as it stands.
    likelihood: dict[str, Any] | None = None
    # The widths of the hidden layers, if they were left open.
    hidden: list[int] | None = None
    # The skewed inputs that a first layer evens out, as `input_warp.py` takes them.
    input_warps: list[list[float]] = field(default_factory=list)
    starts_wide: bool = False
    prior: Learned | None = None
    # The rows of `candidates.csv`. There are none if no race was run.
    candidates: list[dict[str, Any]] = field(default_factory=list)
    # The least that the winner's mean log-density of a held-out row may be, within its error.
    # It is that of the targets as the network sees them.
    least_fit: float | None = None
    is_behind_baseline: bool = False
    # The race and the learning of the prior took these together.
    passes: float = 0.0
    seconds: float = 0.0
    # What was read off the targets, in words.
    about_targets: list[str] = field(default_factory=list)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        keys = {key: value for key, value in stored.items() if key != "data"}
        # Earlier releases stored more about the prior, which no result depends on.
        prior = stored["prior"]
        keys["prior"] = prior and Learned(layers=prior["layers"], by_sampling=prior["by_sampling"])
        return cls(**keys)

    @property
    def winner(self) -> dict[str, Any] | None:
        return next((row for row in self.candidates if row["chosen"]), None)

    @property
    def cost(self) -> dict[str, float]:
        return {"prior_passes": self.passes, "prior_seconds": self.seconds} if self.passes else {}

    @property
    def notes(self) -> list[Remark]:
        notes = [Remark("recorded_targets", text) for text in self.about_targets]
        tried = sum(bool(row["start"]) for row in self.candidates)
        if (winner := self.winner) and tried > 1:
            parts = [_NOISES[winner["noise"]]] if winner["noise"] in _NOISES else []
            parts += ["a warped target"] if winner["warped_target"] else []
            parts += ["warped inputs"] if winner["warped_inputs"] else []
            parts += [] if self.hidden is None else [f"the hidden layers {self.hidden}"]
            parts += [f"a start from {winner['start']} weights"]
            text = (
                f"Of {tried} candidates tried on held-out training rows, the one chosen has "
                f"{', '.join(parts[:-1])}{' and ' * (len(parts) > 1)}{parts[-1]}."
            )
            notes.append(Remark("chosen_model", text))
        return notes + ([self.prior.note] if self.prior else [])

    @property
    def warnings(self) -> list[Remark]:
        if not self.is_behind_baseline:
            return []
        baseline = self.candidates[-1]
        text = (
            f"On held-out training rows, the network's NLL is {-baseline['gap']:.2f} higher than "
            f"that of a {baseline['model']}, so its predictions are not to be trusted. Check that "
            "the network, the prior and the likelihood suit the data, or leave them to bdlrun."
        )
        return [Remark("behind_baseline", text)]
