"""The NeurIPS 2021 competition on approximate inference (Wilson et al. 2022, tables 2 and 3)."""

from bdlrun.experiment.papers.exhibit import Cell, Exhibit, Job, metric

# Each entry had a budget of its own. Ours all get this many passes.
_BUDGET = 1000
_SMOKE_OF_A_GAUSSIAN = (
    "method.budget=4",
    "method.chains=1",
    "method.draws=2",
    "method.search_lr=false",
)
# Our counterpart of each entry, with its overrides at the full scale and those that the smoke scale
# adds. SGHMC was no entry.
_METHODS = {
    "ivon": ((), _SMOKE_OF_A_GAUSSIAN),
    "swag": ((), _SMOKE_OF_A_GAUSSIAN),
    "sae": ((), ("method.budget=2", "method.epochs=2", "method.chains=1")),
    "sghmc": (
        # These were chosen on DermaMNIST's first 1,000 rows. A longer warm start overfits.
        ("method.chains=4", "method.map_epochs=50"),
        ("method.budget=9", "method.chains=1", "method.map_epochs=0", "method.burn_in=1"),
    ),
}
# The published values for each dataset and score, in the order of `_METHODS`.
_ENTRIES = {
    "cifar10_c": {
        "agreement": (0.787, 0.778, 0.773, None),
        "total_variation": (0.198, 0.219, 0.210, None),
    },
    "dermamnist": {
        "agreement": (0.884, 0.890, 0.875, None),
        "total_variation": (0.099, 0.098, 0.107, None),
    },
    "uci_gap": {"w1": (0.094, 0.166, 0.116, None)},
}


def _job(dataset: str, method: str) -> Job:
    full, smoke = _METHODS[method]
    overrides = (f"method={method}", f"dataset={dataset}", f"method.budget={_BUDGET}", *full)
    return Job((*overrides, "reference=published"), (*smoke, "dataset.train_size=200"))


EXHIBITS = {
    "competition": Exhibit(
        title="The NeurIPS 2021 competition's entries, beside our methods at 1,000 passes",
        cells=[
            Cell(
                row=f"{dataset} {score}",
                column=method,
                published=value,
                job=_job(dataset, method),
                read=metric(score),
                decimals=3,
            )
            for dataset, scores in _ENTRIES.items()
            for score, published in scores.items()
            for method, value in zip(_METHODS, published, strict=True)
        ],
        notes=(
            "The entries were an IVON mixture, MultiSWAG and SAE, each tuned by its team and with "
            "a budget of its own. All of ours but SAE tune themselves, and only IVON is tempered.",
        ),
    ),
}
