"""The `bdlrun` command."""

import atexit
import gc
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

from bdlrun.cli.messages import show_messages
from bdlrun.core.atomic_files import UNWRITABLE, cannot_write
from bdlrun.errors import BdlrunError
from bdlrun.settings.conf_folder import choices
from bdlrun.version import __version__

# Each command is a module beside this one with a function `main(arguments) -> exit status`.
COMMANDS = (
    "fetch",
    "resume",
    "table",
    "pool",
    "predict",
    "score",
    "paper",
    "compare",
    "suite",
    "export",
)
_GROUPS_IN_HELP = ("method", "dataset", "model", "prior", "likelihood", "experiment", "launcher")
_HELP = """\
bdlrun: how close does an affordable method get to a network's true posterior, and at what cost?

Usage
  bdlrun [KEY=VALUE ...]          make a run, resume it, or show it again if it has finished
  bdlrun -m KEY=A,B ...           make a run for each combination of values, and then one table
  bdlrun compare [KEY=VALUE ...]  rank methods on one problem, each with the same budget
  bdlrun suite [--methods A,B]    rank methods on ten small problems whose posteriors are known
  bdlrun paper [NAME]             regenerate a table or figure of the papers
  bdlrun predict RUN INPUT        predict for new inputs with a run's posterior
  bdlrun score FILE [KEY=VALUE]   score a run, or another tool's predictions, against a reference
  bdlrun score RUN --on FILE      score a run's posterior on other labelled rows
  bdlrun table DIR...             put finished runs side by side in a table
  bdlrun pool RUN... --out DIR    join several runs into one posterior
  bdlrun resume RUN               go on with a stopped run, also after an upgrade
  bdlrun export RUN --out F.nc    write a run's chains for ArviZ
  bdlrun fetch DATASET...         download datasets before they are needed
Each command has a --help of its own.

Examples
  bdlrun                          runs SAE on digits and scores it against HMC, with no download
  bdlrun method=gibbs dataset=mnist
  bdlrun method=sae dataset=dermamnist method.budget=200
  bdlrun dataset=table dataset.path=houses.csv dataset.target=price
  bdlrun -m method=ae,sae seed=0,1,2

Choices (the model, prior and settings follow the dataset unless you set them)
{groups}

Common keys
  seed=0                   the method's random numbers
  method.budget=PASSES     the method's length, in passes over the training rows
  prior.variance=V         the variance of each weight, or auto to learn it from the training rows
  dataset.train_size=ROWS  train on only this many rows
  reference=auto           what the run is scored against: auto, none, published, hmc, checked, PATH
  device=auto              where it runs: auto, cpu, cuda, cuda:N or mps. threads=N limits the CPU
  data_dir=DIR             where datasets and references are kept
  run_dir=DIR              the run's folder. restart=true replaces a run that is there
  continue_from=RUN        lengthen a finished run

Add --cfg job to any run to see all of its keys and values. --hydra-help lists Hydra's own flags.
Exit status: 0 on success, 2 for a mistake in the command or its input, 1 otherwise."""


def main(arguments: list[str] | None = None) -> int:
    """Carries out a command line, and returns the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    show_messages()
    # At its exit, Python would otherwise spend half a second on searching torch for garbage.
    atexit.register(gc.freeze)
    try:
        status = (
            _dispatch_in_first_process(arguments) if _is_under_torchrun() else _dispatch(arguments)
        )
        sys.stdout.flush()
        return status
    except BdlrunError as error:
        print(f"bdlrun: {error}", *getattr(error, "__notes__", ()), file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt as stop:
        notes = getattr(stop, "__notes__", ["The same command does what is missing."])
        print("bdlrun: stopped.", *notes, file=sys.stderr)
        return 128 + signal.SIGINT
    except OSError as error:
        if error.errno in UNWRITABLE:
            failure = cannot_write(Path(error.filename or "standard output"), error)
            print(f"bdlrun: {failure}", file=sys.stderr)
        elif not isinstance(error, BrokenPipeError):  # the reader has gone, as `head` does
            raise
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _is_under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _dispatch_in_first_process(arguments: list[str]) -> int:
    """The other processes of torchrun only compute their part of each gradient."""
    from bdlrun.backends.processes import joined
    from bdlrun.experiment.division import help_the_first

    with joined() as rank:
        if rank == 0:
            return _dispatch(arguments)
        help_the_first()
    return 0


def _dispatch(arguments: list[str]) -> int:
    if arguments and arguments[0] in COMMANDS:
        return import_module(f"bdlrun.cli.{arguments[0]}").main(arguments[1:])
    if {"-h", "--help"} & set(arguments):
        groups = [f"  {group:<11} {', '.join(choices(group))}" for group in _GROUPS_IN_HELP]
        print(_HELP.format(groups="\n".join(groups)))
        return 0
    if "--version" in arguments:
        print(f"bdlrun {__version__}")
        return 0
    from bdlrun.cli.launch import launch  # imports Hydra, which the answers above need not wait for

    return launch(arguments)
