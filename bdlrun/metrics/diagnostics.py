"""Whether chains agree, judged by what they predict: weights are not identifiable."""

from typing import Any

import numpy as np

from bdlrun.core.remarks import Remark
from bdlrun.errors import UsageError
from bdlrun.metrics.mixing import bulk_ess, nested_rhat, rank_rhat, split
from bdlrun.metrics.shapes import arrays

# Vehtari et al. 2021 ask for an R-hat under this of a converged sample, as a reference must be.
CONVERGED_RHAT = 1.01
# They also ask for at least this many effective draws.
CONVERGED_ESS = 400
# Any other run gets a warning if its R-hat is above this.
RHAT_LIMIT = 1.05
# It also gets one if it has fewer effective draws than this.
_FEW_EFFECTIVE_DRAWS = 50
# Chains that stand still in different places have an infinite R-hat, which JSON holds as this.
_RHAT_OF_STILL_CHAINS = 1e6
# A single chain is split in two, and the split R-hat needs four draws in each half.
_FEWEST_DRAWS = 8
# The nested R-hat compares this many groups of chains.
_SUPERCHAINS = 4
# It is taken only where each group has at least two chains.
_FEWEST_CHAINS_TO_NEST = 2 * _SUPERCHAINS
# Both must pass. The nested one is blind to spread, and to chains that differ within a group.
_RHATS_OF_PREDICTIONS = ("rhat_predictions", "rhat_nested")


def rhat(values: Any) -> float:
    """Rank-normalised split R-hat of `[chains, draws]`. It is near 1 if the chains agree."""
    return _of_one_quantity(values)["rhat_log_likelihood"]


def ess(values: Any) -> float:
    """The bulk effective sample size of `[chains, draws]`."""
    return _of_one_quantity(values)["ess_log_likelihood"]


def _of_one_quantity(values: Any) -> dict[str, float]:
    (trace,) = arrays("chains draws", values=values)
    if not (metrics := chain_diagnostics(trace, trace[None][:0])):
        raise UsageError(f"R-hat and ESS need chains of {_FEWEST_DRAWS} draws or more, which vary.")
    return metrics


def chain_diagnostics(log_likelihood: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Gives the rank-normalised split R-hat and bulk ESS (Vehtari et al. 2021) of the worst row.

    The traces are `[chains, draws]` and `[rows, chains, draws]`. Many chains also get the nested
    R-hat (Margossian et al. 2024) of four groups of them, which compares their kinds of start.
    """
    if log_likelihood.shape[1] < _FEWEST_DRAWS:
        return {}
    metrics = {}
    for name, traces in (("log_likelihood", log_likelihood[None]), ("predictions", predictions)):
        # A saturated prediction may vary only in a draw that the split leaves out.
        varies = np.ptp(split(_at_least_two_chains(traces)), axis=(1, 2)) > 0
        traces = traces[varies].astype(float)
        if not len(traces):
            continue
        with np.errstate(all="ignore"):  # A chain that never moved has no variance.
            metrics[f"rhat_{name}"] = _worst(rank_rhat(_at_least_two_chains(traces)))
            metrics[f"ess_{name}"] = float(np.min(np.nan_to_num(bulk_ess(traces), nan=0)))
            if name == "predictions" and (chains := traces.shape[1]) >= _FEWEST_CHAINS_TO_NEST:
                grouped = traces[:, : chains - chains % _SUPERCHAINS]
                metrics["rhat_nested"] = _worst(nested_rhat(grouped, _SUPERCHAINS))
    return metrics


def as_reference(metrics: dict[str, float]) -> dict[str, float]:
    """Gives those diagnostics of a run that a reference is judged by."""
    names = {"ess_predictions": "reference_ess", "arrived": "reference_arrived"}
    quality = {new: metrics[old] for old, new in names.items() if old in metrics}
    if rhats := [metrics[name] for name in _RHATS_OF_PREDICTIONS if name in metrics]:
        quality["reference_rhat"] = max(rhats)
    return quality


def _worst(rhats: np.ndarray) -> float:
    """An R-hat of 0 / 0 says nothing, so it counts as 1."""
    return float(np.minimum(np.nan_to_num(rhats, nan=1), _RHAT_OF_STILL_CHAINS).max())


def _at_least_two_chains(traces: np.ndarray) -> np.ndarray:
    """A single chain counts as two, so that the split R-hat compares its quarters."""
    rows, chains, draws = traces.shape
    return traces if chains > 1 else traces[..., draws % 2 :].reshape(rows, 2, draws // 2)


def worst_diagnostics(metrics: dict[str, float]) -> tuple[float, float]:
    """Gives the largest R-hat and the smallest effective sample size of a run that has them."""
    worst = max(metrics.get(name, 0) for name in ("rhat_log_likelihood", *_RHATS_OF_PREDICTIONS))
    return worst, min(metrics["ess_log_likelihood"], metrics.get("ess_predictions", np.inf))


def convergence_warnings(
    metrics: dict[str, float], chains: int, length_key: str | None = None
) -> list[Remark]:
    """`length_key` is the method's key that sets how long its chains are, if it has one."""
    longer = f"Run longer, by raising method.{length_key}." if length_key else "Run longer."
    if "rhat_log_likelihood" not in metrics:
        text = f"The chains are too short, or move too little, for R-hat and ESS. {longer}"
        return [Remark("no_rhat", text)]
    worst, size = worst_diagnostics(metrics)
    # One row's prediction can stand still in chains that move, but the log-likelihood cannot.
    if metrics["rhat_log_likelihood"] >= _RHAT_OF_STILL_CHAINS:
        text = "The chains never moved, so the draws are only their starts. Shorten the step."
        return [Remark("high_rhat", text)]
    if worst > RHAT_LIMIT:
        who = "The chains disagree" if chains > 1 else "The chain's two halves disagree"
        text = (
            f"{who} (R-hat {worst:.2f}, above {RHAT_LIMIT}), so the draws do not yet represent "
            f"the target distribution. {longer}"
        )
        return [Remark("high_rhat", text)]
    if size < _FEW_EFFECTIVE_DRAWS:
        text = f"The draws are worth only about {size:.0f} independent ones. {longer}"
        return [Remark("low_ess", text)]
    return []


def at_worst(metrics: dict[str, float]) -> str:
    """Words the worst R-hat and ESS as a clause, for a sentence about the chains."""
    rhat, size = worst_diagnostics(metrics)
    return (
        f"over the log-likelihood and the predictions, the worst R-hat is {rhat:.2f} and the least "
        f"effective sample size is {size:,.0f}"
    )


def notes_on_unmixed_chains(metrics: dict[str, float], chains: int) -> list[Remark]:
    """For a method that is judged by its predictions, this stands in for the warnings."""
    if "rhat_log_likelihood" not in metrics or not convergence_warnings(metrics, chains):
        return []
    text = (
        f"The chains differ, as a network's often do: {at_worst(metrics)}. The draws are an "
        "ensemble, and not an exact sample of the posterior."
    )
    return [Remark("unmixed_chains", text)]
