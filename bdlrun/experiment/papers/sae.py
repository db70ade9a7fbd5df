"""Delaunoy and Louppe (2021), "SAE: Sequential Anchored Ensembles"."""

from functools import partial

from bdlrun.experiment.papers import pictures
from bdlrun.experiment.papers.exhibit import Cell, Exhibit, Job, metric
from bdlrun.methods.ensembles.sae import SAE

# The method and the budget of each column of the paper's table.
_COLUMNS = (("ae", 1000), ("sae", 1000), ("ae", 10_000), ("sae", 10_000))
# The paper's "W2", which is the negated W1.
_MINUS_W1 = (-0.148, -0.178, -0.137, -0.185)
# The published values for each dataset and score, in the order of `_COLUMNS`.
_FIDELITY = {
    "cifar10": {
        "agreement": (0.849, 0.856, 0.862, 0.903),
        "total_variation": (0.201, 0.176, 0.199, 0.133),
    },
    "cifar10_c": {
        "agreement": (0.726, 0.772, 0.746, 0.787),
        "total_variation": (0.262, 0.212, 0.236, 0.200),
    },
    "imdb": {
        "agreement": (0.892, 0.887, 0.926, 0.916),
        "total_variation": (0.109, 0.110, 0.086, 0.099),
    },
    "dermamnist": {
        "agreement": (0.877, 0.880, 0.897, 0.893),
        "total_variation": (0.104, 0.098, 0.089, 0.086),
    },
    "uci_gap": {"minus_w1": _MINUS_W1},
    "uci": {"minus_w1": _MINUS_W1},
}
# The published sizes of the ensembles for each budget, in the order of `_SIZES`.
_SIZES = ("ae_members", "sae_chains", "sae_per_chain", "sae_per_chain_uci")
_MEMBERS = {
    200: (2, 1, 50, 21),
    500: (5, 2, 75, 31),
    1000: (10, 3, 117, 47),
    10_000: (100, 10, 450, 181),
}


def _ensemble(dataset: str, method: str, budget: int) -> Job:
    smoke = [
        f"method.budget={2 if budget == 1000 else 4}",
        "method.epochs=2",
        "dataset.train_size=200",
    ]
    smoke += ["method.short_epochs=1", "method.chains=1"] if method == "sae" else []
    overrides = [f"method={method}", f"dataset={dataset}", f"method.budget={budget}"]
    if dataset == "uci":
        # This problem has a shipped reference. The smoke scale has fewer rows, so it makes its own.
        overrides += ["dataset.standardize_on=all"]
        smoke += ["reference=checked", "reference_checked.budget=20000"]
        smoke += ["reference_hmc.leapfrog_steps=20"]
    else:
        overrides += ["reference=published"]
    seeds = 5 if dataset.startswith("uci") else 1
    return Job(tuple(overrides), tuple(smoke), seeds)


def _ensemble_size(budget: int, column: str) -> int:
    usual, uci = SAE(budget=budget), SAE(budget=budget, short_epochs=5)
    sizes = {
        "ae_members": budget // usual.epochs,
        "sae_chains": usual.chains or 1,
        "sae_per_chain": usual.members_per_chain,
        "sae_per_chain_uci": uci.members_per_chain,
    }
    return sizes[column]


EXHIBITS = {
    "sae_fidelity": Exhibit(
        title="Closeness to HMC by method and budget in epochs",
        cells=[
            Cell(
                row=f"{dataset} {score}",
                column=f"{method}_{budget}",
                published=published[position],
                job=_ensemble(dataset, method, budget),
                read=metric("w1", -1) if score == "minus_w1" else metric(score),
                decimals=3,
            )
            for dataset, scores in _FIDELITY.items()
            for score, published in scores.items()
            for position, (method, budget) in enumerate(_COLUMNS)
        ],
        notes=(
            'minus_w1 is the Wasserstein distance W1 with a minus sign. The paper calls it "W2". '
            "Its published values are for uci_gap, the competition's energy data. The row uci is "
            "our copy of that problem: energy's gap split 0, standardised over all rows. We infer "
            "this standardisation, since the competition does not state it.",
        ),
    ),
    "sae_anchors": Exhibit(
        title="The fraction of the prior's variance that SAE's anchors span, for four step sizes",
        cells=[
            Cell(row=step, column="span", compute=partial(pictures.walk_span, float(step)))
            for step in ("0.01", "0.02", "0.03", "0.05")
        ],
        notes=(
            f"{pictures.WALK_ANCHORS} anchors on a prior of variance "
            f"{pictures.WALK_PRIOR_VARIANCE}, as for CIFAR-10 at 1,000 epochs.",
        ),
        draw=pictures.walk,
    ),
    "sae_members": Exhibit(
        title="Members by budget in epochs",
        cells=[
            Cell(
                row=str(budget),
                column=column,
                published=size,
                compute=partial(_ensemble_size, budget, column),
                decimals=0,
            )
            for budget, published in _MEMBERS.items()
            for column, size in zip(_SIZES, published, strict=True)
        ],
        notes=("At some budgets, the published chains end one member before the budget does.",),
    ),
}
