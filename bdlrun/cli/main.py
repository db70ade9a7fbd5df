"""The `bdlrun` command."""

import os
import sys
from importlib import import_module
from pathlib import Path

from bdlrun.cli.messages import INTERRUPTED, show_messages
from bdlrun.core.atomic_files import UNWRITABLE, cannot_write
from bdlrun.errors import BdlrunError
from bdlrun.version import __version__

# Each is a module beside this one with a function `main(arguments) -> exit status`.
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


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    show_messages()
    try:
        status = (_divided if _is_under_torchrun() else _dispatch)(arguments)
        sys.stdout.flush()
        return status
    except BdlrunError as error:
        print(f"bdlrun: {error}", *getattr(error, "__notes__", ()), file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt as stop:
        notes = getattr(stop, "__notes__", ["The same command does what is missing."])
        print("bdlrun: stopped.", *notes, file=sys.stderr)
        return INTERRUPTED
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


def _divided(arguments: list[str]) -> int:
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
        from bdlrun.cli.help import help_text

        print(help_text())
        return 0
    if "--version" in arguments:
        print(f"bdlrun {__version__}")
        return 0
    from bdlrun.cli.launch import launch

    return launch(arguments)
