import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from scipy.special import expit

from bdlrun.backends.kernels.simd import functions
from bdlrun.backends.kernels.simd.lanes import LANES, load, store

SPREAD = np.linspace(-59, 59, 4096)


@pytest.mark.parametrize(
    ("function", "exact", "inputs"),
    [
        (functions.exp, np.exp, SPREAD),
        (functions.log, np.log, np.exp(SPREAD)),
        (functions.sigmoid, expit, SPREAD),
        (functions.softplus, lambda x: np.logaddexp(0, x), SPREAD),
    ],
    ids=["exp", "log", "sigmoid", "softplus"],
)
def test_accuracy_is_that_of_float32_and_nan_spreads(function, exact, inputs):
    @numba.njit
    def apply(values):
        for start in range(0, len(values), LANES):
            store(values, start, function(load(values, start)))
        return values

    inputs = inputs.astype(np.float32)
    inputs[5] = np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(apply(inputs.copy()), exact(inputs.astype(float)), rtol=5e-7)


def test_compiled_code_is_reused_and_kept_outside_the_package(tmp_path):
    script = (
        "import numpy as np;"
        "from bdlrun.backends.kernels.cpu.forward import gather_transposed as f;"
        "f(np.ones((2, 2)), np.arange(2), np.ones((2, 2))); print(len(f.stats.cache_hits))"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    hits = [
        subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(2)
    ]
    assert [int(count) for count in hits] == [0, 1]
    assert list(tmp_path.glob("bdlrun-kernels/**/*.nbc"))
