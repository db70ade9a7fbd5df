"""The 8 x 8 handwritten digits that ship with scikit-learn."""

import math
from pathlib import Path

import numpy as np

from bdlrun.data.dataset import Dataset, RawDataset, Split
from bdlrun.data.splitting import Purpose, generator, hold_out
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.settings import DatasetSettings

# The pixels of these pictures run from 0 to 16.
_SCALING = Scaling(std=np.array(16.0))


def read(settings: DatasetSettings, data_dir: Path) -> RawDataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    rows = Split(digits.images[:, None].astype(np.uint8), digits.target.astype(np.int64))
    quarter = math.ceil(len(rows) / 4)
    train, test = hold_out(rows, quarter, "classification", generator(settings.seed, Purpose.TEST))
    return RawDataset(
        Dataset(
            name="digits",
            task="classification",
            train=train,
            test=test,
            preprocessor=Preprocessor(class_names=tuple("0123456789"), input_scaling=_SCALING),
        )
    )
