"""Small files in the competition's layout, made from real CIFAR-10 and UCI rows.

The references are not HMC's: they have the right layout and are roughly right, no more.
"""

from pathlib import Path

import numpy as np

from bdlrun.data import load_dataset
from bdlrun.settings import DatasetSettings, UciSettings

CIFAR_TRAIN_ROWS = 200
CIFAR_GROUP_ROWS = 20
ENERGY_SAMPLES = 100


def write_competition_files(real_dir: Path, target_dir: Path) -> None:
    """Makes `target_dir` a data folder for `cifar10_c` and `uci_gap`, references included."""
    for folder in ("competition", "hmc"):
        (target_dir / folder).mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    _write_cifar(real_dir, target_dir, random)
    _write_energy(real_dir, target_dir, random)


def _write_cifar(real_dir, target_dir, random):
    cifar = load_dataset(DatasetSettings(kind="cifar10"), real_dir)
    train = cifar.train.take(slice(CIFAR_TRAIN_ROWS))
    test = cifar.test.take(slice(CIFAR_GROUP_ROWS))
    clean = cifar.preprocessor.scale_inputs(test.inputs)
    noisy = clean + random.normal(0, 0.3, clean.shape)
    pixelated = clean[..., ::2, ::2].repeat(2, axis=2).repeat(2, axis=3)
    blurred = (clean + np.roll(clean, 1, axis=3)) / 2
    x_test = np.concatenate([clean, noisy, clean + 0.75, pixelated, blurred], dtype=np.float32)
    np.savez(
        target_dir / "competition/cifar_anon.npz",
        x_train=cifar.preprocessor.scale_inputs(train.inputs).transpose(0, 2, 3, 1),
        y_train=train.targets,
        x_test=x_test.transpose(0, 2, 3, 1),
        y_test=np.zeros(len(x_test), np.int64),
    )
    smoothed_labels = 0.03 + 0.7 * np.eye(10)[np.tile(test.targets, 5)]
    np.savetxt(target_dir / "hmc/cifar_probs.csv", smoothed_labels)


def _write_energy(real_dir, target_dir, random):
    energy = load_dataset(UciSettings(), real_dir)
    np.savez(
        target_dir / "competition/energy_anon.npz",
        x_train=energy.preprocessor.scale_inputs(energy.train.inputs),
        y_train=energy.preprocessor.target_scaling.apply(energy.train.targets)[:, None],
        x_test=energy.preprocessor.scale_inputs(energy.test.inputs),
        y_test=np.zeros((len(energy.test), 1)),
    )
    targets = energy.preprocessor.target_scaling.apply(energy.test.targets)
    samples = random.normal(targets, 0.2, (ENERGY_SAMPLES, len(targets)))
    np.savetxt(target_dir / "hmc/uci_samples.csv", samples)
