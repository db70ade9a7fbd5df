"""`bdlrun score`: judging a finished run, or a file of predictions."""

import argparse
from pathlib import Path

from bdlrun.cli.composition import compose_config
from bdlrun.cli.inheritance import inherited_values
from bdlrun.cli.predict import add_posterior_options
from bdlrun.errors import UsageError
from bdlrun.reporting.terminal import print_scores
from bdlrun.runs.files import write_json


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    path = options.file.expanduser()
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a run's folder or a file of predictions.")
    inputs = (path.resolve(), *path.resolve().glob("*"), options.on and options.on.resolve())
    if options.out and options.out.resolve() in inputs:
        raise UsageError(
            f"--out {options.out} would overwrite what is scored. Choose another name."
        )
    metrics = (
        _on_other_rows(path, options) if options.on else _on_test_rows(path, options.overrides)
    )
    if options.out:
        write_json(options.out, metrics)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bdlrun score",
        description="Judge a finished run, or another tool's predictions, against a reference.",
        epilog="Example: bdlrun score probs.csv dataset=cifar10",
    )
    add = parser.add_argument
    add("file", type=Path, help="a run's folder, or CSV, text, .npy or .npz")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="the problem and reference")
    add("--out", type=Path, metavar="FILE", help="also write the scores as JSON")
    add = parser.add_argument_group("a run's stored posterior on other labelled rows").add_argument
    add("--on", type=Path, metavar="FILE", help="a table, an .npz, or a folder of class folders")
    add_posterior_options(add)
    return parser


def _on_test_rows(path: Path, overrides: list[str]) -> dict[str, float]:
    """Prints and returns the scores of the predictions that the run or the file holds."""
    inherited = {}
    if path.is_dir():
        leave = ("method", "precision", "ood", "shifts")
        inherited = inherited_values(path, overrides, leave=leave)
        if inherited.get("reference") == "none":  # Scoring it afterwards asks for one.
            del inherited["reference"]
    config = compose_config(overrides, inherited)

    # This imports torch, which a mistake in the command need not wait for.
    from bdlrun.experiment.scoring import score

    scores = score(path, config)
    against = f", against {scores.reference}" if scores.reference else ""
    title = f"{path} on {config.dataset.kind}{against}"
    print_scores(title, scores.metrics, scores.reference, scores.notes, scores.warnings)
    return scores.metrics


def _on_other_rows(run: Path, options: argparse.Namespace) -> dict[str, float]:
    """Prints and returns the scores of the run's stored posterior on the rows of `--on`."""
    if options.overrides:
        raise UsageError("With --on, the run brings all its settings. Leave the KEY=VALUE out.")
    from bdlrun.runs.posterior import RunPosterior

    posterior = RunPosterior(
        run, options.device, trust_code=options.trust_code, weights=options.weights
    )
    reading = {name: getattr(options, name) for name in ("sheet", "decimal", "header", "encoding")}
    metrics = posterior.score(options.on, **reading)
    print_scores(f"{run} on {options.on}", metrics, warnings=posterior.caveats)
    return metrics
