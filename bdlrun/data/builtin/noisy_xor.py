"""Exclusive or on four squares of uniform noise, simulated as in Papamarkou (2022)."""

from pathlib import Path

import numpy as np

from bdlrun.data.dataset import Dataset, RawDataset, Split
from bdlrun.data.splitting import Purpose, generator
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings import DatasetSettings

_CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.int64)
# A bit moves its uniform noise up or down by this much, so the four squares do not touch.
_SHIFT = 0.55


def read(settings: DatasetSettings, data_dir: Path) -> RawDataset:
    random = generator(settings.seed, Purpose.SIMULATION)
    return RawDataset(
        Dataset(
            name="noisy_xor",
            task="classification",
            train=_simulate(5000, random),
            test=_simulate(1200, random),
            preprocessor=Preprocessor(class_names=("0", "1")),
        )
    )


def _simulate(rows: int, random: np.random.Generator) -> Split:
    bits = np.tile(_CORNERS, (rows // len(_CORNERS), 1))
    points = random.random(bits.shape) + np.where(bits, _SHIFT, -_SHIFT)
    return Split(points, bits[:, 0] ^ bits[:, 1])
