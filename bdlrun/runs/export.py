"""A run's stored draws in ArviZ's own container."""

import logging
import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from bdlrun.core.devices import exact_arithmetic
from bdlrun.core.streams import Stream
from bdlrun.core.wording import NOT_VALID, is_valid_sampler
from bdlrun.data import Dataset, load_dataset
from bdlrun.errors import UsageError
from bdlrun.runs.evaluator import traced_rows
from bdlrun.runs.finished import FinishedRun
from bdlrun.runs.posterior import RunPosterior
from bdlrun.settings import data_folder
from bdlrun.version import __version__

log = logging.getLogger(__name__)

_MOST_POINTWISE_VALUES = 250_000_000


@exact_arithmetic()
def to_arviz(run: FinishedRun, dataset: Dataset | None = None, **options: Any) -> Any:
    """What must be known of the draws is logged, and kept in the attribute `notes`."""
    try:
        from arviz_base import from_dict
    except ImportError as error:
        raise UsageError(
            "Exporting needs bdlrun's arviz extra. In its folder: pip install '.[arviz]'"
        ) from error
    posterior, notes = RunPosterior(run.folder, **options), list[str]()
    if not len(posterior):
        raise UsageError(
            f"{run.folder} holds no draws. Run again with a higher posterior.max_bytes."
        )
    shards = list(posterior.draws())
    labels = [label for draws in shards for label in zip(draws.chains, draws.indices, strict=True)]
    grid = _grid(labels)
    theta = torch.cat([draws.theta for draws in shards]).numpy()[grid]
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    start = 0
    for each in posterior.description["parameters"]:
        stop = start + math.prod(each["shape"])
        # A name with a slash would be taken for a path in the file.
        name, shape = each["name"].replace("/", "_"), (*grid.shape, *each["shape"])
        groups["posterior"][name], start = theta[..., start:stop].reshape(shape), stop
    for name in set.intersection(*(set(draws.statistics) for draws in shards)):
        groups["sample_stats"][name] = torch.cat([d.statistics[name] for d in shards]).numpy()[grid]
    dims: dict[str, list[str]] = {}
    try:
        dataset = _training_data(run, dataset, len(posterior))
        _add_fit(groups, posterior, dataset, np.array(labels)[grid])
        dims = {"y": ["row"], "prediction": ["test_row"]}
    except _NoRowsError as error:
        notes.append(f"There is no pointwise log-likelihood, because {error}.")
    notes += _about_the_draws(run, posterior, grid, shards[0].centres is not None)
    for note in notes:
        log.warning("%s", note)
    tree = from_dict(dict(groups), dims=dims)
    tree.attrs |= {"run": run.record["id"], "method": run.record["identity"]["method.kind"]}
    tree.attrs |= {"notes": " ".join(notes), "inference_library": f"bdlrun {__version__}"}
    return tree


class _NoRowsError(Exception):
    pass


def _grid(labels: list[tuple[int, int]]) -> np.ndarray:
    """`[chains, draws]` of positions among the labels, with each chain cut to the shortest."""
    by_chain = defaultdict(list)
    for position in sorted(range(len(labels)), key=labels.__getitem__):
        by_chain[labels[position][0]].append(position)
    length = min(map(len, by_chain.values()))
    return np.array([positions[-length:] for positions in by_chain.values()])


def _training_data(run: FinishedRun, dataset: Dataset | None, draws: int) -> Dataset:
    if draws * run.record["train_rows"] > _MOST_POINTWISE_VALUES:
        raise _NoRowsError(
            "it would take over 1 GB. A lower posterior.max_bytes stores fewer draws"
        )
    if dataset is not None:
        if isinstance(dataset.train.inputs, Stream):
            raise _NoRowsError("the training rows are not held in memory")
        return dataset
    if run.config.dataset.kind == "custom":
        raise _NoRowsError("the training data comes from code, which a stored run may not choose")
    try:
        dataset = load_dataset(run.config.dataset, data_folder(run.config.data_dir))
    except UsageError as error:
        raise _NoRowsError("the training data is not where the run read it") from error
    if dataset.fingerprint != run.record["identity"]["data"]:
        raise _NoRowsError("the training data has changed since the run")
    return dataset


def _add_fit(
    groups: dict[str, Any], posterior: RunPosterior, dataset: Dataset, labels: np.ndarray
) -> None:
    """The log-likelihood of each training row, and the two traces that our R-hat is taken of."""
    scaling, scorer, raw = (
        posterior.target_scaling,
        posterior.scorer,
        np.asarray(dataset.train.targets),
    )
    targets = torch.from_numpy(raw if dataset.class_names else scaling.apply(raw)).to(
        posterior.device
    )
    probed, fixed = traced_rows(len(dataset.test), len(raw), posterior.likelihood.outputs)

    def of_each_draw(inputs: np.ndarray, function: Any) -> np.ndarray:
        rows, found = posterior.network_rows(inputs), dict[tuple[int, int], np.ndarray]()
        for draws, outputs in posterior.draws_and_outputs(rows):
            own = zip(draws.chains, draws.indices, strict=True)
            found |= dict(zip(own, function(outputs).float().cpu().numpy(), strict=True))
        return np.array([[found[chain, index] for chain, index in row] for row in labels.tolist()])

    pointwise = of_each_draw(
        dataset.train.inputs[:], lambda o: posterior.likelihood.log_prob(o, targets)
    )
    probes = of_each_draw(dataset.test.inputs[probed], lambda outputs: scorer.traced(outputs.cpu()))
    groups["posterior"]["mean_log_likelihood"] = pointwise[..., fixed].mean(-1, dtype=float)
    groups["posterior"]["prediction"] = probes[
        :, :, np.arange(len(probed)), scorer.diagnosed(probes)
    ]
    groups["log_likelihood"]["y"] = pointwise - np.log(scaling.std).sum().astype(np.float32)
    groups["observed_data"]["y"] = raw


def _about_the_draws(
    run: FinishedRun, posterior: RunPosterior, grid: np.ndarray, is_linearised: bool
) -> list[str]:
    notes, made = [], posterior.description["draws_made"]
    if not run.table("trace"):
        notes.append(
            "These draws are not a Markov chain, so R-hat, ESS and traces say nothing of them."
        )
    if is_linearised:
        notes.append(
            "They predict through the linearised network, and not through the module itself."
        )
    if len(posterior) < made:
        notes.append(f"They were thinned: {len(posterior):,} of {made:,} are stored.")
    if (thin := run.record.get("thin") or run.record["identity"].get("method.thin", 1)) != 1:
        notes.append(f"The sampler was thinned to one draw in {thin} steps.")
    if grid.size < len(posterior):
        notes.append(
            f"Each chain was cut to its last {grid.shape[1]:,} draws, the shortest's length."
        )
    if not is_valid_sampler(run.metrics):
        notes.append(f"The method is {NOT_VALID}.")
    return notes
