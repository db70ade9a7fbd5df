"""Each sampler against a closed form, and the same check failing on a broken sampler."""

from dataclasses import replace

import pytest
import torch

from bdlrun.methods import AE, HMC, SAE, SGHMC, Adam, Gibbs
from bdlrun.methods.ensembles import sae
from bdlrun.methods.mcmc import hmc_transition
from bdlrun.priors.density import CentredGaussian
from tests.problems import LinearRegression, all_draws

# The worst of 14 moments, in Monte Carlo standard errors. Some broken samplers get a shorter run,
# in which a fault is only harder to see.
SOUND, BROKEN = 4.0, 6.0

GIBBS = Gibbs(sweeps=400, burn_in=100, chains=140, block_size=1)
HMC = HMC(iterations=700, warmup=200, chains=16, leapfrog_steps=3)
SGHMC = SGHMC(
    budget=32 * 900, chains=32, map_epochs=5, burn_in=95, batch_size=6, lr=0.05, friction=0.1
)
AE = AE(
    budget=1500 * 80,
    epochs=80,
    batch_size=6,
    holdout=0,
    optimizer=Adam(lr=0.15, final_lr=0.0, beta1=0.8),
)
SAE = SAE(
    budget=120 * 12 * 40,
    chains=120,
    epochs=40,
    short_epochs=40,
    step_std=0.5,
    batch_size=6,
    holdout=0,
    optimizer=AE.optimizer,
    short_optimizer=AE.optimizer,
)


@pytest.fixture(scope="module")
def linear():
    return LinearRegression.make()


def sample(problem, settings):
    return all_draws(settings.bind(problem, seed=0))[0]


def anchored_covariance(linear):
    return linear.covariance @ linear.covariance / linear.problem.prior.variance


@pytest.mark.parametrize("engine", ["torch", "compiled"])
class TestGibbs:
    @pytest.mark.parametrize("adapt", [True, False])
    def test_matches_the_posterior(self, linear, engine, adapt):
        settings = replace(GIBBS, engine=engine, adapt=adapt, proposal_variance=0.5)
        method = settings.bind(linear.problem, seed=0)
        assert (method.sweeper.name, len(method.blocks)) == (engine, 4)
        assert linear.worst_error(all_draws(method)[0]) < SOUND

    def test_fails_if_rejected_blocks_are_kept(self, linear, engine):
        settings = replace(GIBBS, engine=engine, keep_rejected=True)
        assert linear.worst_error(sample(linear.problem, settings)) > BROKEN

    def test_fails_without_the_prior_ratio(self, linear, engine, monkeypatch):
        monkeypatch.setattr(CentredGaussian, "log_ratio", lambda _, new, old: 0 * new)
        assert linear.worst_error(sample(linear.problem, replace(GIBBS, engine=engine))) > BROKEN


def test_hmc_matches_the_posterior(linear):
    assert linear.worst_error(sample(linear.problem, HMC)) < SOUND


def test_hmc_fails_without_the_metropolis_correction(linear, monkeypatch):
    # Long, fixed steps: with short ones the correction has next to nothing to correct.
    coarse = replace(HMC, warmup=0, step_size=0.4)
    assert linear.worst_error(sample(linear.problem, coarse)[:, 50:]) < SOUND
    monkeypatch.setattr(hmc_transition, "acceptance_probability", torch.ones_like)
    assert linear.worst_error(sample(linear.problem, coarse)[:, 50:]) > BROKEN


def test_sghmc_matches_the_posterior_with_a_small_step(linear):
    assert linear.worst_error(sample(linear.problem, SGHMC)) < SOUND


def test_sghmc_fails_with_the_wrong_amount_of_noise(linear):
    cold = replace(SGHMC, temperature=0.5, budget=SGHMC.budget // 3)
    assert linear.worst_error(sample(linear.problem, cold)) > BROKEN


def test_ae_has_the_posterior_mean_and_too_small_a_covariance(linear):
    members = sample(linear.problem, AE)
    assert linear.worst_error(members, anchored_covariance(linear)) < SOUND
    assert linear.worst_error(members) > BROKEN


def test_ae_with_perturbed_targets_matches_the_posterior(linear):
    members = sample(linear.problem, replace(AE, perturb_targets=True))
    assert linear.worst_error(members) < SOUND
    assert linear.worst_error(members, anchored_covariance(linear)) > BROKEN


@pytest.mark.parametrize("perturb_targets", [False, True])
def test_ae_fails_without_its_anchors(linear, perturb_targets, monkeypatch):
    monkeypatch.setattr(type(AE), "anchors", lambda _, members: torch.zeros(len(members), 4))
    fewer = replace(AE, perturb_targets=perturb_targets, budget=AE.budget // 4)
    members = sample(linear.problem, fewer)
    covariance = None if perturb_targets else anchored_covariance(linear)
    assert linear.worst_error(members, covariance) > BROKEN


def test_sae_has_the_distribution_of_ae(linear):
    assert linear.worst_error(sample(linear.problem, SAE), anchored_covariance(linear)) < SOUND


def test_sae_with_perturbed_targets_matches_the_posterior(linear):
    assert linear.worst_error(sample(linear.problem, replace(SAE, perturb_targets=True))) < SOUND


@pytest.mark.parametrize("fault", ["never turns", "never rejects"])
def test_sae_fails_with_a_broken_walk(linear, fault, monkeypatch):
    walk = sae.guided_walk_step
    if fault == "never turns":
        monkeypatch.setattr(sae, "guided_walk_step", lambda *given: (walk(*given)[0], given[2]))
    else:
        monkeypatch.setattr(CentredGaussian, "log_ratio", lambda _, new, old: 0 * new)
    fewer = replace(SAE, chains=SAE.chains // 3, budget=SAE.budget // 3)
    assert linear.worst_error(sample(linear.problem, fewer), anchored_covariance(linear)) > BROKEN
