"""Papamarkou (2022), "The premise of approximate MCMC in Bayesian deep learning"."""

from functools import partial

from bdlrun.experiment.papers import pictures
from bdlrun.experiment.papers.exhibit import Cell, Exhibit, Job, metric
from bdlrun.runs.result import Result

# Every chain of the paper takes this many sweeps.
_SWEEPS = 110_000
# The paper's accuracies (%) when only the last sweeps are used, for each of these chain lengths.
_LENGTHS = (1000, 10_000, 20_000, 30_000)
_ACCURACY = {"mnist": (88.31, 90.75, 91.12, 91.20), "fmnist": (78.93, 80.89, 81.36, 81.53)}
# The paper's proposal variances of the four layers, for each batch size.
_VARIANCES = {
    600: "[5e-2,5e-4,5e-4,5e-5]",
    1800: "[2e-2,2e-4,2e-4,2e-5]",
    3000: "[1e-2,1e-4,1e-4,1e-5]",
    4200: "[1e-2,1e-4,1e-4,1e-5]",
}
# The published acceptance rates (%) of the four layers, for each batch size that has them.
_ACCEPTANCE = {1800: (41.41, 30.68, 31.92, 35.66), 3000: (54.95, 45.73, 44.98, 51.54)}
_SMOKE = ("method.sweeps=400", "method.burn_in=100")
_SMOKE_LENGTHS = "evaluation.chain_lengths=[10,100,200,300]"
# Acceptance is counted in every sweep, so these runs need not score every draw.
_UNSCORED = ("method.thin=100", "evaluation.chain_lengths=[]")


def _chain(dataset: str, *changes: str) -> Job:
    return Job(
        ("experiment=gibbs_paper", f"dataset={dataset}", *changes), (*_SMOKE, _SMOKE_LENGTHS)
    )


def _scored_chain(dataset: str) -> Job:
    # Nothing adapts, so the burn-in leaves the chain as it is. It saves scoring unused draws.
    return _chain(dataset, f"method.burn_in={_SWEEPS - max(_LENGTHS)}")


def _accuracy_of_last(position: int, run: Result) -> float | None:
    """Reads a chain length by its position, since the smoke scale has shorter ones."""
    lengths = run.record["identity"]["evaluation.chain_lengths"][position : position + 1]
    rows = (row for row in run.table("chain_length") if int(row["chain_length"]) in lengths)
    return next((100 * float(row["accuracy"]) for row in rows), None)


def _acceptance_of(layer: int, run: Result) -> float | None:
    rows = run.table("acceptance")
    # With one block for all the weights, the run has one rate, which holds for every layer.
    layer = 0 if len(rows) == 1 else layer
    return 100 * float(rows[layer]["acceptance_rate"]) if layer < len(rows) else None


def _layers(row: str, job: Job, published: tuple[float, ...] | None = None) -> list[Cell]:
    return [
        Cell(
            row=row,
            column=f"layer_{layer + 1}",
            published=published[layer] if published else None,
            job=job,
            read=partial(_acceptance_of, layer),
        )
        for layer in range(4)
    ]


def _batch_job(batch: int, keep_rejected: bool) -> Job:
    changes = [f"method.batch_size={batch}", f"method.proposal_variance={_VARIANCES[batch]}"]
    changes += ["method.keep_rejected=true"] if keep_rejected else []
    return _chain("mnist", *changes, *_UNSCORED)


def _xor_job(depth: int, exact: bool) -> Job:
    overrides = [
        "method=gibbs",
        "method.arrival=none",
        "dataset=noisy_xor",
        f"model.hidden=[{','.join(['2'] * depth)}]",
        f"method.sweeps={_SWEEPS}",
        "method.burn_in=10000",
        "method.chains=1",
        "method.thin=10",
        "method.blocking=nodes",
        "method.adapt=false",
        "reference=none",
    ]
    if exact:
        overrides += ["method.proposal_variance=0.001"]
    else:
        overrides += ["method.proposal_variance=0.04", "method.batch_size=100"]
    return Job(tuple(overrides), _SMOKE, seeds=10)


EXHIBITS = {
    "gibbs_accuracy": Exhibit(
        title="Test accuracy (%) by chain length",
        cells=[
            Cell(
                row=dataset,
                column=str(length),
                published=published[position],
                job=_scored_chain(dataset),
                read=partial(_accuracy_of_last, position),
            )
            for dataset, published in _ACCURACY.items()
            for position, length in enumerate(_LENGTHS)
        ],
        notes=("A chain length L is the last L sweeps.",),
    ),
    "gibbs_acceptance": Exhibit(
        title="Acceptance rate (%) on MNIST by batch size and layer",
        cells=[
            cell
            for batch in _VARIANCES
            for suffix in ("", "_keep_rejected")
            for cell in _layers(
                f"{batch}{suffix}", _batch_job(batch, bool(suffix)), _ACCEPTANCE.get(batch)
            )
        ],
        notes=(
            "keep_rejected follows the authors' library. The other rows follow the paper's text.",
        ),
    ),
    "gibbs_batches": Exhibit(
        title="Test accuracy (%) of single chains on noisy XOR, exact against minibatch",
        cells=[
            Cell(
                row=row,
                column=column,
                job=_xor_job(depth, column == "exact"),
                read=metric("accuracy", 100),
            )
            for row, depth in (("one_hidden_layer", 1), ("six_hidden_layers", 6))
            for column in ("exact", "minibatch")
        ],
        notes=(
            "The author shows this as a picture, without values. The chain's length is our choice.",
        ),
    ),
    "gibbs_blocks": Exhibit(
        title="Acceptance rate (%) on MNIST as blocks shrink, and with one variance at every depth",
        cells=[
            cell
            for row, changes in {
                "all": ("method.blocking=all", "method.proposal_variance=1e-2"),
                "layers": ("method.blocking=layers",),
                "nodes": ("method.blocking=nodes",),
                "blocks_of_100": ("method.block_size=100",),
                "blocks_of_10": (),
                "one_variance": ("method.proposal_variance=1e-2",),
            }.items()
            for cell in _layers(row, _chain("mnist", *changes, *_UNSCORED))
        ],
        notes=(
            "The rows all and one_variance use the first layer's variance, 0.01, throughout. "
            "The author makes these points without a table.",
        ),
    ),
    "gibbs_uncertainty": Exhibit(
        title="Sure and unsure test images, and the mean predictive entropy",
        cells=[
            Cell(
                row=dataset, column=name, job=_scored_chain(dataset), read=metric(name), decimals=3
            )
            for dataset in _ACCURACY
            for name in ("entropy", "mutual_information")
        ],
        draw=pictures.sure_and_unsure,
    ),
}
