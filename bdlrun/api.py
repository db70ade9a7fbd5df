"""bdlrun from a notebook. The overrides are those of the command line."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from bdlrun import experiment
from bdlrun.data import Dataset, dataset_from_arrays
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import assemble
from bdlrun.prediction.posterior import Posterior
from bdlrun.runs.result import Result
from bdlrun.settings import Config, DatasetSettings

if TYPE_CHECKING:
    from bdlrun.cli.compare import Compared


def run(*overrides: str, prior: Any = None, likelihood: Any = None) -> Result:
    """`run("method=gibbs", "dataset=mnist")` is `bdlrun method=gibbs dataset=mnist`.

    `prior` is the `torch.distributions` object of one weight. `likelihood` is a function from the
    network's outputs to such an object for the target.
    """
    config = _compose(overrides, prior=prior, likelihood=likelihood)
    with experiment.computing(config):
        result = experiment.run(config, assemble(config, prior=prior, likelihood=likelihood))
    return replace(result, given={"likelihood": likelihood, "trust_code": True})


def fit(
    module: nn.Module,
    inputs: Any,
    targets: Any,
    *overrides: str,
    test: tuple[Any, Any] | None = None,
    vocabulary_size: int | None = None,
    prior: Any = None,
    likelihood: Any = None,
) -> Result:
    """Run a method on your own module, and arrays or tensors, as `dataset=arrays` would.

    Without `test`, `dataset.test_share` of the rows are held out to score on. The module is
    copied and left as it is. With a `vocabulary_size`, the inputs are token ids.
    `prior` and `likelihood` are as for `run`.
    """
    config = _compose(
        ("dataset=arrays", "dataset.path=memory", "model=custom", *overrides),
        prior=prior,
        likelihood=likelihood,
    )
    if (config.dataset.kind, config.model.kind) != ("arrays", "custom"):
        raise UsageError(
            "fit takes its data and model as arguments. Leave out dataset= and model=."
        )

    def dataset(settings: DatasetSettings) -> Dataset:
        arrays = inputs, targets, *(test or ())
        return dataset_from_arrays(*arrays, vocabulary_size=vocabulary_size, **asdict(settings))

    with experiment.computing(config):
        setup = assemble(config, dataset, module, prior, likelihood)
        given = {"module": module, "likelihood": likelihood, "dataset": setup.problem.dataset}
        return replace(experiment.run(config, setup), given=given | {"trust_code": True})


def compare(
    *overrides: str,
    methods: Sequence[str] | str | None = None,
    budget: int = 1000,
    seeds: int = 3,
    out: str | Path | None = None,
    **objects: Any,
) -> "Compared":
    """`bdlrun compare`: the `methods`, or all, at a `budget` in passes, with so many `seeds`.

    `objects` are the arguments of `run`, or those of `fit`, such as `module`, `inputs`, `targets`.
    The tables and the report are written to `out`.
    """
    from bdlrun.cli import compare as command

    is_launched = any(each.startswith("launcher=") for each in overrides)
    if objects and is_launched:
        raise UsageError("A launcher's jobs cannot take Python objects. Give files and factories.")
    own = [objects.pop(name) for name in ("module", "inputs", "targets") if name in objects]
    if len(own) not in (0, 3):
        raise UsageError("Give module, inputs and targets together, or none of them.")
    here = partial(fit, *own, **objects) if own else partial(run, **objects) if objects else None
    names = methods.split(",") if isinstance(methods, str) else methods
    return command.compare(overrides, names, budget, seeds, out, here)


def load(
    run: Result | str | Path,
    device: str | torch.device = "cpu",
    *,
    module: nn.Module | None = None,
    trust_code: bool = False,
    weights: str | Path | None = None,
    likelihood: Any = None,
) -> Posterior:
    """A run's stored posterior. Your own model needs `module`, or `trust_code` to import it."""
    folder = run.folder if isinstance(run, Result) else run
    return Posterior(
        folder, device, module=module, trust_code=trust_code, weights=weights, likelihood=likelihood
    )


def _compose(overrides: tuple[str, ...], **given: Any) -> Config:
    # Hydra stays out of the library.
    from bdlrun.cli.composition import compose_config
    from bdlrun.cli.inheritance import with_continuation

    groups = [group for group, value in given.items() if value is not None]
    config = compose_config(with_continuation((*(f"{g}=custom" for g in groups), *overrides)))
    for group in groups:
        if getattr(config, group).kind != "custom":
            raise UsageError(f"The {group} is given as an argument too. Leave one of the two out.")
    return config
