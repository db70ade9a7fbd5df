"""Handing a run or a sweep to Hydra."""

import os
import shutil
import sys
import time
from importlib.util import find_spec

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from bdlrun.cli import sweep
from bdlrun.cli.composition import (
    explained_errors,
    for_hydra,
    plain_values,
    register_schemas,
    to_config,
)
from bdlrun.cli.inheritance import with_continuation
from bdlrun.cli.messages import show_messages
from bdlrun.errors import BdlrunError, UsageError
from bdlrun.settings.conf_folder import CONF

_FLAGS_WITH_A_VALUE = ("-c", "--cfg", "-p", "--package", "-i", "--info", "-cd", "--config-dir")
_SUBMITIT_PLUGIN = "hydra_plugins.hydra_submitit_launcher"


def launch(arguments: list[str]) -> int:
    return hand_over(arguments).exit_status


def hand_over(arguments: list[str], with_table: bool = True) -> sweep.Outcome:
    flags, overrides = _split(arguments)
    overrides = for_hydra(overrides)
    with explained_errors(overrides):
        given = {o.key_or_group: o for o in OverridesParser.create().parse_overrides(overrides)}
    _check_run_dir(given)
    if not {"-c", "--cfg"} & set(flags):
        _check_launcher(given)
    overrides = with_continuation(overrides)
    register_schemas()
    # Hydra reads sys.argv, and unless asked for the full error prints it in its own way.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    sweep.pass_on_visible_gpus()
    own_arguments, sys.argv = sys.argv, ["bdlrun", *overrides, *flags]
    try:
        with sweep.summarised(with_table) as outcome, explained_errors(overrides):
            hydra.main(str(CONF), "config", version_base="1.3")(job)()
    finally:
        sys.argv = own_arguments
    return outcome


def job(composed: DictConfig) -> float:
    """One run. The value, lower for better, is for sweepers that optimise."""
    show_messages()
    hydra_config = HydraConfig.get()
    if hydra_config.mode == RunMode.MULTIRUN:
        return sweep.run_job(composed, hydra_config)
    try:
        return _run_alone(composed)
    except BdlrunError as error:
        raise sweep.PastHydra from error


def _run_alone(composed: DictConfig) -> float:
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        composed.restart = False  # or every requeue would delete the work so far
    values, budget = plain_values(composed)
    command = values | {"budget": budget}

    from bdlrun.reporting.terminal import print_result
    from bdlrun.runs import shortcuts

    started, result = time.time_ns(), shortcuts.known_result(command)
    if result is None:
        config = to_config(composed)  # before the slowest imports

        from bdlrun.experiment import run

        shortcuts.remember(command, result := run(config), started)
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


def _check_run_dir(given: dict[str, Override]) -> None:
    swept = [key for key, override in given.items() if override.is_sweep_override()]
    folder = given["run_dir"].value() if "run_dir" in given else None
    if swept and folder is not None and "${" not in str(folder):
        raise UsageError(
            "The jobs of a sweep cannot share a run_dir. Set output_dir instead, below which each "
            "gets a folder of its own."
        )


def _check_launcher(given: dict[str, Override]) -> None:
    name = given["launcher"].value() if "launcher" in given else None
    if name in ("slurm", "submitit_local") and not find_spec(_SUBMITIT_PLUGIN):
        raise UsageError(
            f"launcher={name} needs bdlrun's slurm extra. In its folder: pip install '.[slurm]'"
        )
    if name == "slurm" and not shutil.which("sbatch"):
        raise UsageError(
            "launcher=slurm needs sbatch, which is not on the PATH. Give the command on the "
            "cluster, or try it here with launcher=submitit_local."
        )
