"""What each metric is called in the report, and what it means."""

from collections.abc import Iterable
from dataclasses import dataclass

from bdlrun.metrics.diagnostics import CONVERGED_ESS, CONVERGED_RHAT, RHAT_LIMIT
from bdlrun.settings import EvaluationSettings

# In the order of the report's tables.
DISTANCES = {
    "total_variation": (
        "Total variation",
        "Share of the probability that must move to match the reference. 0 is equal.",
    ),
    "agreement": ("Agreement", "Share of rows with the reference's top class. 1 is equal."),
    "w1": (
        "W1",
        "Wasserstein distance to the reference's predictive, in the unit that the network sees, "
        "which is usually standardised. 0 is equal.",
    ),
    "w2": ("W2", "The same with squared distances, so that the tails weigh more."),
}
SCORES = {
    "teacher_kl": (
        "KL from the teacher",
        "From the network that made the labels. It is least, but not 0, for the true posterior.",
    ),
    "joint_kl": ("Joint KL from the teacher", "The same for ten labels of two rows together."),
    "accuracy": ("Accuracy", "Share of rows whose top class is the true one."),
    "balanced_accuracy": ("Balanced accuracy", "The mean of each class's own accuracy."),
    "auroc": ("AUROC", "How well the rows are ranked by class. 0.5 is chance and 1 is perfect."),
    "average_precision": (
        "Average precision",
        "Precision in finding the second class. By chance it is that class's share of the rows.",
    ),
    "accuracy_lower_bound": (
        "Accuracy, lower bound",
        "With {confidence_level} confidence, accuracy on new rows like these is at least this.",
    ),
    "confident_accuracy": (
        "Confident accuracy",
        "Accuracy on the surest {confident_share} of rows.",
    ),
    "rmse": (
        "RMSE",
        "Root mean squared error of the mean, in the target's units. Lower is better.",
    ),
    "nll": ("NLL", "Negative log-likelihood of the true target, per row. Lower is better."),
    "ece": (
        "ECE",
        "Mean gap between confidence and accuracy, in {ece_bins} bins. Lower is better.",
    ),
    "brier": ("Brier score", "Squared error of the probabilities, from 0 to 2. Lower is better."),
    "crps": ("CRPS", "Error of the whole predictive, in the target's units. Lower is better."),
    "coverage": (
        "Coverage",
        "Share of targets inside the central {interval} interval. It should be near {interval}.",
    ),
    "ood_auroc": (
        "OOD AUROC",
        "How well uncertainty tells foreign rows from test rows. 0.5 is chance and 1 is perfect.",
    ),
    "ood_auroc_model": ("OOD AUROC, model", "The same by the model's uncertainty alone."),
    "entropy": ("Entropy", "The predictive's whole uncertainty, in nats per row."),
    "data_entropy": ("Data entropy", "The part that each draw has by itself."),
    "mutual_information": ("Mutual information", "The part that comes from draws disagreeing."),
    "variance": ("Variance", "The predictive's whole uncertainty, in the target's squared units."),
    "data_variance": ("Data variance", "The part that each draw puts down to noise."),
    "model_variance": ("Model variance", "The part that comes from draws disagreeing."),
}
DIAGNOSTICS = {
    "arrived": ("Arrived", "1 if the run reached the posterior's bulk within its budget, or 0."),
    "prediction_change": (
        "Prediction change",
        "How much a training row's log-density differs between the halves of the draws.",
    ),
    "rhat_predictions": (
        "R-hat, predictions",
        f"The worst over fixed test rows. Above {RHAT_LIMIT}, the chains disagree.",
    ),
    "rhat_log_likelihood": ("R-hat, log-likelihood", "The same for the fit to the training rows."),
    "ess_predictions": (
        "ESS, predictions",
        "How many independent draws these are worth, for the worst of fixed test rows.",
    ),
    "ess_log_likelihood": ("ESS, log-likelihood", "The same for the fit to the training rows."),
    "reference_rhat": (
        "R-hat of the reference",
        f"It must be under {CONVERGED_RHAT}. It is the larger of the plain and the nested one.",
    ),
    "rhat_nested": ("Nested R-hat", "The same between four groups of chains."),
    "reference_arrived": ("Reference arrived", "1 if it reached the posterior's bulk, or 0."),
    "reference_ess": ("ESS of the reference", f"It must be over {CONVERGED_ESS}."),
    "reference_error": ("Error of the reference", "The largest of the three checks below."),
    "reference_error_chains": ("Chains against chains", "Halves of the reference's chains."),
    "reference_error_starts": (
        "Start against start",
        "From the prior, and from optimised weights.",
    ),
    "reference_error_lengths": (
        "Length against length",
        "Its last round's draws against the earlier ones.",
    ),
    "resolved": ("Resolved", "1 if the distance is over twice that error. If 0, it is a bound."),
    "leapfrog_steps": ("Leapfrog steps", "The mean length of a trajectory, as it was tuned."),
    "reference_tolerance": ("Tolerance", "What the reference's error must be under."),
    "reference_trusted": ("Reference trusted", "1 if it met the tolerance, R-hat and ESS, or 0."),
    "reference_passes": ("Passes of the reference", "Over all its rounds."),
    "log_evidence": ("Log-evidence", "Of the training targets, as the network sees them."),
    "log_evidence_mcse": ("Log-evidence, error", "Its standard error, from SMC's runs."),
    "ancestors": ("Ancestors", "About how many draws of the prior a run's particles descend from."),
    "stages": ("Stages", "Of tempering, in a run."),
    "acceptance_rate": ("Acceptance rate", "Share of proposals accepted after burn-in or warm-up."),
    "divergences": ("Divergences", "HMC trajectories whose energy ran away. There should be none."),
    "non_finite_proposals": ("Non-finite proposals", "They overflowed, and were rejected."),
    "configurational_temperature": (
        "Configurational temperature",
        "How far the draws spread, by their gradients. It should be near the temperature aimed at.",
    ),
    "kinetic_temperature": ("Kinetic temperature", "The same by the momenta."),
    "step_size": ("Step", "As it was tuned."),
    "energy_variance": ("Energy variance", "Of a step's error, over the number of parameters."),
    "blow_ups": ("Blow-ups", "Steps or epochs that ran away, and were taken back."),
    "std_over_prior": ("Spread", "The median coordinate's deviation, over its prior's."),
    "anchor_span": (
        "Anchor span",
        "Variance of an anchor coordinate along its chain, as a share of the prior's.",
    ),
    "step_std": ("Anchor step", "Standard deviation of the step from one anchor to the next."),
}
COSTS = {
    "draws": ("Draws", "Parameter vectors whose predictions are averaged."),
    "stored_draws": ("Stored draws", "Those kept for predicting on new inputs."),
    "epochs": ("Epochs", "Summed over members or chains."),
    "passes": ("Passes", "Times through the training rows, summed over members or chains."),
    "arrival_passes": ("Passes to arrive", "Those of the passes that went on reaching the bulk."),
    "seconds": ("Seconds", "Of inference alone, without evaluation or the reference."),
    "prior_passes": ("Passes of the prior", "For learning it, once for all runs of the problem."),
    "prior_seconds": ("Seconds of the prior", "The same in time. Neither counts as the method's."),
}
_KNOWN = DISTANCES | SCORES | DIAGNOSTICS | COSTS


@dataclass(frozen=True)
class Meaning:
    title: str
    text: str


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def title_of(name: str) -> str:
    return _KNOWN[name][0] if name in _KNOWN else name.replace("_", " ")


def inline_title(name: str) -> str:
    """For an axis or a column's head."""
    title = title_of(name)
    return title if title.isupper() else title.lower()


def meaning_of(name: str, settings: EvaluationSettings) -> Meaning:
    """A metric that is not known here keeps its name, and gets no explanation."""
    if name in _KNOWN:
        text = _KNOWN[name][1].format(
            confidence_level=percent(settings.confidence_level),
            confident_share=percent(settings.confident_share),
            interval=percent(settings.interval),
            ece_bins=settings.ece_bins,
        )
        level = f" of {percent(settings.interval)} intervals" if name == "coverage" else ""
        return Meaning(title_of(name) + level, text)
    if name.removesuffix("_mcse") in DISTANCES:
        text = "The standard error that comes from the reference's finite chains."
        return Meaning(f"{title_of(name.removesuffix('_mcse'))}, error", text)
    prefix, _, rest = name.partition("_")
    if prefix == "val" and rest in SCORES:
        return Meaning(f"{title_of(rest)}, validation", "The same on the validation rows.")
    if (distance := name.removeprefix("reference_error_")) in DISTANCES:
        return Meaning(f"Error of the reference in {inline_title(distance)}", "By the same checks.")
    if prefix == "floor" and rest in DISTANCES:
        text = "Half of this run's chains scored against the others, as a mean over halvings."
        return Meaning(f"{title_of(rest)}, own floor", text)
    if known := distance_in(name):
        group = name.removesuffix(f"_{known}").replace("_", " ")
        return Meaning(f"{title_of(known)}, {group}", f"The same for {group} alone.")
    return Meaning(title_of(name), "")


def score_in(name: str, targets: Iterable[str]) -> bool:
    """Whether it is a score on the test or validation rows, of all targets or of one."""
    name = name.removeprefix("val_")
    return any(name.removeprefix(start) in SCORES for start in ("", *(f"{t}_" for t in targets)))


def distance_in(name: str) -> str | None:
    """The distance that this metric is, on all rows or on a group of them."""
    return next((known for known in DISTANCES if f"_{name}".endswith(f"_{known}")), None)
