"""The inference methods. The arguments of each are its `method.*` config keys."""

from bdlrun.methods.approximate.ivon import IVON
from bdlrun.methods.approximate.laplace import Laplace
from bdlrun.methods.approximate.swag import SWAG
from bdlrun.methods.approximate.vi import VI
from bdlrun.methods.auto.method import Auto
from bdlrun.methods.base import Draws, Method, Plan, Report, Step
from bdlrun.methods.ensembles.ae import AE
from bdlrun.methods.ensembles.deep_ensemble import DeepEnsemble
from bdlrun.methods.ensembles.map import MAP
from bdlrun.methods.ensembles.sae import SAE
from bdlrun.methods.markov_chain import MarkovChain
from bdlrun.methods.mcmc.gibbs.sampler import Gibbs
from bdlrun.methods.mcmc.hmc import HMC
from bdlrun.methods.mcmc.mclmc import MCLMC
from bdlrun.methods.mcmc.smc import SMC
from bdlrun.methods.sgmcmc.sghmc import SGHMC
from bdlrun.methods.sgmcmc.sgld import SGLD
from bdlrun.methods.training.adam import Adam

__all__ = [
    "AE",
    "HMC",
    "IVON",
    "MAP",
    "MCLMC",
    "SAE",
    "SGHMC",
    "SGLD",
    "SMC",
    "SWAG",
    "VI",
    "Adam",
    "Auto",
    "DeepEnsemble",
    "Draws",
    "Gibbs",
    "Laplace",
    "MarkovChain",
    "Method",
    "Plan",
    "Report",
    "Step",
]
