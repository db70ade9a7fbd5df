"""Datasets, loaders and several inputs, held in memory and streamed."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import bdlrun
from bdlrun import methods
from bdlrun.core import streams
from bdlrun.errors import UsageError
from bdlrun.given_data import read_rows
from bdlrun.settings.conf_folder import method_class
from tests.library.linear import EXACT_METHODS, ROWS, TwoInputs, X, Y, assert_exact, sampled
from tests.problems import BRIEF

pytestmark = pytest.mark.filterwarnings(
    "ignore::bdlrun.errors.InferenceWarning", "ignore:.*use of fork.*:DeprecationWarning"
)
PAIRS, NAMED = data.TensorDataset(X, Y), {"row": torch.arange(ROWS), "first": X[:, :1]}
SHORT = methods.SGHMC(budget=30, chains=1, batch_size=32, search_lr=False, map_epochs=2)


class Rows(data.Dataset):
    def __init__(self, row, length=ROWS):
        self.row, self.length = row, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.row(index)


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(streams, "MOST_HELD_BYTES", 0)


@pytest.mark.parametrize("name", EXACT_METHODS)
def test_a_shuffling_loader_gives_the_closed_form(name):
    loader = data.DataLoader(PAIRS, batch_size=50, shuffle=True, drop_last=True)
    assert_exact(sampled(loader, EXACT_METHODS[name]))


@pytest.mark.parametrize("name", EXACT_METHODS)
def test_named_inputs_give_the_closed_form(name):
    assert_exact(sampled((NAMED, Y), EXACT_METHODS[name], TwoInputs()))


def test_every_form_of_the_same_rows_gives_the_same_draws():
    def draws(given):
        return sampled(given, SHORT, TwoInputs()).theta

    by_name = Rows(lambda i: {"first": X[i, :1].tolist(), "row": i, "labels": float(Y[i])})
    expected = draws((NAMED, Y))
    for given in (
        ((X[:, :1].double().numpy(), np.arange(ROWS, dtype=np.int32)), Y),
        by_name,
        data.DataLoader(by_name, 7, shuffle=True, num_workers=1),
        Rows(lambda i: ((X[i, :1], i), Y[i])),
        data.TensorDataset(X[:, :1], torch.arange(ROWS), Y),
        [(X[i, :1], i, Y[i]) for i in range(ROWS)],
    ):
        torch.testing.assert_close(draws(given), expected)


def test_small_data_is_read_once_and_takes_the_kernel():
    reads = []
    dataset = Rows(lambda i: reads.append(i) or (X[i % ROWS], Y[i % ROWS]), 10 * ROWS)
    module = nn.Sequential(nn.Linear(2, 1))
    through_loader = sampled(data.DataLoader(dataset, 8), SHORT, module)
    assert reads.count(500) == 1
    assert torch.equal(
        through_loader.theta, sampled((X.repeat(10, 1), Y.repeat(10)), SHORT, module).theta
    )


@pytest.mark.parametrize("kind", BRIEF)
def test_a_stream_gives_the_draws_of_rows_in_memory(kind, monkeypatch):
    keys = BRIEF[kind] | ({"batch_size": 40} if kind == "gibbs" else {})
    held = sampled((NAMED, Y), method_class(kind)(**keys), TwoInputs())
    monkeypatch.setattr(streams, "MOST_HELD_BYTES", 0)
    assert isinstance(read_rows((NAMED, Y))[0].inputs, streams.Stream)
    stream = sampled((NAMED, Y), method_class(kind)(**keys), TwoInputs())
    torch.testing.assert_close(stream.theta, held.theta)
    assert stream.diagnostics["passes"] == held.diagnostics["passes"]


def test_a_frozen_body_sees_each_streamed_row_once(streamed):
    reads, body = [], nn.Linear(2, 2).requires_grad_(False)
    with torch.no_grad():
        body.weight.copy_(torch.eye(2)), body.bias.zero_()
    dataset = Rows(lambda i: reads.append(i) or (X[i], Y[i]))
    assert_exact(sampled(dataset, EXACT_METHODS["hmc"], nn.Sequential(body, nn.Linear(2, 1))))
    assert reads.count(ROWS - 1) <= 3  # the first pass, the probe, and the features


class OwnBatches(data.BatchSampler):
    pass


class DistributedWrapper(data.DistributedSampler):
    """Shares out the rows of another sampler, as Lightning's wrapper does."""

    def __iter__(self):
        rows = list(self.dataset)
        return (rows[place] for place in super().__iter__())


class Strided:
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        return iter(range(self.rank, ROWS, self.world_size))


class FixedShard(Strided):
    def __iter__(self):
        return iter(range(48))


class HalfByEpoch:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(self.epoch % 2, ROWS, 2))


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        ({"sampler": data.SubsetRandomSampler([5, 1, 1, 9])}, [1, 1, 5, 9]),
        ({"batch_sampler": [[3, 2], [7]]}, [2, 3, 7]),
        ({"sampler": data.DistributedSampler(PAIRS, 2, 0)}, range(ROWS)),
        ({"sampler": data.DistributedSampler(PAIRS, 5, 3, drop_last=True)}, range(ROWS)),
        ({"batch_sampler": OwnBatches(data.DistributedSampler(PAIRS, 7, 1), 5, True)}, range(ROWS)),
        ({"sampler": DistributedWrapper([9, 1, 1, 5, 70], 2, 1)}, [1, 1, 5, 9, 70]),
        ({"sampler": Strided(rank=2, world_size=3)}, range(ROWS)),
    ],
)
def test_a_sampler_of_fixed_rows_is_honoured(keys, rows):
    found = read_rows(data.DataLoader(PAIRS, **keys), row_weights=np.arange(ROWS))[0]
    np.testing.assert_array_equal(found.inputs, X[list(rows)])
    np.testing.assert_array_equal(found.weights, rows)


def test_the_users_sampler_and_generator_stay_as_they_are():
    generator, sampler = torch.Generator(), data.DistributedSampler(PAIRS, 2, 1)
    before = generator.get_state(), list(sampler)
    read_rows(data.DataLoader(PAIRS, shuffle=True, generator=generator))
    read_rows(data.DataLoader(PAIRS, sampler=sampler))
    assert torch.equal(generator.get_state(), before[0])
    assert list(sampler) == before[1]


def jittered(index):
    noise = torch.randn(()) + np.random.standard_normal() + random.gauss(0, 1)  # noqa: NPY002
    return X[index] + noise / 3**0.5 * torch.tensor([1.0, 0.0]), Y[index]


def test_augmentation_is_drawn_anew_from_the_seed_whatever_the_workers():
    seen = []

    def row(index):
        found = jittered(index)
        seen.extend([float(found[0][0])] * (index == 70))
        return found

    method = methods.MAP(epochs=4, holdout=0, batch_size=32)
    module = nn.Linear(2, 1)
    before = torch.get_rng_state(), random.getstate()
    alone = sampled(Rows(row), method, module).theta
    assert len(set(seen)) >= 5
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    in_workers = data.DataLoader(Rows(jittered), num_workers=2)
    assert torch.equal(sampled(in_workers, method, module).theta, alone)


def test_fresh_noise_on_an_input_shrinks_its_slope_as_theory_says():
    method = methods.MAP(epochs=300, holdout=0, batch_size=None, optimizer=methods.Adam(lr=0.05))
    found = sampled(Rows(jittered), method, prior=bdlrun.priors.Gaussian(variance=100)).theta[0]
    design = np.c_[X.numpy(), np.ones(ROWS)]
    expected = np.linalg.solve(design.T @ design + np.diag([ROWS, 0, 0]), design.T @ Y.numpy())
    np.testing.assert_allclose(found, expected, atol=0.02)


@pytest.mark.parametrize("kind", BRIEF)
def test_methods_that_need_one_log_posterior_refuse_augmentation(kind):
    method = method_class(kind)(**BRIEF[kind] | ({"batch_size": None} if kind == "gibbs" else {}))
    if kind in ("hmc", "mclmc", "smc", "gibbs"):
        with pytest.raises(UsageError, match=r"random augmentation.*no one log-posterior"):
            sampled(Rows(jittered), method)
    else:
        assert "arrival_passes" not in sampled(Rows(jittered), method).diagnostics


def test_an_unlucky_augmentation_is_no_blow_up():
    assert sampled(Rows(jittered), methods.SGHMC(budget=200)).diagnostics["blow_ups"] == 0


def test_randomness_is_found_however_rare_and_only_where_it_has_an_effect():
    late = Rows(lambda i: jittered(i) if i == ROWS - 1 else (X[i], Y[i]))
    assert read_rows(late)[0].are_augmented
    assert not read_rows(Rows(lambda i: (X[i] + 0 * torch.rand(()), Y[i])))[0].are_augmented


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 3), nn.Linear(3, 2)

    def forward(self, ids, mask):
        total = (self.words(ids) * mask[..., None].to(self.head.weight.dtype)).sum(1)
        return SimpleNamespace(logits=self.head(total))


def sentences(rows, longest):
    return Rows(lambda i: (torch.arange(1 + (longest - 1) * i // (rows - 1)) % 8 + 1, i % 2), rows)


def padded(rows):
    ids = pad_sequence([words for words, _ in rows], batch_first=True)
    return {"ids": ids, "mask": ids > 0, "labels": torch.tensor([label for _, label in rows])}


@pytest.mark.parametrize("name", ["sghmc", "laplace"])
def test_a_collate_fn_may_pad_and_the_posterior_takes_any_length(name, tmp_path):
    method, module = method_class(name)(**BRIEF[name]), Bag()
    posterior = bdlrun.sample(module, data.DataLoader(sentences(150, 7), collate_fn=padded), method)
    whole = padded([sentences(150, 7)[i] for i in range(150)])
    labels = whole.pop("labels")
    assert torch.equal(posterior.theta, bdlrun.sample(module, (whole, labels), method).theta)

    batch = padded([sentences(4, 11)[i] for i in range(4)])
    outputs = posterior(batch)
    assert outputs.shape == (len(posterior), 4, 2)
    torch.testing.assert_close(posterior.draw(0)(ids=batch["ids"], mask=batch["mask"]), outputs[0])
    posterior.save(tmp_path / "saved")
    assert torch.equal(bdlrun.load(tmp_path / "saved", module=module)(batch), outputs)
    with pytest.raises(UsageError, match="fitted to the inputs 'ids'"):
        posterior({"ids": batch["ids"]})


def test_a_posterior_is_differentiable_in_a_named_input():
    posterior, first = sampled((NAMED, Y), SHORT, TwoInputs()), X[:3, :1].clone().requires_grad_()
    posterior({"first": first, "row": torch.arange(3)}).mean(0).sum().backward()
    torch.testing.assert_close(first.grad, posterior.theta[:, 0].mean().expand(3, 1))


class Endless(data.IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


BY_WEIGHT = data.WeightedRandomSampler(Y.abs(), 9)
OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Rows(lambda i: (X[i, : 1 + (i == 80)], Y[i])), r"unequal shapes: \[1\], \[2\]"),
        (Rows(lambda i: (X[i, : 1 + (i >= 64)], Y[i])), "unequal shapes"),
        (
            data.DataLoader(Rows(lambda i: (X[i, : 1 + (i == 80)], Y[i])), num_workers=1),
            "^The rows",
        ),
        (Endless(), "Endless has no length"),
        (data.DataLoader(Endless()), "Endless has no length"),
        ((row for row in PAIRS), "generator has no length"),
        (({"first": X[:, :1], "row": torch.arange(ROWS), "id": X}, Y), "argument 'id'"),
        (({"first": X[:, :1]}, Y), "missing a required argument: 'row'"),
        (({"first": X[:9, :1], "row": torch.arange(ROWS)}, Y), "'first' has 9, 'row' has 96"),
        (({"first": X[:, :1], "row": torch.arange(ROWS) + 2**24}, Y), "cannot be held exactly"),
        (Rows(lambda i: {"first": X[i], "text": "a", "labels": 0}), "'text' is not a tensor"),
        (Rows(lambda i: {"first": X[i], "y": Y[i]}), "under 'labels'"),
        (Rows(lambda i: X[i]), "no target"),
        (Rows(lambda i: (X[i] / (i != 70), Y[i])), "Row 70 of the dataset"),
        (Rows(lambda i: (X[i], Y[i + 1])), "Reading the dataset failed.*IndexError"),
        (Rows(lambda i: (X[i], Y[i] + torch.rand(()))), "other targets"),
        (Rows(lambda i: (X[i] + OWN_GENERATOR.random(), Y[i])), "generator of its own"),
        (data.Subset(Rows(lambda i: (X[i] + OWN_GENERATOR.random(), Y[i])), [1, 2]), "of its own"),
        (data.DataLoader(PAIRS, sampler=FixedShard(0, 2)), "48 of 96"),
        (data.DataLoader(PAIRS, sampler=HalfByEpoch()), "other rows in each epoch"),
        (data.DataLoader(PAIRS, sampler=itertools.cycle(range(ROWS))), "end of an epoch"),
        (
            data.DataLoader(PAIRS, sampler=DistributedWrapper(BY_WEIGHT, 2, 0)),
            "other rows in each epoch",
        ),
        (data.DataLoader(PAIRS, batch_size=None), "batch_size=None"),
        (data.DataLoader(PAIRS, sampler=BY_WEIGHT), "WeightedRandomS"),
        (data.DataLoader(PAIRS, sampler=data.RandomSampler(PAIRS, num_samples=9)), "RandomSampler"),
        (X, "must be a pair"),
    ],
)
def test_bad_data_is_explained_before_any_training(given, message):
    with pytest.raises(UsageError, match=message):
        sampled(given, SHORT, TwoInputs(), callback=lambda _: pytest.fail("it began to train"))
