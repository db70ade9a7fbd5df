"""What is sampled, what predicts and what `draw` gives are one function: the user's module."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import bdlrun
from bdlrun import likelihoods, methods, priors
from bdlrun.errors import UsageError
from tests.networks.given import QUIET, VALUES, X, mlp, seeded

pytestmark = pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
ENSEMBLE = methods.AE(budget=3, epochs=1)
LAPLACE = methods.Laplace(budget=24, chains=1, draws=3, search_lr=False)
PRIOR, NOISE = priors.Gaussian(variance=1.0), likelihoods.Gaussian(noise_std=0.3)
IDS = seeded(
    lambda: torch.randint(1, 9, (20, 5)) * (torch.arange(5) <= torch.arange(20)[:, None] % 5)
)


def sample(module, inputs=X, targets=VALUES, method=ENSEMBLE, likelihood=NOISE):
    return bdlrun.sample(module, (inputs, targets), method, PRIOR, likelihood)


def as_in_training(module, theta, *inputs, **named):
    """Gives the outputs of the user's own object with these weights, while autograd records."""
    parameters = [tensor for tensor in module.parameters() if tensor.requires_grad]
    nn.utils.vector_to_parameters(theta.clone(), parameters)
    return module.train()(*inputs, **named)


class Reader(nn.Module):
    """It averages over padded positions too, which torch's fast path sets to zero."""

    def __init__(self, is_frozen=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)
        self.words, self.encoder = nn.Embedding(9, 4), nn.TransformerEncoder(layer, 1)
        self.requires_grad_(not is_frozen)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.encoder(self.words(ids), src_key_padding_mask=ids == 0).mean(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_attention_predicts_as_it_was_sampled_in_any_gradient_mode(is_frozen, tmp_path):
    module = Reader(is_frozen)
    posterior = sample(module, IDS, VALUES[:20])
    posterior.save(tmp_path / "saved")
    posteriors = posterior, bdlrun.load(tmp_path / "saved", module=module)
    expected = torch.stack([as_in_training(module, theta, IDS) for theta in posterior.theta])
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        for one in posteriors:
            draw = pickle.loads(pickle.dumps(one.draw(-1)))
            with mode():
                torch.testing.assert_close(one(IDS), expected)
                torch.testing.assert_close(one.predictive(IDS).mean, expected.mean(0)[:, 0])
                torch.testing.assert_close(draw(IDS), expected[-1])
    assert torch.backends.mha.get_fastpath_enabled()
    with torch.no_grad():  # the control: torch's own fast path is another function
        assert (module.eval()(IDS) - expected[-1]).abs().max() > 0.01


def test_linearised_attention_is_the_modules_first_order_expansion():
    module = Reader()
    posterior = sample(module, IDS, VALUES[:20], LAPLACE)
    centre = posterior.centres[0].double()
    step = 1e-6 * (posterior.theta[0] - centre)
    at_centre, near = (as_in_training(module.double(), at, IDS) for at in (centre, centre + step))
    expected = (at_centre + (near - at_centre) / 1e-6).float()
    torch.testing.assert_close(posterior(IDS)[0], expected, atol=1e-3, rtol=1e-3)


class Cut(nn.Module):
    """A function follows its last layer, so its frozen body is cut off in the traced graph."""

    def __init__(self, ending):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 1)
        self.ending = ending

    def forward(self, u, v=0.0):
        return self.ending(self.head(self.body(u + v)))


@pytest.mark.parametrize("ending", [partial(torch.squeeze, dim=-1), torch.sin])
def test_a_frozen_body_keeps_the_shape_of_the_outputs_and_the_names_of_the_inputs(ending):
    module, inputs = Cut(ending), {"u": X, "v": X.flip(0)}
    posterior = sample(module, inputs)
    expected = torch.stack([as_in_training(module, theta, **inputs) for theta in posterior.theta])
    assert posterior.network.body is not None
    for one in (posterior, copy.deepcopy(posterior), pickle.loads(pickle.dumps(posterior))):
        torch.testing.assert_close(one(inputs), expected.view(3, -1, 1))


def test_a_frozen_body_keeps_the_reading_of_a_log_probability():
    module = Cut(nn.functional.logsigmoid)
    posterior = sample(module, {"u": X, "v": X}, (X[:, 0] > 0).long(), likelihood=None)
    probs = torch.stack([as_in_training(module, theta, X, X).exp() for theta in posterior.theta])
    assert posterior.network.body is not None
    torch.testing.assert_close(posterior.predictive({"u": X, "v": X}).probs, probs.mean(0)[:, 0])


def pruned():
    module = mlp(1)
    prune.l1_unstructured(module[0], "weight", 0.5)
    return module


class Remembering(nn.Linear):
    """It keeps its last outputs, as modules do for a plot."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("mean_output", torch.zeros(1), persistent=False)

    def forward(self, inputs):
        self.last_outputs = super().forward(inputs)
        self.mean_output = self.last_outputs.detach().mean(0)
        return self.last_outputs


@pytest.mark.parametrize("build", [pruned, Remembering])
def test_what_a_pass_assigns_does_not_stay_in_the_module(build):
    posterior = sample(build(), method=methods.MCLMC(budget=60, chains=2))
    outputs = posterior(X.clone().requires_grad_())
    expected = as_in_training(build(), posterior.theta[-1], X)
    torch.testing.assert_close(outputs[-1], expected)
    torch.testing.assert_close(posterior.draw(-1)(X), expected)
    for duplicate in (copy.deepcopy(posterior), pickle.loads(pickle.dumps(posterior))):
        torch.testing.assert_close(duplicate(X), outputs)


class Yielding(nn.Module):
    """It lets other threads run in the middle of each pass."""

    def forward(self, inputs):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
        return inputs.tanh()


@pytest.mark.parametrize("method", [ENSEMBLE, LAPLACE], ids=lambda method: method.kind)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_several_threads_get_what_one_gets(method, is_frozen):
    module = nn.Sequential(mlp(4, Yielding).requires_grad_(not is_frozen), mlp(1, Yielding))
    posterior = sample(module, method=method)

    def work(shift):
        rows = (X[:5] + shift).requires_grad_()
        outputs = posterior(rows)
        return outputs, torch.autograd.grad(outputs.sum(), rows), posterior.draw(shift % 3)(rows)

    expected = [*map(work, range(12))]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close([*pool.map(work, range(12))], expected)


def test_threads_share_a_runs_posterior_and_leave_torchs_settings_alone(tmp_path):
    module, keys = mlp(1, Yielding), (*QUIET, f"run_dir={tmp_path}")
    chosen = {"method": ENSEMBLE, "prior": PRIOR, "likelihood": NOISE}
    result = bdlrun.fit(module, X, VALUES, *keys, test=(X, VALUES), **chosen)
    posterior = bdlrun.load(result, module=module)
    with ThreadPoolExecutor(4) as pool:
        frames = [*pool.map(posterior.predict_frame, [X] * 8)]
    for frame in frames:
        np.testing.assert_allclose(frame.prediction, result.predictions()["mean"], atol=1e-5)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_frames_columns_are_matched_by_name_also_after_saving(tmp_path):
    frame = pd.DataFrame(X.numpy(), columns=["area", "age", "floor", "rooms"])
    posterior = sample(mlp(1), frame)
    posterior.save(tmp_path / "saved")
    expected = as_in_training(mlp(1), posterior.theta[0], X)
    for one in (posterior, bdlrun.load(tmp_path / "saved", module=mlp(1))):
        for rows in (frame.iloc[:, ::-1], frame.assign(other=1.0), X):
            torch.testing.assert_close(one(rows)[0].float(), expected)
        with pytest.raises(UsageError, match="no column 'age'"):
            one(frame.rename(columns={"age": "years"}))


def test_numpys_and_torchs_values_are_saved_as_numbers(tmp_path):
    prior = priors.Gaussian(layers={"weight": np.array([1.0, 2, 3, 4]), "bias": np.float32(5)})
    posterior = bdlrun.sample(nn.Linear(4, 1), (X, VALUES), ENSEMBLE, prior)
    posterior.diagnostics["mine"] = torch.tensor(0.5)
    posterior.save(tmp_path / "saved")
    again = bdlrun.load(tmp_path / "saved", module=nn.Linear(4, 1))
    assert again.origin.prior.layers == {"weight": [1, 2, 3, 4], "bias": 5}
    assert again.diagnostics["mine"] == 0.5


def test_a_pickle_holds_no_training_row():
    content = pickle.dumps(sample(mlp(1)))
    assert X[0].numpy().tobytes() not in content
    assert X[0].numpy().tobytes() in pickle.dumps(X)
