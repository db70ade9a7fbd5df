"""Making a command's run, or handing the command to Hydra's application."""

import os
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from bdlrun.cli import hydra_store, sweep
from bdlrun.cli.composition import compose_config, continued_values, explained_errors, to_config
from bdlrun.cli.messages import show_messages
from bdlrun.cli.overrides import for_hydra, parse
from bdlrun.errors import BdlrunError, UsageError
from bdlrun.settings import Config
from bdlrun.settings.conf_folder import CONF

# With one of these, Hydra prints the settings and runs nothing.
_PRINTING_FLAGS = ("-c", "--cfg", "-i", "--info")
_FLAGS_WITH_A_VALUE = (*_PRINTING_FLAGS, "-p", "--package", "-cd", "--config-dir")
_SUBMITIT_PLUGIN = "hydra_plugins.hydra_submitit_launcher"


def launch(arguments: list[str]) -> int:
    """Makes the run or the sweep that the arguments describe, and returns the exit status."""
    if any(map(_needs_hydras_application, arguments)):
        return hand_over(arguments).exit_status
    _run_alone(compose_config(arguments))
    return 0


def _needs_hydras_application(argument: str) -> bool:
    """A flag, a launcher and Hydra's own keys do. Without them, starting it only costs time."""
    return argument.lstrip("+").startswith(("-", "launcher=", "hydra")) or "${hydra:" in argument


def hand_over(arguments: list[str], with_table: bool = True) -> sweep.Sweep:
    """Lets Hydra's application carry out the command. It calls `job` for each run."""
    flags, overrides = _split(arguments)
    overrides = for_hydra(overrides)
    given = {override.key_or_group: override for override in parse(overrides)}
    _check_run_dir(given)
    if any(flag.partition("=")[0] in _PRINTING_FLAGS for flag in flags):
        hydra_store.register_defaults()
    else:
        _check_launcher(given)
        hydra_store.register_schemas()
    overrides = [*hydra_store.register_values(continued_values(overrides)), *overrides]
    # Hydra reads sys.argv, and unless asked for the full error prints it in its own way.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    sweep.pass_on_visible_gpus()
    original_arguments, sys.argv = sys.argv, ["bdlrun", *overrides, *flags]
    try:
        with sweep.summarised(with_table) as launched, explained_errors(overrides):
            hydra.main(str(CONF), "config", version_base="1.3")(job)()
    finally:
        sys.argv = original_arguments
    return launched


def job(composed: DictConfig) -> float:
    """Makes one run, and returns the value that an optimising sweeper minimises."""
    show_messages()
    hydra_config = HydraConfig.get()
    if hydra_config.mode == RunMode.MULTIRUN:
        return sweep.run_job(composed, hydra_config)
    try:
        return _run_alone(to_config(composed))
    except BdlrunError as error:
        raise sweep.PastHydra from error


def _run_alone(config: Config) -> float:
    # These imports are slow, so they wait until the settings have been checked.
    from bdlrun.experiment import run
    from bdlrun.reporting.terminal import print_result

    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        config = replace(config, restart=False)  # or every requeue would delete the work so far
    result = run(config)
    print_result(result)
    return sweep.objective(result.metrics)


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The flags and the overrides apart, since Hydra refuses a flag between two overrides."""
    flags: list[str] = []
    overrides: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_value = previous in _FLAGS_WITH_A_VALUE and "=" not in argument
        (flags if argument.startswith("-") or is_value else overrides).append(argument)
    return flags, overrides


def _check_run_dir(given: dict[str, Override]) -> None:
    is_sweep = any(override.is_sweep_override() for override in given.values())
    folder = given["run_dir"].value() if "run_dir" in given else None
    if is_sweep and folder is not None and "${" not in str(folder):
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
