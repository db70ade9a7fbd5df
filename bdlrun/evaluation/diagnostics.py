"""Whether chains agree, judged by what they predict: weights are not identifiable."""

import warnings

import numpy as np

from bdlrun.support.remarks import Remark

RHAT_LIMIT = 1.1
_FEWEST_DRAWS = 8
_FEW_EFFECTIVE_DRAWS = 50


def chain_diagnostics(log_likelihood: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Rank-normalised split R-hat and bulk ESS (Vehtari et al. 2021), the worst over rows.

    The traces are `[chains, draws]` and `[rows, chains, draws]`.
    """
    if log_likelihood.shape[1] < _FEWEST_DRAWS:
        return {}
    from arviz_stats.base import array_stats

    metrics = {}
    for name, traces in (("log_likelihood", log_likelihood[None]), ("predictions", predictions)):
        traces = traces[np.ptp(traces, axis=(1, 2)) > 0].astype(float)
        if not len(traces):
            continue
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # a chain that never moved has no variance
            rhat = array_stats.rhat(_at_least_two_chains(traces), method="rank")
            ess = array_stats.ess(traces, method="bulk")
        metrics[f"rhat_{name}"] = float(np.max(np.nan_to_num(rhat, nan=np.inf, posinf=np.inf)))
        metrics[f"ess_{name}"] = float(np.min(np.nan_to_num(ess, nan=0)))
    return metrics


def _at_least_two_chains(traces: np.ndarray) -> np.ndarray:
    """ArviZ gives no R-hat for one chain, but its two halves can still disagree."""
    rows, chains, draws = traces.shape
    return traces if chains > 1 else traces[..., draws % 2 :].reshape(rows, 2, -1)


def convergence_warnings(metrics: dict[str, float], chains: int) -> list[Remark]:
    if "rhat_log_likelihood" not in metrics:
        return [Remark("no_rhat", "The chains are too short, or too still, for R-hat and ESS.")]
    rhat = max(metrics["rhat_log_likelihood"], metrics.get("rhat_predictions", 0))
    ess = min(metrics["ess_log_likelihood"], metrics.get("ess_predictions", np.inf))
    if rhat > RHAT_LIMIT:
        who = "The chains disagree" if chains > 1 else "The parts of the chain disagree"
        text = (
            f"{who} (R-hat {rhat:.2f}, above {RHAT_LIMIT}), so the draws do not yet represent "
            "the target distribution. Run longer, with a longer burn-in or warm-up."
        )
        return [Remark("high_rhat", text)]
    if ess < _FEW_EFFECTIVE_DRAWS:
        text = f"The draws are worth only about {ess:.0f} independent ones. Run longer."
        return [Remark("low_ess", text)]
    return []
