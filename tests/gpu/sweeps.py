"""The sweeps on which the Triton engine is compared with the torch engine, on any device."""

from dataclasses import dataclass
from itertools import cycle, product

import torch

from bdlrun.backends.kernels.gpu.layout import WIDEST_TILE
from bdlrun.backends.recognition import recognise
from bdlrun.methods.mcmc.gibbs.blocks import make_blocks
from bdlrun.methods.mcmc.gibbs.choice import Trial, disagreement
from bdlrun.methods.mcmc.gibbs.sweep import SweepRule
from bdlrun.settings import MlpSettings
from bdlrun.settings.model import ACTIVATIONS
from tests.problems import CPU, make_problem, random_dataset

BLOCKINGS = ("finer_nodes", "nodes", "layers", "all")
LIKELIHOODS = {
    "categorical": {"classes": 3},
    "fixed_noise": {"classes": 0, "noise_std": 0.7},
    "learned_noise": {"classes": 0},
}


@dataclass(frozen=True)
class Case:
    hidden: tuple[int, ...] = (2,)
    shape: tuple[int, ...] = (3,)
    activation: str = "tanh"
    classes: int = 3
    noise_std: float | None = None
    blocking: str = "nodes"
    block_size: int = 2
    rows: int = 20
    batch_size: int = 13
    likelihood_scale: float = 1.0
    keep_rejected: bool = False
    as_bytes: bool = False
    chains: int = 2
    step_std: float = 0.3
    # Proposed for the first chain, in its first block and in a later one.
    planted: float | None = None

    def rule(self, device=CPU):
        dataset = random_dataset(self.shape, self.classes, self.rows, as_bytes=self.as_bytes)
        model = MlpSettings(hidden=list(self.hidden), activation=self.activation)
        problem = make_problem(dataset, model, 0.8, self.noise_std, device)
        blocks = make_blocks(problem.network, self.blocking, self.block_size)
        return SweepRule(
            problem, blocks, self.batch_size, self.likelihood_scale, self.keep_rejected
        )

    def trial(self, rule):
        trial = Trial.draw(rule, self.chains, self.step_std)
        if self.planted is not None:
            trial.proposal[0, [0, -1]] = self.planted
        return trial

    def disagreement(self, device=CPU):
        rule = self.rule(device)
        return disagreement(triton_engine(rule), rule, self.trial(rule))


def mlp_of(rule):
    return recognise(rule.problem.network, rule.problem.likelihood)


def triton_engine(rule):
    from bdlrun.methods.mcmc.gibbs.triton_engine import TritonEngine

    return TritonEngine(rule, mlp_of(rule), chains=2)


CASES = {
    **{
        activation: Case(hidden=(2, 2), activation=activation, chains=1, step_std=0.7, **options)
        for activation, options in zip(ACTIVATIONS, cycle(LIKELIHOODS.values()))
    },
    **{
        f"{name}-{blocking}": Case(blocking=blocking, likelihood_scale=20 / 13, **options)
        for (name, options), blocking in product(LIKELIHOODS.items(), BLOCKINGS)
    },
    **{
        f"keep_rejected-{blocking}": Case(blocking=blocking, keep_rejected=True, step_std=0.6)
        for blocking in BLOCKINGS
    },
    **{
        f"{value}-{blocking}": Case(activation="relu", blocking=blocking, planted=value)
        for value, blocking in product((torch.nan, torch.inf, 1e38), ("nodes", "layers"))
    },
    "nan-keep_rejected": Case(planted=torch.nan, keep_rejected=True),
    "linear": Case(hidden=(), blocking="finer_nodes"),
    "one_of_everything": Case((1,), (1,), classes=0, noise_std=1.0, rows=1, batch_size=1),
    "deep": Case(hidden=(2, 1, 3, 2), chains=1),
    "deep-layers": Case(hidden=(2, 1, 3, 2), blocking="layers"),
    "full_batch": Case(batch_size=20),
    "bias_alone": Case(shape=(2,), blocking="finer_nodes", block_size=1, chains=1),
    "images": Case(shape=(1, 5, 7), as_bytes=True, blocking="finer_nodes", block_size=17),
    "several_row_tiles": Case(hidden=(2, 2), rows=300, batch_size=270, chains=1),
    "wide": Case(hidden=(2, 17), classes=2, chains=1),
    "many_classes": Case(classes=17, rows=40, chains=1),
    "wide-layers": Case(hidden=(140, 18), blocking="layers", chains=1, step_std=0.02),
}
# Too slow for the interpreter.
LARGE_CASES = {
    "paper": Case(
        hidden=(10, 10, 10),
        shape=(784,),
        activation="sigmoid",
        classes=10,
        blocking="finer_nodes",
        block_size=10,
        rows=6000,
        batch_size=3000,
        step_std=0.05,
    ),
    "widest": Case(
        hidden=(200, WIDEST_TILE, WIDEST_TILE),
        activation="gelu",
        classes=WIDEST_TILE,
        rows=300,
        batch_size=300,
        step_std=0.05,
    ),
    "regression": Case((50,), (8,), "softplus", 0, blocking="layers", keep_rejected=True),
}


def repeats_exactly(case, device, chains=100, repeats=5):
    """A race between threads would show as copies of one chain that differ."""
    rule = case.rule(device)
    engine, trial = triton_engine(rule), Trial.draw(rule, chains=1)
    copies = [None if values is None else values.repeat(chains, 1) for values in trial]
    ratios = torch.cat([engine.sweep(*copies).log_ratios for _ in range(repeats)])
    return bool((ratios == ratios[0]).all())
