from pathlib import Path

import numpy as np
import pytest

OWN = """
from torch.distributions import Cauchy, Gamma, Laplace, Uniform
from torch import nn

def cauchy(scale=0.3):
    return Cauchy(0.0, scale)

def box():
    return Uniform(-1.0, 1.0)

def laplace(outputs):
    return Laplace(outputs[..., 0], 0.5)

def gamma(outputs):
    return Gamma(4.0, 4 / outputs[..., 0].exp())

def net(width):
    return nn.Linear(3, width)
"""


@pytest.fixture(autouse=True)
def files(bdlrun):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 3))
    targets = {
        "values": 5 + 3 * x[:, 0] + rng.normal(size=80),
        "counts": rng.poisson(np.exp(1 + x[:, 0])),
        "classes": x.argmax(1),
        "binary": x[:, 0] > 0,
        "labels": x > 0,
        "pair": np.c_[x[:, 0], 100 + 30 * x[:, 1]] + rng.normal(size=(80, 2)) * [0.2, 6],
        "sizes": rng.gamma(4, np.exp(x[:, 0]) / 4),
    }
    for name, y in targets.items():
        np.savez(f"{name}.npz", x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:])
    Path("own.py").write_text(OWN)
