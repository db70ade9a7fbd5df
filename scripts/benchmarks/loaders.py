"""Streams: the peak memory of a fit, and an epoch of SGHMC against a plain loop over one loader."""

import argparse
import io
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from harness import show, show_hardware
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import bdlrun

_SIDE, _CLASSES, _BATCH_SIZE, _EPOCHS = 64, 10, 64, 12


class Noise(Dataset):
    """Pictures that exist only while they are read. Their brightness gives their class away."""

    def __init__(self, gigabytes: float) -> None:
        self.rows = int(gigabytes * 1e9 / (4 * 3 * _SIDE**2))

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        pixels = np.random.default_rng(row).random((3, _SIDE, _SIDE), np.float32)
        return torch.from_numpy(pixels + row % 2 / 10), row % 2


class Pictures(Dataset):
    """JPEG files, decoded and augmented as they are read."""

    def __init__(self, rows: int) -> None:
        rng, self.files = np.random.default_rng(0), []
        for _ in range(rows):
            picture = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8))
            picture.resize((96, 96)).save(file := io.BytesIO(), "JPEG")
            self.files.append(file.getvalue())
        steps = transforms.RandomCrop(_SIDE), transforms.RandomHorizontalFlip()
        self.transform = transforms.Compose([*steps, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(io.BytesIO(self.files[row]))), row % _CLASSES


def memory_row(gigabytes: float) -> dict[str, float]:
    module, rows = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(192, 2)), Noise(gigabytes)
    with tempfile.TemporaryDirectory() as folder:
        keys = ["method=map", "method.epochs=2", "model.start=fresh", "device=cpu"]
        result = bdlrun.fit(module, DataLoader(rows), *keys, f"output_dir='{folder}'")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "GB of rows": gigabytes,
        "rows": len(rows),
        "accuracy": result.metrics["accuracy"],
        "peak MB": peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    }


def in_a_new_process(gigabytes: float) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(memory_row, gigabytes).result()


def convolutional() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(_SIDE**2, _CLASSES))


def epoch_row(workers: int) -> dict[str, float]:
    """The two take turns: after each of our epochs, the plain loop takes one."""
    loader = DataLoader(Pictures(2048), _BATCH_SIZE, shuffle=True, num_workers=workers)
    plain = convolutional()
    optimizer = torch.optim.SGD(plain.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
    theirs, ours = [], []

    def plain_epoch(progress: bdlrun.sampling.Progress) -> None:
        if not progress.draws:
            return
        ours.append(progress.seconds)
        started = time.perf_counter()
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(plain(inputs), targets).backward()
            optimizer.step()
        theirs.append(time.perf_counter() - started)

    keys = {"chains": 1, "map_epochs": 1, "burn_in": 1, "search_lr": False}
    method = bdlrun.methods.SGHMC(budget=8 + _EPOCHS, batch_size=_BATCH_SIZE, **keys)
    with warnings.catch_warnings(action="ignore"):
        bdlrun.sample(
            convolutional(),
            loader,
            method,
            bdlrun.priors.Gaussian(variance=0.2),
            callback=plain_epoch,
        )
    plain_seconds, seconds = statistics.median(theirs), float(np.median(np.diff(ours)))
    return {
        "workers": workers,
        "plain loop": plain_seconds,
        "sghmc": seconds,
        "ratio": seconds / plain_seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("memory", "epoch"))
    only = parser.parse_args().only
    show_hardware()
    if only != "memory":
        show("Seconds for an epoch of 2,048 pictures", [epoch_row(workers) for workers in (0, 2)])
    if only != "epoch":
        show("A whole fit, with its report", [in_a_new_process(size) for size in (0.6, 6)])
