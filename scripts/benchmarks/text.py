"""A last-layer posterior of a text model, against logistic regression on its features."""

import argparse
import tempfile
import time

from harness import show, show_hardware
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

import bdlrun
from bdlrun.experiment.assembly import assemble


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="with the columns review and sentiment")
    parser.add_argument("overrides", nargs="*", help="given to the run")
    options = parser.parse_args()
    show_hardware()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        result = bdlrun.run(
            *("dataset=table", f"dataset.path='{options.table}'", f"output_dir='{folder}'"),
            *("dataset.text=review", "dataset.target=sentiment", "model=transformers"),
            *("model.name=sentence-transformers/all-MiniLM-L6-v2", "method=mclmc"),
            *("reference=none", *options.overrides),
        )
        seconds, setup = time.perf_counter() - started, assemble(result.config)
    rows = [{"method": "bdlrun", **{name: result.metrics[name] for name in ("accuracy", "nll")}}]

    problem, train, test = setup.problem, setup.dataset.train, setup.dataset.test
    features = problem.network.features(test.inputs, setup.dataset.preprocessor.scale_inputs).cpu()
    peers = {
        "logistic regression": LogisticRegression(max_iter=5000),
        "the same, cross-validated": LogisticRegressionCV(max_iter=5000, scoring="neg_log_loss"),
    }
    for name, peer in peers.items():
        probs = peer.fit(problem.inputs.cpu(), train.targets).predict_proba(features)
        scores = bdlrun.metrics.accuracy, bdlrun.metrics.negative_log_likelihood
        accuracy, nll = (score(probs, test.targets) for score in scores)
        rows.append({"method": name, "accuracy": accuracy, "nll": nll})
    show(f"On {len(test):,} test texts. Our whole run took {seconds:.0f} s.", rows)


if __name__ == "__main__":
    main()
