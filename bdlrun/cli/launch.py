"""Handing a run or a sweep to Hydra."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from bdlrun.cli import sweep
from bdlrun.cli.composition import (
    check_overrides,
    explained_errors,
    overrides_of,
    register_schemas,
    to_config,
)
from bdlrun.cli.conf_folder import CONF
from bdlrun.cli.messages import show_messages

_FLAGS_WITH_A_VALUE = ("-c", "--cfg", "-p", "--package", "-i", "--info", "-cd", "--config-dir")


def launch(arguments: list[str]) -> int:
    flags, overrides = _split(arguments)
    check_overrides(overrides)
    overrides = _inherited(overrides) + overrides
    register_schemas()
    # Hydra reads sys.argv, and unless asked for the full error prints it in its own way.
    with (
        patch.object(sys, "argv", ["bdlrun", *overrides, *flags]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        sweep.summarised() as outcome,
        explained_errors(overrides),
    ):
        hydra.main(str(CONF), "config", version_base="1.3")(job)()
    return outcome.exit_status


def job(composed: DictConfig) -> float:
    """One run. The value, lower for better, is for sweepers that optimise."""
    show_messages()
    hydra_config = HydraConfig.get()
    if hydra_config.mode == RunMode.MULTIRUN:
        folder, overrides = Path(hydra_config.runtime.output_dir), list(hydra_config.overrides.task)
        return sweep.run_job(composed, folder, overrides)
    config = to_config(composed)  # before the slow imports

    from bdlrun.experiment import run
    from bdlrun.reporting.terminal import print_result

    result = run(config)
    print_result(result)
    return sweep.objective(result.metrics)


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Flags and overrides. Hydra's parser refuses a flag between two overrides."""
    flags: list[str] = []
    overrides: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_value = previous in _FLAGS_WITH_A_VALUE and "=" not in argument
        (flags if argument.startswith("-") or is_value else overrides).append(argument)
    return flags, overrides


def _inherited(overrides: list[str]) -> list[str]:
    """With continue_from, the earlier run's settings stand in for the defaults."""
    given = dict(override.partition("=")[::2] for override in overrides)
    folder = given.get("continue_from", "null").strip("'\"")
    if folder == "null":
        return []
    from bdlrun.runs.result import Result

    inherited = overrides_of(Result.load(folder).config)
    return [override for override in inherited if override.partition("=")[0] not in given]
