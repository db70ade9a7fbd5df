"""Training, prediction and the estimators prepare rows alike, and share one problem builder."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bdlrun
from bdlrun import likelihoods, methods, priors
from bdlrun.data import dataset_from_arrays
from bdlrun.errors import UsageError
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.sklearn import BayesianRegressor

pytestmark = pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal([1e6, 0, 5], [3, 0.01, 1], (40, 3)), columns=["a", "b", "c"])
PICTURES = RNG.integers(0, 256, (40, 4, 5, 3), np.uint8)
TARGETS = RNG.normal(300, 20, 40)
FLOAT32 = torch.zeros(0)
QUIET = ("reference=none", "report.enabled=false")


@pytest.mark.parametrize("inputs", [FRAME, PICTURES], ids=["frame", "pictures"])
def test_new_rows_get_what_the_training_rows_got_even_after_storing(inputs):
    dataset = dataset_from_arrays(inputs, TARGETS, inputs, TARGETS)
    rows = dataset.training_rows()
    seen = torch.from_numpy(rows.scaled(rows.inputs))
    assert seen.std() == pytest.approx(1, abs=0.01)
    stored = Preprocessor.from_dict(json.loads(json.dumps(dataset.preprocessor.to_dict())))
    assert torch.equal(stored.transform(inputs, FLOAT32), seen)
    torch.testing.assert_close(stored.transform(torch.tensor(np.array(inputs)), FLOAT32), seen)
    np.testing.assert_allclose(stored.target_scaling.undo(rows.targets), TARGETS)


def test_a_frames_columns_are_matched_by_name():
    fitted = dataset_from_arrays(FRAME, TARGETS).preprocessor
    shuffled = FRAME[["c", "a", "b"]].assign(note="not an input")
    assert torch.equal(fitted.transform(shuffled, FLOAT32), fitted.transform(FRAME, FLOAT32))
    with pytest.raises(UsageError, match="no column 'b'"):
        fitted.transform(FRAME[["a", "c"]], FLOAT32)
    with pytest.raises(UsageError, match="Several columns are named 'a'"):
        fitted.transform(FRAME[["a", "a", "b", "c"]], FLOAT32)


class WithOffset(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1)

    def forward(self, table, offset):
        return self.linear(table) + offset[:, None]


def test_a_frame_among_several_inputs_is_matched_by_name_too(tmp_path):
    table, offset = pd.DataFrame(RNG.normal(size=(40, 2)), columns=["u", "v"]), np.zeros(40)
    inputs, swapped = ({"table": frame, "offset": offset} for frame in (table, table[["v", "u"]]))
    targets = table.u - table.v
    given = {
        "method": methods.Laplace(chains=1, draws=20),
        "prior": priors.Gaussian(variance=1),
        "likelihood": likelihoods.Gaussian(noise_std=0.01),
    }
    mean = bdlrun.sample(WithOffset(), (inputs, targets), **given).predictive(swapped).mean
    np.testing.assert_allclose(mean, targets, atol=0.05)
    keys = (*QUIET, f"output_dir={tmp_path}")
    result = bdlrun.fit(WithOffset(), inputs, targets, *keys, test=(swapped, targets), **given)
    assert result.metrics["rmse"] < 0.05


def test_test_targets_in_another_order_are_refused():
    targets = FRAME[["b", "c"]]
    with pytest.raises(UsageError, match="y_train and y_test have different columns"):
        dataset_from_arrays(PICTURES, targets, PICTURES, targets[["c", "b"]])


def test_the_estimator_and_the_command_sample_one_posterior(tmp_path):
    """Both scale an outlier's target robustly, share the noise, and learn the same prior."""
    # The estimator sorts its rows by their last column.
    inputs, targets = FRAME.sort_values("c").to_numpy(), np.r_[TARGETS[1:], 1e4]
    np.savez(tmp_path / "rows.npz", x_train=inputs, y_train=targets, x_test=inputs, y_test=targets)
    given = {
        "method": methods.MCLMC(budget=400),
        "likelihood": likelihoods.StudentT(noise_std="auto"),
    }
    keys = ("dataset=arrays", f"dataset.path={tmp_path}/rows.npz", f"output_dir={tmp_path}")
    result = bdlrun.run(*keys, *QUIET, "model.hidden=[4]", "model.activation=gelu", **given)
    regressor = BayesianRegressor(hidden=(4,), **given).fit(inputs, targets)
    assert regressor.preprocessor_.target_scaling.std < 50
    assert {"chosen_model", "learned_prior"} <= {code for code, _ in regressor.posterior_.notes}
    np.testing.assert_allclose(regressor.predict(inputs), result.predictions()["mean"], 1e-4)


def test_names_hold_for_a_single_row_and_after_going_on_with_an_array():
    table = pd.DataFrame(RNG.normal(size=(40, 2)), columns=["u", "v"])
    targets, method = table.u - table.v, methods.Laplace(chains=1, draws=20)
    model = priors.Gaussian(variance=1), likelihoods.Gaussian(noise_std=0.01)
    first = bdlrun.sample(nn.Linear(2, 1), (table, targets), method, *model)
    row = pd.Series({"v": 0.0, "u": 1.0})
    assert first(row).mean() == pytest.approx(1, abs=0.05)
    later = bdlrun.sample(nn.Linear(2, 1), (table.to_numpy(), targets), method, start=first)
    np.testing.assert_allclose(later.predictive(table[["v", "u"]]).mean, targets, atol=0.05)
