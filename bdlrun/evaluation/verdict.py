"""One plain verdict on whether a reference can bear the distances that are measured from it."""

import math

from bdlrun.evaluation.scorer import Metrics
from bdlrun.metrics.diagnostics import CONVERGED_ESS, CONVERGED_RHAT
from bdlrun.text.remarks import Remark


def convergence_faults(quality: Metrics) -> list[str]:
    rhat, ess = quality.get("reference_rhat"), quality.get("reference_ess")
    if quality.get("reference_arrived") == 0:
        return ["it did not arrive at the posterior within its budget"]
    if rhat is not None and rhat >= CONVERGED_RHAT:
        return [f"its chains disagree (R-hat {rhat:.3f}, where under {CONVERGED_RHAT} is needed)"]
    if ess is not None and ess <= CONVERGED_ESS:
        return [f"it is worth {ess:.0f} independent draws, where over {CONVERGED_ESS} are needed"]
    return []


def reference_warnings(metrics: Metrics, distance: str) -> list[Remark]:
    """`metrics` are a run's, with what is known of its reference."""
    faults, error = convergence_faults(metrics), metrics.get("reference_error")
    word, remedy = "floor", "Use reference=checked, which runs until it knows its error."
    if error is None:
        error = metrics.get(f"reference_floor_{distance}")
    else:
        word, remedy = "error", "Raise reference_checked.budget."
    said = f"its own {word}, {error or 0:.4f} in {distance.replace('_', ' ')},"
    if error is not None and error > metrics.get("reference_tolerance", error):
        faults.insert(0, f"{said} is over the tolerance, {metrics['reference_tolerance']:g}")
    elif error is not None and error > metrics.get(distance, math.inf) / 2:
        faults.insert(0, f"{said} is over half of this run's distance, {metrics[distance]:.4f}")
        if metrics.get("reference_trusted"):
            text = f"The reference is trusted, but {faults[0]}. Lower reference_checked.tolerance."
            return [Remark("poor_reference", text)]
    if not faults and metrics.get("reference_trusted") == 0:
        faults = ["its chains are too short for R-hat"]
    text = f"The reference is too poor to judge by: {' and '.join(faults)}. {remedy}"
    return [Remark("poor_reference", text)] if faults else []
