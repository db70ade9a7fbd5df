"""Small modules and fits that the tests of given networks share."""

import torch
from torch import nn

import bdlrun
from bdlrun.cli.composition import compose_config
from bdlrun.data.own.loaders import reader_of_objects
from bdlrun.experiment.assembly import assemble

QUIET = ("reference=none", "report.enabled=false", "threads=1", "device=cpu")
MAP = ("method=map", "method.epochs=3")
X = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
LABELS, VALUES = X[:, :3].argmax(1), torch.sin(2 * X[:, 0]) + X[:, 1]


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def seeded(build, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return build()


def mlp(outputs=3, activation=nn.Tanh, seed=0):
    return seeded(lambda: nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, outputs)), seed)


def trained(module, inputs, targets):
    adam = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(200):
        adam.zero_grad()
        outputs = module(inputs)
        if targets.is_floating_point():
            nn.functional.mse_loss(outputs[:, 0], targets).backward()
        else:
            nn.functional.cross_entropy(outputs, targets).backward()
        adam.step()
    return module


def fit(module, inputs=X, targets=LABELS, *overrides):
    """Tested on its training rows, so that the predictions can be compared with the module's."""
    method = () if any(each.startswith("method=") for each in overrides) else MAP
    return bdlrun.fit(module, inputs, targets, *QUIET, *method, *overrides, test=(inputs, targets))


def set_up(module, inputs=X, targets=LABELS, *overrides):
    """The problem of `fit`, without running a method."""
    keys = ("dataset=arrays", "dataset.path=memory", "model=custom", *QUIET, *overrides)

    read = reader_of_objects(inputs, targets, (inputs, targets), None, None)
    return assemble(compose_config(keys), read, module)


def codes(result, level):
    return {code for code, _ in result.remarks(level)}


def own_probabilities(result, module, inputs=X):
    """What the user's module predicts when a one-draw posterior is loaded into it."""
    posterior = bdlrun.load(result, module=module)
    (draws,) = posterior.draws()
    names = [each["name"] for each in posterior.description["parameters"]]
    nn.utils.vector_to_parameters(draws.theta[0].clone(), map(module.get_parameter, names))
    rows = torch.from_numpy(posterior.preprocessor.input_scaling.apply(inputs.numpy()))
    return module.eval()(rows).softmax(1).detach().numpy()
