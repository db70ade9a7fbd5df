"""The command from Python: runs with folders, scores and reports, by the same overrides."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from bdlrun import experiment, likelihoods, priors
from bdlrun.checks import require
from bdlrun.data.own.loaders import reader_of_objects
from bdlrun.errors import UsageError
from bdlrun.experiment import resumption
from bdlrun.experiment.assembly import assemble
from bdlrun.experiment.identification import preparation_to_reuse
from bdlrun.methods import Method
from bdlrun.posterior import Posterior, open_posterior
from bdlrun.runs.finished import has_finished
from bdlrun.runs.posterior import RunPosterior
from bdlrun.runs.preparation import read_preparation
from bdlrun.runs.result import Result
from bdlrun.settings import Config
from bdlrun.settings.config import IN_MEMORY

if TYPE_CHECKING:
    from bdlrun.experiment.comparison import Compared

_CLASSES = {"method": Method, "prior": priors.Prior, "likelihood": likelihoods.Likelihood}
# The run of `fit` is that of these settings, with its arguments in place of a file and a factory.
_FIT_VALUES = {"dataset": "arrays", "dataset.path": IN_MEMORY, "model": "custom"}


def run(
    *overrides: str, method: Method[Any] | None = None, prior: Any = None, likelihood: Any = None
) -> Result:
    """`run("method=gibbs", "dataset=mnist")` is `bdlrun method=gibbs dataset=mnist`.

    Args:
        *overrides: Settings as on the command line, such as `"prior.variance=1"`.
        method: An object of `bdlrun.methods`, or of your own subclass. No preset applies to it.
        prior: An object of `bdlrun.priors`, or the `torch.distributions` object of one weight.
        likelihood: An object of `bdlrun.likelihoods`, or a function from the network's outputs to
            the target's distribution.

    Returns:
        The finished run. One that exists is reused, and one that was stopped resumes.

    Raises:
        UsageError: For a mistake in the settings or the data. The message has the remedy.
    """
    config = _config_of(overrides, {}, method=method, prior=prior, likelihood=likelihood)
    result = experiment.run(config)
    return replace(result, given={"likelihood": likelihood, "trust_code": True})


def fit(
    module: nn.Module,
    inputs: Any,
    targets: Any = None,
    *overrides: str,
    test: Any = None,
    row_weights: Any = None,
    vocabulary_size: int | None = None,
    method: Method[Any] | None = None,
    prior: Any = None,
    likelihood: Any = None,
) -> Result:
    """Run a method on your own module, and your own data, as `dataset=arrays` would.

    Args:
        module: Any PyTorch network. It is copied, and left as it is.
        inputs: The rows, as an array, a tensor or a data frame, or several of those in a tuple or
            a dict. A `Dataset` or a `DataLoader` holds the targets too, so leave those out.
        targets: A class or a value for each row, or a matrix for several targets.
        *overrides: Settings as on the command line.
        test: The inputs and targets to score on, or a `Dataset` or `DataLoader`. Without it,
            `dataset.test_share` of the rows are held out.
        row_weights: Each row's factor in the log-likelihood.
        vocabulary_size: Given if the inputs are token ids, which are never scaled.
        method: As for `run`.
        prior: As for `run`.
        likelihood: As for `run`.

    Returns:
        The finished run.
    """
    if isinstance(targets, str):  # a Dataset needs no targets, so this is the first override
        targets, overrides = None, (targets, *overrides)
    config = _config_of(overrides, _FIT_VALUES, method=method, prior=prior, likelihood=likelihood)
    if (config.dataset.kind, config.model.kind) != ("arrays", "custom"):
        raise UsageError(
            "fit takes its data and model as arguments. Leave out dataset= and model=."
        )
    with experiment.computing(config):
        read = reader_of_objects(inputs, targets, test, vocabulary_size, row_weights)
        stored = preparation_to_reuse(config.continue_from, config)
        setup = assemble(config, read, module, stored=stored)
        result = experiment.run(config, setup)
    given = {"module": module, "likelihood": likelihood, "dataset": setup.dataset}
    return replace(result, given=given | {"trust_code": True})


def resume(
    run: str | Path,
    *overrides: str,
    module: nn.Module | None = None,
    inputs: Any = None,
    targets: Any = None,
    test: Any = None,
    row_weights: Any = None,
    vocabulary_size: int | None = None,
    method: Method[Any] | None = None,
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
        row_weights: As for `fit`.
        vocabulary_size: As for `fit`.
        method: As for `run`.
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
    # The run has stored all that there is to a built-in method, prior or likelihood.
    custom = {
        group: value
        for group, value in {"method": method, "prior": prior, "likelihood": likelihood}.items()
        if getattr(value, "kind", "custom") == "custom"
    }
    # Inputs that are a Dataset bring their targets.
    arguments = {"module": module, "inputs": inputs, "targets": inputs, **custom}
    names = [name for name, value in arguments.items() if value is not None]
    config = resumption.stored_config(folder, values_of(overrides), trust_code, names)
    config = _with_custom(config, **custom)
    with experiment.computing(config):
        read = None
        if inputs is not None:
            read = reader_of_objects(inputs, targets, test, vocabulary_size, row_weights)
        setup = assemble(config, read, module, stored=read_preparation(folder))
        result = resumption.resume(folder, config, same_code, setup)
    return replace(result, given=given | {"dataset": setup.dataset})


def compare(
    *overrides: str,
    methods: Sequence[str | Method[Any]] | str | None = None,
    budget: int = 1000,
    seeds: int = 3,
    out: str | Path | None = None,
    **objects: Any,
) -> "Compared":
    """Rank methods at one budget against one reference, as `bdlrun compare` does.

    Args:
        *overrides: Settings as on the command line. Each method takes the `method.KEY`s it has.
        methods: Names, your own files as `FILE.py` or `FILE.py:CLASS`, and objects. Each gets the
            budget. None is all built-in ones.
        budget: The passes over the training rows that each run may take.
        seeds: The number of runs of each method.
        out: The folder for the tables and the report. None is a new one under `outputs/sweeps`.
        **objects: The arguments of `run` or `fit` by name, such as `module`, `inputs`, `targets`.

    Returns:
        The verdict, the summary's rows, the runs, and why any method failed.
    """
    from bdlrun.cli import comparison

    if isinstance(methods, str):
        methods = methods.split(",")
    for method in methods or ():
        expected = "a name, or an object such as HMC()"
        require(isinstance(method, str | Method), "methods", method, expected)
    if not objects and all(isinstance(method, str) for method in methods or ()):
        return comparison.compare(overrides, methods, budget, seeds, out)

    # Python objects cannot reach a sweep's jobs, so these runs are made here, one after another.
    if any(override.startswith("launcher=") for override in overrides):
        raise UsageError("A launcher's jobs cannot take Python objects. Give files and factories.")
    to_fit = [objects.pop(name) for name in ("module", "inputs", "targets") if name in objects]
    if len(to_fit) == 1:
        raise UsageError("Give module and its data together, or neither.")
    make_run = partial(fit, *to_fit, **objects) if to_fit else partial(run, **objects)
    return comparison.compare(overrides, methods, budget, seeds, out, make_run)


def load(
    run: Result | str | Path,
    device: str | torch.device = "cpu",
    *,
    module: nn.Module | None = None,
    trust_code: bool = False,
    weights: str | Path | None = None,
    likelihood: Any = None,
) -> Posterior:
    """Open a run's stored posterior, or a file that `Posterior.save` wrote.

    Args:
        run: A result, the folder of a finished run, or such a file.
        device: Where to compute. It need not be the run's device.
        module: The network of a run that had its own. It must compute what the run's did.
        trust_code: Whether to import the model's or the likelihood's code that the run names.
        weights: Where the file of a torchvision network's weights is now, if it has moved.
        likelihood: The function of a run whose likelihood was given in Python.

    Returns:
        The posterior. A run's can also `predict` from files and data frames, and `score`.
    """
    path = run.folder if isinstance(run, Result) else Path(run).expanduser()
    if path.is_file():
        return open_posterior(path, module, device, likelihood)
    posterior = RunPosterior(
        path, device, module=module, trust_code=trust_code, weights=weights, likelihood=likelihood
    )
    # Without its network it still gives its draws, and says what is missing when that is needed.
    with suppress(UsageError):
        posterior.make_module()
    return posterior


def _config_of(overrides: Sequence[str], values: dict[str, Any], **given: Any) -> Config:
    """The settings, from the user's overrides and the method, prior and likelihood in `given`."""
    from bdlrun.cli.composition import compose_config  # so that `load` does not import Hydra

    is_method = isinstance(given["method"], Method | None)
    require(is_method, "method", given["method"], "an object such as bdlrun.methods.HMC()")
    objects, custom = {}, {}
    for group, value in given.items():
        if isinstance(value, _CLASSES[group]):
            objects[group] = value
        elif value is not None:  # a distribution or a function takes the keys of `custom`
            custom[group] = value
    for override in overrides:
        key, _, choice = override.lstrip("+").partition("=")
        group = key.partition(".")[0]
        if group in objects or (key in custom and choice != "custom"):
            raise UsageError(f"The {group} is given as an argument too. Leave one of the two out.")
    config = compose_config(overrides, values | dict.fromkeys(custom, "custom"), **objects)
    return _with_custom(config, **custom)


def _with_custom(
    config: Config, method: Any = None, prior: Any = None, likelihood: Any = None
) -> Config:
    """Hands the user's own objects to the settings that stand for them."""
    if method is not None:
        config.method.given = method
    if prior is not None:
        config.prior.distribution = priors.Custom.of_any(prior).distribution  # type: ignore[attr-defined]
    if likelihood is not None:
        config.likelihood.given = likelihoods.Custom.of_any(likelihood, 1).given  # type: ignore[attr-defined]
    return config
