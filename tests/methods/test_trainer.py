from dataclasses import replace

import numpy as np
import pytest
import torch

from bdlrun.core.devices import subnormals_are_flushed
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods import AE, MAP, SAE, Adam
from bdlrun.methods.training.batches import Batches
from bdlrun.methods.training.trainer import Trainer
from bdlrun.models import MODEL_KINDS
from bdlrun.settings import MlpSettings
from tests.problems import all_draws, make_problem, random_dataset, small_problem

BUILT_IN = [kind for kind in MODEL_KINDS if kind not in ("custom", "torchvision", "transformers")]


def started(trainer, chains):
    theta = trainer.problem.initial(trainer.seed, chains)
    return trainer.start(chains, 0, theta, anchors=theta.flip(1))


def test_it_takes_the_steps_of_a_plain_loop_with_the_anchor_in_the_loss():
    problem, optimizer = make_problem(random_dataset(), variance=0.1), Adam(beta1=0.8)
    trainer = Trainer(problem, MAP(batch_size=10), seed=0, holdout=0.25, total_epochs=3)
    training = started(trainer, [0])
    theta = training.theta.clone().requires_grad_()
    adam = torch.optim.Adam([theta], optimizer.lr, betas=(0.8, 0.999))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 9, optimizer.final_lr)
    for epoch in range(3):
        trainer.run_epoch(training, optimizer, 3)
        for (rows,) in trainer.batches.epoch([(0, 0, epoch)]):
            total = problem.log_likelihood(theta, problem.inputs[rows], problem.targets[rows])
            loss = -30 * total / 10 + (theta - training.anchors).square().sum() / (2 * 0.1)
            adam.zero_grad()
            loss.sum().backward()
            adam.step()
            schedule.step()
    torch.testing.assert_close(training.theta, theta.detach())


@pytest.mark.parametrize("kind", BUILT_IN)
def test_members_train_alike_together_and_one_at_a_time(kind):
    problem = small_problem(kind)
    settings = MAP(batch_size=8, holdout=0, optimizer=Adam(lr=1e-4))
    moves = []
    for size in (1, 2):
        trainer = Trainer(problem, replace(settings, group_size=size), seed=0, total_epochs=2)
        training = started(trainer, [0, 1])
        trainer.run_epoch(training, settings.optimizer, 1)
        moves.append(training.theta - trainer.problem.initial(trainer.seed, [0, 1]))
    # Adam gives a full step to a gradient at rounding level, so single weights may differ.
    assert (moves[0] - moves[1]).norm() < 2e-3 * moves[0].norm()


def test_each_member_keeps_its_own_best_epoch():
    dataset = random_dataset()
    dataset.train.targets[:] = np.where(np.arange(40) % 5, dataset.train.inputs[:, 0] > 0, 2)
    problem = make_problem(dataset, MlpSettings(hidden=[30]), variance=100)
    trainer = Trainer(problem, MAP(batch_size=10), seed=0, holdout=0.25, total_epochs=0)
    training, history, objectives = started(trainer, list(range(6))), [], []
    held_out = np.setdiff1d(np.arange(40), trainer.batches.rows)
    for _ in range(15):
        trainer.run_epoch(training, Adam(), 15)
        history.append(theta := training.theta.clone())
        total = problem.log_likelihood(theta, problem.inputs[held_out], problem.targets[held_out])
        objectives.append(30 * total / 10 - (theta - training.anchors).square().sum(1) / 200)
    best = torch.stack(objectives).argmax(0)
    assert len(set(best.tolist())) > 1
    assert torch.equal(training.best_theta, torch.stack(history)[best, range(6)])


@pytest.mark.parametrize(
    ("rows", "largest", "shape"), [(10, 5, (2, 5)), (65, 64, (2, 33)), (7, None, (1, 7))]
)
def test_an_epoch_covers_every_row_in_equal_batches(rows, largest, shape):
    problem, settings = make_problem(random_dataset(rows=rows)), MAP(batch_size=largest)
    epoch = Batches(problem, np.arange(rows), settings, 0, 1).epoch([(0,), (1,)])
    assert epoch[:, 0].shape == shape
    assert set(epoch[:, 0].flatten().tolist()) == set(range(rows))
    assert not torch.equal(epoch[:, 0], epoch[:, 1])


@pytest.mark.parametrize(
    ("budget", "chains", "members", "members_on_uci"),
    [(200, 1, 51, 21), (500, 2, 76, 31), (1000, 3, 117, 47), (10_000, 10, 451, 181)],
)
def test_the_budget_gives_the_papers_ensembles(budget, chains, members, members_on_uci):
    settings = SAE(budget=budget)
    assert (settings.chains, settings.members_per_chain) == (chains, members)
    assert SAE(budget=budget, short_epochs=5).members_per_chain == members_on_uci


def test_an_sae_chain_starts_as_an_ae_member_and_goes_on_from_it():
    problem = make_problem(random_dataset())
    frozen = Adam(lr=1e-9, final_lr=0)
    ae, _ = all_draws(AE(budget=6, epochs=3).bind(problem, 0))
    method = SAE(budget=14, epochs=3, chains=2, short_optimizer=frozen).bind(problem, 0)
    sae, state = all_draws(method)
    np.testing.assert_allclose(sae, np.repeat(ae[0][:, None], 3, axis=1), atol=1e-6)
    assert (state.anchors != method.init().anchors).float().mean() > 0.7
    assert torch.equal(state.training.anchors, state.anchors)


def test_a_training_that_overflows_says_where():
    problem = make_problem(random_dataset(classes=0), MlpSettings(hidden=[8, 8]))
    settings = SAE(budget=10, epochs=2, chains=1, short_optimizer=Adam(lr=1e30))
    with pytest.raises(
        NonFiniteError, match=r"epoch \d of member 1 of chain 0.*short_optimizer.lr"
    ):
        all_draws(settings.bind(problem, 0))


def test_perturbed_targets_need_a_known_noise():
    with pytest.raises(UsageError, match=r"likelihood\.noise_std"):
        AE(perturb_targets=True).bind(make_problem(random_dataset(classes=0)), 0)


def test_subnormal_weights_are_flushed_in_training_and_nowhere_else():
    problem, settings = make_problem(random_dataset()), MAP()
    trainer = Trainer(problem, settings, 0, 1)
    # With all weights near 0, the first layer has no gradient but the prior's.
    training = trainer.start([0], 0, torch.full((1, problem.size), 1e-41))
    trainer.run_epoch(training, settings.optimizer, 1)
    assert not training.theta[0, :24].any()
    assert not subnormals_are_flushed()
