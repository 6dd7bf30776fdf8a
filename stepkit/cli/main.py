"""The `stepkit` command: picks a subcommand, and turns its errors into messages and exit codes."""

import importlib
import io
import sys
from collections.abc import Sequence

from stepkit.base.errors import RunFailed, StepkitError, listing, suggestion
from stepkit.cli import exits
from stepkit.cli.pipes import surviving_closed_pipes

# Each is a module in `commands` with `main(arguments) -> exit code`, imported only when it is run.
COMMANDS = {
    "train": "train a recipe, or continue its run",
    "check": "look for silent faults in a recipe's step, on the CPU",
    "bench": "measure a recipe's speed under each plan and setting",
    "sweep": "train a recipe under many values of its flags, and rank the runs",
    "eval": "evaluate a run's step",
    "predict": "write what a run's step predicts",
    "sample": "draw new pictures or rows from a run's step",
    "export": "write a run's models as files that need no stepkit",
    "show": "show a run, or compare several",
    "new": "copy a shipped recipe",
}
_HELP = """\
usage: stepkit [-h] [--version] COMMAND ...

Write the training step once, and stepkit runs it. Try: stepkit train gan

options:
  -h, --help  show this help message and exit
  --version   show the version and exit

commands:
{}

For the flags of a recipe: stepkit train RECIPE --help"""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name must not end a run for want of a glyph.
    with surviving_closed_pipes():
        return _run(arguments)


def _run(arguments: Sequence[str]) -> int:
    try:
        if not arguments or arguments[0].startswith("-"):
            return _without_command(arguments)
        if (command := arguments[0]) not in COMMANDS:
            near = suggestion(command, COMMANDS)
            raise StepkitError(f"There is no command '{command}'.{near} The commands are: {listing(COMMANDS)}.")
        return importlib.import_module(f"stepkit.cli.commands.{command}").main(arguments[1:])
    except StepkitError as error:
        print(f"Error: {error}", file=sys.stderr)
        return exits.FAILED if isinstance(error, RunFailed) else exits.BAD_INPUT
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return exits.INTERRUPTED
    except Exception as error:
        exits.print_traceback(error)
        return exits.FAILED
    finally:
        exits.drop_unread_output()


def _without_command(arguments: Sequence[str]) -> int:
    """With no parser, whose import would be most of the time that this takes."""
    if not arguments:
        print(_help(), file=sys.stderr)
        return exits.BAD_INPUT
    if "-h" in arguments or _abbreviates(arguments[0], "--help"):
        print(_help())
        raise SystemExit(exits.DONE)  # As each command's help does.
    if not _abbreviates(arguments[0], "--version"):
        raise StepkitError(f"There is no flag {arguments[0]} here. Name a command first: {listing(COMMANDS)}.")
    print(f"stepkit {importlib.import_module('importlib.metadata').version('stepkit')}")
    return exits.DONE


def _abbreviates(typed: str, flag: str) -> bool:
    return typed.strip("-") != "" and flag.startswith(typed)


def _help() -> str:
    return _HELP.format("\n".join(f"  {name:<12}{purpose}" for name, purpose in COMMANDS.items()))
