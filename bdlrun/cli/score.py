"""`bdlrun score`."""

import argparse
from pathlib import Path

from bdlrun.cli.composition import compose_config
from bdlrun.cli.inheritance import inherited_values
from bdlrun.cli.predict import add_posterior_options
from bdlrun.core.wording import flaw_of, labelled
from bdlrun.errors import UsageError
from bdlrun.reporting.terminal import console, make_table, print_remarks, score_rows
from bdlrun.runs.files import write_json


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bdlrun score",
        description="Judge a finished run, or another tool's predictions, against a reference.",
        epilog="Example: bdlrun score probs.csv dataset=cifar10",
    )
    parser.add_argument("file", type=Path, help="a run's folder, or CSV, text, .npy or .npz")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="the problem and reference"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the scores as JSON")
    add = parser.add_argument_group("a run's stored posterior on other labelled rows").add_argument
    add("--on", type=Path, metavar="FILE", help="a table, an .npz, or a folder of class folders")
    add_posterior_options(add)
    options = parser.parse_intermixed_args(arguments)
    path, overrides = options.file.expanduser(), options.overrides
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a run's folder or a file of predictions.")
    if options.out and options.out.resolve() in (
        path.resolve(),
        *path.resolve().glob("*"),
        options.on and options.on.resolve(),
    ):
        raise UsageError(
            f"--out {options.out} would overwrite what is scored. Choose another name."
        )
    if options.on:
        return _on_other_rows(path, options)
    inherited = {}
    if path.is_dir():
        leave = ("method", "precision", "ood", "shifts")
        inherited = inherited_values(path, overrides, leave=leave)
        if inherited.get("reference") == "none":  # Scoring it afterwards asks for one.
            del inherited["reference"]
    config = compose_config(overrides, inherited)

    from bdlrun.experiment.scoring import score

    scores, out = score(path, config), console()
    title = f"{path} on {config.dataset.kind}" + (
        f", against {scores.reference}" if scores.reference else ""
    )
    title = labelled(title, flaw_of(scores.metrics))
    out.print(make_table(title, score_rows(scores.metrics, scores.reference)))
    print_remarks(out, scores.notes, scores.warnings)
    if options.out:
        write_json(options.out, scores.metrics)
    return 0


def _on_other_rows(run: Path, options: argparse.Namespace) -> int:
    if options.overrides:
        raise UsageError("With --on, the run brings all its settings. Leave the KEY=VALUE out.")
    from bdlrun.runs.posterior import RunPosterior

    posterior = RunPosterior(
        run, options.device, trust_code=options.trust_code, weights=options.weights
    )
    reading = {name: getattr(options, name) for name in ("sheet", "decimal", "header", "encoding")}
    metrics, out = posterior.score(options.on, **reading), console()
    out.print(make_table(f"{run} on {options.on}", score_rows(metrics, None)))
    print_remarks(out, [], posterior.caveats)
    if options.out:
        write_json(options.out, metrics)
    return 0
