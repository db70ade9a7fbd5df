"""One plain verdict on whether a reference can bear the distances that are measured from it."""

from bdlrun.core.remarks import Remark
from bdlrun.metrics.diagnostics import CONVERGED_ESS, CONVERGED_RHAT
from bdlrun.metrics.resolution import bounds, reference_error
from bdlrun.metrics.scorer import Metrics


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
    faults, error = convergence_faults(metrics), reference_error(metrics, distance)
    word, remedy = "floor", "Use reference=checked, which runs until it knows its error."
    if "reference_error" in metrics:
        word, remedy = "error", "Raise reference_checked.budget."
    said = f"its own {word}, {error or 0:.4f} in {distance.replace('_', ' ')},"
    if error is not None and error > metrics.get("reference_tolerance", error):
        faults.insert(0, f"{said} is over the tolerance, {metrics['reference_tolerance']:g}")
    elif distance in bounds(metrics):
        if metrics.get("reference_trusted"):
            return []  # the bound says all that there is to say
        faults.insert(0, f"{said} is over half of this run's distance")
    if not faults and metrics.get("reference_trusted") == 0:
        faults = ["its chains are too short for R-hat"]
    if faults and "reference_error" in metrics and distance not in bounds(metrics):
        text = f"The reference resolves this distance, but is not trusted: {' and '.join(faults)}."
    else:
        text = f"The reference is too poor to judge by: {' and '.join(faults)}."
    return [Remark("poor_reference", f"{text} {remedy}")] if faults else []
