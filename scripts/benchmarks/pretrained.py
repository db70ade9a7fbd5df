"""HMC on the last layer of a pretrained ResNet-18, against logistic regression on its features."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import show, show_hardware
from PIL import Image
from sklearn.linear_model import LogisticRegression

import bdlrun
from bdlrun.data.builtin import cifar
from bdlrun.experiment.assembly import assemble
from bdlrun.settings import DatasetSettings, data_folder

_CLASSES, _PICTURES_EACH, _SIZE = ("cat", "deer", "dog", "horse"), 130, (640, 480)


def save_pictures(folder: Path) -> None:
    """The first CIFAR-10 pictures of each class, as large as a user's photographs."""
    train = cifar.read(DatasetSettings(kind="cifar10"), data_folder()).dataset.train
    for name in _CLASSES:
        (folder / name).mkdir(parents=True)
        own = train.inputs[train.targets == cifar.CLASS_NAMES.index(name)]
        for number, pixels in enumerate(own[:_PICTURES_EACH]):
            picture = Image.fromarray(pixels.transpose(1, 2, 0)).resize(_SIZE)
            picture.save(folder / name / f"{number}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", default="DEFAULT", help="as for model.weights")
    weights = parser.parse_args().weights
    show_hardware()
    with tempfile.TemporaryDirectory() as name:
        save_pictures(pictures := Path(name, "pictures"))
        started = time.perf_counter()
        result = bdlrun.run(
            *("dataset=images", f"dataset.path='{pictures}'", f"output_dir='{name}'"),
            *("model=torchvision", f"model.weights='{weights}'", "model.infer=last_layer"),
            *("method=hmc", "prior.variance=0.2", "reference=none", "device=cpu"),
        )
        seconds = time.perf_counter() - started
        setup = assemble(result.config)
    problem, dataset = setup.problem, setup.dataset
    train, test = (
        problem.network.features(split.inputs, dataset.preprocessor.scale_inputs).numpy()
        for split in (dataset.train, dataset.test)
    )
    peer = LogisticRegression(max_iter=5000).fit(train, dataset.train.targets)
    row = {
        "HMC": result.metrics["accuracy"],
        "logistic regression": np.mean(peer.predict(test) == dataset.test.targets),
        "seconds of our whole run": seconds,
    }
    show(f"Accuracy on {len(test)} test pictures", [row])


if __name__ == "__main__":
    main()
