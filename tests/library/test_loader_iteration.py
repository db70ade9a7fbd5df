"""The rows are those that iterating over the user's loader gives, also in its workers."""

import itertools
import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils import data

from bdlrun.core import streams
from bdlrun.errors import UsageError
from bdlrun.given_data import read_rows
from tests.library.linear import EXACT_METHODS, ROWS, WEIGHTS, X, Y, assert_exact, sampled
from tests.library.test_loaders import PAIRS, SHORT, Rows, jittered

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
LAPLACE, TENFOLD = EXACT_METHODS["laplace"], data.TensorDataset(10 * X, Y)


def subclass(change, dataset, **keys):
    """A loader whose own `__iter__` passes torch's batches through `change`."""

    class Changing(data.DataLoader):
        def __iter__(self):
            yield from change(super().__iter__())

    return Changing(dataset, **{"batch_size": 20} | keys)


class Wrapper:
    """No DataLoader itself, as in torch's tutorial."""

    def __init__(self, change, loader):
        self.change, self.loader = change, loader

    def __iter__(self):
        return self.change(self.loader)


def scaled_down(batches):
    return ((inputs / 10, targets) for inputs, targets in batches)


def by_first_input(rows):
    return data.default_collate(sorted(rows, key=lambda row: float(row[0][0])))


def only_row_scaled_down(rows):
    ((inputs, target),) = rows
    return inputs[None] / 10, target[None]


def centred(inputs, targets):
    return inputs - inputs.mean(0), targets


@pytest.mark.parametrize(
    "loader",
    [
        subclass(scaled_down, TENFOLD, shuffle=True, drop_last=True),
        subclass(scaled_down, TENFOLD, sampler=data.DistributedSampler(TENFOLD, 4, 1)),
        Wrapper(scaled_down, data.DataLoader(TENFOLD, 20, shuffle=True, drop_last=True)),
        data.DataLoader(TENFOLD, collate_fn=only_row_scaled_down),
    ],
)
def test_what_a_loader_does_to_its_rows_counts(loader):
    assert_exact(sampled(loader, LAPLACE, row_weights=WEIGHTS), WEIGHTS)


def test_rows_that_a_loader_leaves_out_do_not_count(monkeypatch):
    def filtered(batches):
        return ((inputs[targets > 0], targets[targets > 0]) for inputs, targets in batches)

    monkeypatch.setattr(streams, "MOST_HELD_BYTES", 0)
    loader = subclass(filtered, PAIRS, shuffle=True)
    assert_exact(sampled(loader, LAPLACE), (Y > 0).numpy())
    with pytest.raises(UsageError, match="row_weights cannot be matched"):
        sampled(loader, LAPLACE, row_weights=WEIGHTS)


def test_a_change_to_one_late_row_is_seen():
    def last_row_zeroed(batches):
        return ((inputs * (targets != Y[-1])[:, None], targets) for inputs, targets in batches)

    inputs = read_rows(subclass(last_row_zeroed, PAIRS))[0].inputs
    np.testing.assert_array_equal(inputs, np.r_[X[:-1], [[0, 0]]])


def test_a_collate_fn_may_sort_its_batch():
    assert_exact(sampled(data.DataLoader(PAIRS, 20, collate_fn=by_first_input), LAPLACE))


def test_a_subclass_that_changes_no_row_keeps_the_augmentation():
    def on_the_device(batches):
        return ([tensor.to("cpu") for tensor in batch] for batch in batches)

    plain = read_rows(Rows(jittered))[0].inputs
    found = read_rows(subclass(on_the_device, Rows(jittered), shuffle=True))[0]
    assert found.are_augmented
    assert found.inputs.reader.digest == plain.reader.digest


class CentredInBatches(Rows):
    def __getitems__(self, numbers):
        return list(zip(*centred(X[numbers], Y[numbers]), strict=True))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (subclass(lambda batches: itertools.starmap(centred, batches), PAIRS), "other rows of"),
        (subclass(lambda batches: itertools.islice(batches, 2), PAIRS), "other rows of"),
        (subclass(scaled_down, Rows(jittered)), "change with the epoch"),
        (subclass(itertools.cycle, data.Subset(PAIRS, [0, 1])), "end of an epoch"),
        (
            data.DataLoader(PAIRS, 20, collate_fn=lambda r: centred(*data.default_collate(r))),
            "other rows of their batch",
        ),
        (CentredInBatches(None), "other rows of their batch"),
    ],
)
def test_rows_that_depend_on_their_batch_or_epoch_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        sampled(given, SHORT)


class OnlyInWorkers(data.Dataset):
    """It has rows only once its `worker_init_fn` has run."""

    table = None

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        assert data.get_worker_info().dataset is self
        return self.table[row], Y[row]


def connect(_):
    data.get_worker_info().dataset.table = X


@pytest.mark.parametrize("most_bytes", [0, streams.MOST_HELD_BYTES])
def test_only_the_workers_read_a_dataset_that_has_them(monkeypatch, most_bytes):
    monkeypatch.setattr(streams, "MOST_HELD_BYTES", most_bytes)
    others = set(multiprocessing.active_children())
    loader = data.DataLoader(OnlyInWorkers(), 20, num_workers=2, worker_init_fn=connect)
    posterior = sampled(loader, SHORT)
    read_rows(PAIRS)  # the next run ends any workers that are left
    assert set(multiprocessing.active_children()) <= others
    torch.testing.assert_close(posterior.theta, sampled((X, Y), SHORT).theta)


def test_a_failing_worker_init_fn_is_named():
    loader = data.DataLoader(PAIRS, num_workers=1, worker_init_fn=lambda _: 1 / 0)
    with pytest.raises(UsageError, match=r"workers failed.*ZeroDivisionError"):
        read_rows(loader)


def changing_inputs(change):
    def collate(rows):
        inputs, targets = data.default_collate(rows)
        return change(inputs), targets

    return collate


def test_a_random_collate_fn_must_not_depend_on_the_batch_either():
    def noisy(inputs):
        return inputs + 0.01 * torch.randn_like(inputs)

    assert read_rows(data.DataLoader(PAIRS, 4, collate_fn=changing_inputs(noisy)))[0].are_augmented
    scaled = changing_inputs(lambda inputs: noisy(inputs / inputs.abs().max()))
    with pytest.raises(UsageError, match="other rows of their batch"):
        read_rows(data.DataLoader(PAIRS, 4, collate_fn=scaled))


def test_a_collate_fn_that_mixes_only_late_rows_is_noticed():
    inputs = X.clone()
    inputs[70::3, 0] = torch.nan
    filled = changing_inputs(lambda batch: batch.where(~batch.isnan(), batch.nanmean()))
    with pytest.raises(UsageError, match="other rows of their batch"):
        read_rows(data.DataLoader(data.TensorDataset(inputs, Y), 4, collate_fn=filled))


def test_a_subclass_may_reshape_the_targets_of_augmented_rows():
    augmented = Rows(lambda row: (X[row] + 0.01 * torch.randn(2), Y[row]))
    loader = subclass(lambda batches: ((x, y[:, None]) for x, y in batches), augmented)
    np.testing.assert_array_equal(read_rows(loader)[0].targets, Y)
