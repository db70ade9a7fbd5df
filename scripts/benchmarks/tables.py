"""The bare command on a table, beside scikit-learn's usual models on the same splits."""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import show, show_hardware
from scipy import stats
from sklearn import datasets, ensemble, gaussian_process, linear_model, metrics
from sklearn.base import clone
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

import bdlrun
from bdlrun.settings import data_folder

UCI = ("boston", "concrete", "energy", "wine", "yacht")
NAMES = ("diabetes", "friedman", *UCI, "iris", "wine_kinds", "breast_cancer", "digits")
Scores = dict[str, Any]


def rows_of(name: str) -> tuple[np.ndarray, np.ndarray]:
    if name in UCI:
        folder = data_folder() / "uci" / "standard" / name / "data"
        table = np.loadtxt(folder / "data.txt")
        return table[:, :-1], table[:, -1]
    if name == "friedman":  # five of its inputs matter
        return datasets.make_friedman1(1200, 50, noise=1.0, random_state=100)
    x, y = getattr(datasets, f"load_{name.removesuffix('_kinds')}")(return_X_y=True)
    return x, y if name == "diabetes" else np.char.add("class ", y.astype(str))


def regressors(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Iterator[tuple[str, Any]]:
    """Their Gaussian predictives. Trees get the deviation of their held-out errors."""
    yield "linear", stats.norm(*linear_model.BayesianRidge().fit(x, y).predict(new, True))
    lengths = np.full(x.shape[1], x.shape[1] ** 0.5)
    kernel = ConstantKernel() * RBF(lengths) + WhiteKernel(0.1)
    process = gaussian_process.GaussianProcessRegressor(kernel, normalize_y=True)
    yield "Gaussian process", stats.norm(*process.fit(x, y).predict(new, return_std=True))
    forest = ensemble.RandomForestRegressor(200, oob_score=True, random_state=0).fit(x, y)
    yield "forest", stats.norm(forest.predict(new), np.std(y - forest.oob_prediction_))
    trees = ensemble.GradientBoostingRegressor(n_estimators=300, random_state=0)
    held_out = cross_val_predict(clone(trees), x, y, cv=KFold(5, shuffle=True, random_state=0))
    yield "boosting", stats.norm(trees.fit(x, y).predict(new), np.std(y - held_out))


def classifiers(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Iterator[tuple[str, Any]]:
    kernel = ConstantKernel() * RBF(x.shape[1] ** 0.5)
    models = {
        "linear": linear_model.LogisticRegressionCV(scoring="neg_log_loss", max_iter=2000),
        # Tuning a process for each of many classes would take minutes.
        "Gaussian process": gaussian_process.GaussianProcessClassifier(
            kernel, optimizer="fmin_l_bfgs_b" if len(set(y)) < 5 else None
        ),
        "forest": ensemble.RandomForestClassifier(200, random_state=0),
        "boosting": ensemble.HistGradientBoostingClassifier(early_stopping=True, random_state=0),
    }
    for name, model in models.items():
        yield name, model.fit(x, y).predict_proba(new)


def scores_of(predictive: Any, y: np.ndarray, classes: np.ndarray) -> Scores:
    if isinstance(predictive, np.ndarray):
        # A forest gives some true classes no vote, which would cost it an infinite NLL.
        probs = (predictive + 1e-3) / (1 + 1e-3 * len(classes)) if 0 in predictive else predictive
        accuracy = np.mean(classes[probs.argmax(1)] == y)
        return {"nll": metrics.log_loss(y, probs, labels=classes), "accuracy": accuracy}
    return {
        "nll": -predictive.logpdf(y).mean(),
        "rmse": metrics.root_mean_squared_error(y, predictive.mean()),
        "coverage": np.mean(abs(predictive.cdf(y) - 0.5) <= 0.45),
    }


def one_split(name: str, split: int) -> list[Scores]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    x, y = rows_of(name)
    keys = [f"dataset.seed={split}", "threads=1"]
    keys += [f"dataset.test_share={1000 / len(x)}"] if name == "friedman" else []
    keys += ["dataset.task=regression"] if name == "wine" else []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(path, index=False)
        keys += [f"dataset.path='{path}'", f"output_dir='{folder}'", f"data_dir='{folder}'"]
        started = time.perf_counter()
        result = bdlrun.run("dataset=table", "dataset.target=y", *keys)
        seconds = time.perf_counter() - started
        parts, prior = (pd.read_csv(result.folder / f"{each}.csv") for each in ("split", "prior"))
    names = ("nll", "rmse", "coverage", "accuracy")
    ours = {each: result.metrics[each] for each in names if each in result.metrics}
    rows = [{"model": "bdlrun", **ours, "seconds": seconds}]
    if name == "friedman":
        first = set(prior.nlargest(5, "relevance").input)
        rows[0]["true inputs first"] = float(first == {f"x{number}" for number in range(5)})

    train, test = (parts.row[parts.part == each].to_numpy() for each in ("train", "test"))
    x = StandardScaler().fit(x[train]).transform(x)
    peers = (classifiers if "accuracy" in ours else regressors)(x[train], y[train], x[test])
    started = time.perf_counter()
    for model, predictive in peers:
        seconds = time.perf_counter() - started
        scores = scores_of(predictive, y[test], np.unique(y[train]))
        rows.append({"model": model, **scores, "seconds": seconds})
        started = time.perf_counter()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {', '.join(NAMES)}")
    parser.add_argument("--splits", type=int, default=5, help="diabetes gets twice as many")
    parser.add_argument("--jobs", type=int, default=2, help="processes, of one thread each")
    options = parser.parse_args()
    show_hardware()
    counts = {name: options.splits * (2 if name == "diabetes" else 1) for name in options.names}
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        jobs = {
            name: [pool.submit(one_split, name, split) for split in range(count)]
            for name, count in counts.items()
        }
        for name, own in jobs.items():
            rows = pd.DataFrame(row for job in own for row in job.result())
            means = rows.groupby("model", sort=False).mean().reset_index()
            show(f"{name}: means of {len(own)} splits", means.to_dict("records"))


if __name__ == "__main__":
    main()
