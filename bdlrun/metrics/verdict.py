"""One plain verdict on whether a reference can bear the distances that are measured from it."""

from bdlrun.core.remarks import Remark
from bdlrun.metrics.diagnostics import CONVERGED_ESS, CONVERGED_RHAT
from bdlrun.metrics.resolution import bounds, reference_error
from bdlrun.metrics.scorer import Metrics

# The search for missed modes is made only if the reference's budget has this many passes.
LEAST_BUDGET_FOR_SEARCH = 50_000


def convergence_faults(quality: Metrics) -> list[str]:
    """Returns the first reason, if there is any, to think that a reference has not converged."""
    rhat, ess = quality.get("reference_rhat"), quality.get("reference_ess")
    if quality.get("reference_arrived") == 0:
        return ["it did not arrive at the posterior within its budget"]
    if rhat is not None and rhat >= CONVERGED_RHAT:
        return [f"its chains disagree (R-hat {rhat:.3f}, where under {CONVERGED_RHAT} is needed)"]
    if ess is not None and ess <= CONVERGED_ESS:
        return [f"it is worth {ess:.0f} independent draws, where over {CONVERGED_ESS} are needed"]
    return []


def reference_warnings(metrics: Metrics, distance: str) -> list[Remark]:
    """Warns if the reference is poor. `metrics` are a run's, with those of its reference."""
    is_unresolved, is_trusted = distance in bounds(metrics), metrics.get("reference_trusted")
    error = reference_error(metrics, distance)
    # Only a reference of several rounds knows its error. Any other has at most a noise floor.
    knows_error = "reference_error" in metrics
    in_distance = f"{error or 0:.4f} in {distance.replace('_', ' ')}"
    its_error = f"its own {'error' if knows_error else 'floor'}, {in_distance},"
    faults = convergence_faults(metrics)
    if error is not None and error > metrics.get("reference_tolerance", error):
        faults.insert(0, f"{its_error} is over the tolerance, {metrics['reference_tolerance']:g}")
    elif is_unresolved and is_trusted:
        return []  # The distance is shown as a bound, which says all that there is to say.
    elif is_unresolved:
        faults.insert(0, f"{its_error} is over half of this run's distance")
    if not faults and is_trusted == 0 and "reference_rhat" not in metrics:
        faults = ["its chains are too short for R-hat"]
    elif not faults and is_trusted == 0:
        faults = [f"a search for missed modes needs a budget of {LEAST_BUDGET_FOR_SEARCH} passes"]
    if not faults:
        return []
    verdict = "is too poor to judge by"
    if knows_error and not is_unresolved:
        verdict = "resolves this distance, but is not trusted"
    remedy = "Use reference=checked, which runs until it knows its error."
    if knows_error:
        remedy = "Raise reference_checked.budget."
    return [Remark("poor_reference", f"The reference {verdict}: {' and '.join(faults)}. {remedy}")]
