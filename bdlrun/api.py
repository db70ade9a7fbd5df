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
from bdlrun.experiment import resumption
from bdlrun.experiment.assembly import assemble
from bdlrun.prediction.posterior import Posterior
from bdlrun.runs.result import Result, has_finished
from bdlrun.settings import Config, DatasetSettings
from bdlrun.settings.config import IN_MEMORY

if TYPE_CHECKING:
    from bdlrun.cli.comparison import Compared


def run(*overrides: str, prior: Any = None, likelihood: Any = None) -> Result:
    """`run("method=gibbs", "dataset=mnist")` is `bdlrun method=gibbs dataset=mnist`.

    Args:
        *overrides: Settings as on the command line, such as `"prior.variance=1"`.
        prior: The `torch.distributions` object of one weight, in place of a built-in prior.
        likelihood: A function from the network's outputs to such an object for the target.

    Returns:
        The finished run. One that exists is reused, and one that was stopped resumes.

    Raises:
        UsageError: For a mistake in the settings or the data. The message has the remedy.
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

    Args:
        module: Any PyTorch network. It is copied, and left as it is.
        inputs: The rows, as an array, a tensor or a data frame.
        targets: A class or a value for each row, or a matrix for several targets.
        *overrides: Settings as on the command line.
        test: The inputs and targets to score on. Without them, `dataset.test_share` of the rows
            are held out.
        vocabulary_size: Given if the inputs are token ids, which are never scaled.
        prior: As for `run`.
        likelihood: As for `run`.

    Returns:
        The finished run.
    """
    config = _compose(
        ("dataset=arrays", f"dataset.path={IN_MEMORY}", "model=custom", *overrides),
        prior=prior,
        likelihood=likelihood,
    )
    if (config.dataset.kind, config.model.kind) != ("arrays", "custom"):
        raise UsageError(
            "fit takes its data and model as arguments. Leave out dataset= and model=."
        )
    load = partial(_from_arrays, (inputs, targets, *(test or ())), vocabulary_size)
    with experiment.computing(config):
        setup = assemble(config, load, module, prior, likelihood)
        given = {"module": module, "likelihood": likelihood, "dataset": setup.problem.dataset}
        return replace(experiment.run(config, setup), given=given | {"trust_code": True})


def resume(
    run: str | Path,
    *overrides: str,
    module: nn.Module | None = None,
    inputs: Any = None,
    targets: Any = None,
    test: tuple[Any, Any] | None = None,
    vocabulary_size: int | None = None,
    prior: Any = None,
    likelihood: Any = None,
    trust_code: bool = False,
    same_code: bool = False,
) -> Result:
    """Go on with a stopped run of any release, in its folder, as `bdlrun resume` does.

    A run that was made from Python objects needs them again, under the names that `fit` has.

    Args:
        run: The run's folder.
        *overrides: The device, or where its files are now. Its other settings are the stored ones.
        module: As for `fit`, with the weights that it had then.
        inputs: As for `fit`.
        targets: As for `fit`.
        test: As for `fit`.
        vocabulary_size: As for `fit`.
        prior: As for `run`.
        likelihood: As for `run`.
        trust_code: Whether to import and run the code that the run names.
        same_code: Vouches that code whose digest has changed still computes the same.

    Returns:
        The finished run.

    Raises:
        UsageError: If the data, the network or the reference is not what the run began with.
    """
    from bdlrun.cli.resume import values_of

    folder = Path(run).expanduser()
    given: dict[str, Any] = {"module": module, "likelihood": likelihood, "trust_code": trust_code}
    if has_finished(folder):
        return replace(Result.load(folder), given=given)
    objects = {"module": module, "inputs": inputs, "targets": targets}
    objects |= {"prior": prior, "likelihood": likelihood}
    names = [name for name, value in objects.items() if value is not None]
    config = resumption.stored_config(folder, values_of(overrides), trust_code, names)
    load = partial(_from_arrays, (inputs, targets, *(test or ())), vocabulary_size)
    with experiment.computing(config):
        setup = assemble(config, None if inputs is None else load, module, prior, likelihood)
        result = resumption.resume(folder, config, same_code, setup)
    return replace(result, given=given | {"dataset": setup.problem.dataset})


def compare(
    *overrides: str,
    methods: Sequence[str] | str | None = None,
    budget: int = 1000,
    seeds: int = 3,
    out: str | Path | None = None,
    **objects: Any,
) -> "Compared":
    """Rank methods at one budget against one reference, as `bdlrun compare` does.

    Args:
        *overrides: Settings as on the command line. Each method takes the `method.KEY`s it has.
        methods: Their names, of which one may be your own `FILE.py`. None is all built-in ones.
        budget: The passes over the training rows that each run may take.
        seeds: The number of runs of each method.
        out: The folder for the tables and the report. None is a new one under `outputs/sweeps`.
        **objects: The arguments of `run` or `fit` by name, such as `module`, `inputs`, `targets`.

    Returns:
        The verdict, the summary's rows, the runs, and why any method failed.
    """
    from bdlrun.cli import comparison

    is_launched = any(each.startswith("launcher=") for each in overrides)
    if objects and is_launched:
        raise UsageError("A launcher's jobs cannot take Python objects. Give files and factories.")
    own = [objects.pop(name) for name in ("module", "inputs", "targets") if name in objects]
    if len(own) not in (0, 3):
        raise UsageError("Give module, inputs and targets together, or none of them.")
    here = partial(fit, *own, **objects) if own else partial(run, **objects) if objects else None
    names = methods.split(",") if isinstance(methods, str) else methods
    return comparison.compare(overrides, names, budget, seeds, out, here)


def load(
    run: Result | str | Path,
    device: str | torch.device = "cpu",
    *,
    module: nn.Module | None = None,
    trust_code: bool = False,
    weights: str | Path | None = None,
    likelihood: Any = None,
) -> Posterior:
    """Open a run's stored posterior, to predict or score with it.

    Args:
        run: A result, or the folder of a finished run.
        device: Where to compute. It need not be the run's device.
        module: The network of a run that had its own. It must compute what the run's did.
        trust_code: Whether to import the model's or the likelihood's code that the run names.
        weights: Where the file of a torchvision network's weights is now, if it has moved.
        likelihood: The function of a run whose likelihood was given in Python.

    Returns:
        The posterior.
    """
    folder = run.folder if isinstance(run, Result) else run
    return Posterior(
        folder, device, module=module, trust_code=trust_code, weights=weights, likelihood=likelihood
    )


def _from_arrays(
    arrays: tuple[Any, ...], vocabulary_size: int | None, settings: DatasetSettings
) -> Dataset:
    return dataset_from_arrays(*arrays, vocabulary_size=vocabulary_size, **asdict(settings))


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
