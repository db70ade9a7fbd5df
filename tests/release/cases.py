"""The commands behind tests/fixtures/release-0.1.0. They are given in a copy of that folder."""

import numpy as np
import torch
from torch import nn

COMMON = ["reference=none", "report.enabled=false", "device=cpu", "threads=1", "data_dir=data"]
MLP = ["model.hidden=[3]", "model.activation=tanh"]
CLASSES = ["dataset=arrays", "dataset.path=classes.npz"]
VALUES = ["dataset=arrays", "dataset.path=values.npz"]
TABLE = ["dataset=table", "dataset.path=houses.csv", "dataset.target=price"]
FACTORY = ["model=custom", "model.factory=networks.py:normalised", "+model.options.width=3"]
OWN_HMC = [
    "reference=hmc",
    *(f"reference_hmc.{key}" for key in ("iterations=20", "warmup=5", "leapfrog_steps=3")),
]


def method(kind, keys):
    return [f"method={kind}", *(f"method.{key}" for key in keys.split())]


_TRAINING = "epochs=4 batch_size=12 group_size=2 optimizer.lr=0.02"
MAP = method("map", _TRAINING)
AE = method("ae", f"{_TRAINING} budget=12")
SAE = method("sae", f"{_TRAINING} budget=24 chains=3 short_epochs=2")
GIBBS = method("gibbs", "sweeps=50 burn_in=10 batch_size=20 start=map map_epochs=3")
HMC = method("hmc", "iterations=14 warmup=4 leapfrog_steps=3 chains=2")
LANGEVIN = [*method("custom", "module=langevin.py steps=12"), "+method.options.step_size=2e-3"]

# Each command, and the step in which it was stopped.
INTERRUPTED = {
    "map": ([*CLASSES, *MLP, *MAP], 2),
    "deep_ensemble": ([*CLASSES, *MLP, *method("deep_ensemble", f"{_TRAINING} budget=12")], 5),
    "ae": ([*VALUES, *MLP, *AE], 6),
    "sae": ([*CLASSES, *MLP, *SAE], 11),
    "gibbs": ([*CLASSES, *MLP, *GIBBS], 4),
    "gibbs_in_its_start": ([*CLASSES, *MLP, *GIBBS, "seed=1"], 2),
    "hmc": ([*VALUES, *MLP, *HMC], 7),
    "sghmc": ([*CLASSES, *MLP, *method("sghmc", "budget=20 map_epochs=2 burn_in=2")], 6),
    "custom": ([*CLASSES, *MLP, *LANGEVIN], 5),
    "factory": ([*CLASSES, *FACTORY, *AE], 6),
}
FINISHED = {
    "regression": [*VALUES, *MLP, *SAE],
    "table": [*TABLE, *MLP, *AE, "dataset.test_share=0.1"],
    "factory_finished": [*CLASSES, *FACTORY, *AE, "seed=1", *OWN_HMC],
    "first_chains": [*CLASSES, *MLP, *HMC, *OWN_HMC],
    "second_chains": [*CLASSES, *MLP, *HMC, *OWN_HMC, "seed=1"],
    # It leaves a remark of each kind that a later release has to tell apart.
    "remarks": [
        *(*CLASSES, *MLP, *GIBBS, "reference=auto", "reference_hmc.iterations=1000000000"),
        *("posterior.max_bytes=1000", "evaluation.chain_lengths=[10,500]"),
        "method.keep_rejected=true",
    ],
}
# Given to `fit`: the module, the arrays, the overrides, and the step in which it was stopped.
FITS = {
    "fit": ("network", "values", AE, None),
    "fit_pictures": ("convolutional", "pictures", MAP, None),
    "fit_interrupted": ("network", "values", [*AE, "seed=1"], 6),
}
# Only their ids are stored.
PINNED = [
    [],
    ["method=gibbs"],
    ["method=hmc", "seed=3", "reference=none"],
    ["method=sghmc", "method.temperature=0.6", "prior.variance=0.5"],
    ["method=map", "model.hidden=[8,8]", "model.activation=gelu", "dataset.validation=0.1"],
    ["method=deep_ensemble", "method.budget=200", "evaluation.chain_lengths=[1]"],
    ["method=gibbs", "dataset=noisy_xor", "method.proposal_variance=[0.1,0.01]"],
    ["method=sae", "method.step_std=0.05", "posterior.max_bytes=1000", "dataset.train_size=99"],
    ["method=ae", *VALUES, "likelihood.noise_std=0.3", "method.perturb_targets=true"],
    ["method=sae", *CLASSES, "dataset.standardize=false", "reference_hmc.chains=2"],
    ["method=hmc", *TABLE, "dataset.ignore=area"],
    [*CLASSES, *LANGEVIN],
    ["method=gibbs", "dataset=mnist"],
    ["method=sae", "dataset=uci", "dataset.name=yacht", "dataset.split=standard", "dataset.fold=2"],
    ["dataset=dermamnist", "method.budget=200"],
]


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2))


def module_of(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return globals()[FITS[name][0]]()


def fit(name, *more):
    import bdlrun

    _, arrays, overrides, _ = FITS[name]
    x, y, x_test, y_test = np.load(f"{arrays}.npz").values()
    return bdlrun.fit(module_of(name), x, y, *COMMON, *overrides, *more, test=(x_test, y_test))
