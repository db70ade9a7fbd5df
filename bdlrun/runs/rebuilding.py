"""Building a stored posterior's network again, and making sure that it is the run's own."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bdlrun.core.network import adoption
from bdlrun.core.network.named_inputs import stored_parts, take_apart_for
from bdlrun.core.network.probe import Probe, probe_rows
from bdlrun.core.network.recognising import difference_from_stored
from bdlrun.errors import UsageError
from bdlrun.likelihoods.custom import Custom, likelihood_probe
from bdlrun.metrics.scorer import Scorer
from bdlrun.metrics.scorers import scorer_for
from bdlrun.models import build_model
from bdlrun.models.torchvision import is_file
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.settings import CustomModelSettings, GivenModelSettings
from bdlrun.settings.schemas import group_from


def stored_scorer(run: Path, about: dict[str, Any], given: Any, trust_code: bool) -> Scorer:
    """With the run's likelihood. `given` is the function of one that was given in Python."""
    settings, names = group_from("likelihood", about["likelihood"]), about.get("target_names", [])
    if settings.kind == "custom" and given is None and not (trust_code and settings.function):
        raise UsageError(
            f"{run} has a likelihood of its own, {settings.function or 'given in Python'}. If you "
            "trust that code, add --trust-code, or in Python trust_code=True or likelihood=."
        )
    classes = tuple(about["class_names"])
    if settings.kind == "custom":
        settings.given = given.given if isinstance(given, Custom) else given
    likelihood = settings.for_targets(len(classes), len(names) or 1, about.get("outputs"))
    probe = about.get("likelihood_probe")
    if probe and not np.allclose(likelihood_probe(likelihood) or 0, probe, 1e-5, 1e-8):
        raise UsageError(
            f"The likelihood is not the one that {run} was made with. Restore its code."
        )
    scaling = Scaling(*(np.array(about["target_scaling"][key]) for key in ("mean", "std")))
    return scorer_for(likelihood, scaling, classes, tuple(names), about.get("target_classes", ()))


def rebuilt(
    run: Path, about: dict[str, Any], outputs: int, given: nn.Module | None, trust_code: bool
) -> tuple[nn.Module, torch.Tensor]:
    """The module, and rows like those that it takes. `about` is the content of posterior.json."""
    settings, vocabulary = group_from("model", about["model"]), about["vocabulary_size"]
    is_custom = isinstance(settings, CustomModelSettings)
    if given is not None and not is_custom:
        raise UsageError(f"{run} has the built-in model {settings.kind}. Leave module= out.")
    if given is None and is_custom and settings.factory is None:
        raise UsageError(
            f"{run} was fitted to a module given in Python. Open it there, with "
            "bdlrun.load(run, module=your_module)."
        )
    if given is None and is_custom and not trust_code:
        raise UsageError(
            f"{run} builds its model by importing and running {settings.factory!r}, with the "
            f"options {settings.options!r}. If you trust that code, add --trust-code, or "
            "trust_code=True in Python."
        )
    if is_file(weights := about["model"].get("weights")) and not Path(weights).exists():
        raise UsageError(
            f"{run} needs its network's weights, and {weights} is not there. Say where the file is "
            "now, with --weights FILE, or weights= in Python."
        )
    parts = stored_parts(about.get("input_parts"))
    shape, classes = about["input_shape"], len(about["class_names"])
    if given is None:
        # A factory was asked for a logit for each class, whatever it then returned.
        asked = (
            2
            if (about["likelihood"].get("kind", "auto"), classes, outputs) == ("auto", 2, 1)
            else outputs
        )
        module = build_model(settings, tuple(shape), asked, vocabulary, parts)
    else:
        module = adoption.own_copy(given)
    if isinstance(settings, GivenModelSettings):
        take_apart_for(module, parts)
    stored = Probe(**about["probe"]) if about.get("probe") else None
    limits = [0, vocabulary - 1] if vocabulary else [0.0, 1.0]
    rows = probe_rows(stored.rows if stored else {"shape": shape, "limits": limits})[:16]
    is_given = isinstance(settings, GivenModelSettings)
    if difference := difference_from_stored(
        module,
        rows,
        outputs if is_given else None,
        about["parameters"],
        stored,
        is_given and about["refresh_state"],
    ):
        raise another_network(run, difference)
    return module, rows


def another_network(run: Path, evidence: str) -> UsageError:
    return UsageError(
        f"The model is not the one that {run} was made with: {evidence}. Restore its code and "
        "frozen weights as they were, or make a new run."
    )
