"""Starts the command anew under the same process id, which is the only way to give TensorFlow other threads."""

import os
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_RESTARTED = "STEPKIT_RESTARTED"


class Restart:
    """Make it before the recipe is imported, which may change the folder and the environment, or read the input."""

    def __init__(self) -> None:
        self._is_the_first = not os.environ.pop(_RESTARTED, None)
        self._folder, self._environment, self._input = Path.cwd(), os.environ | {_RESTARTED: "1"}, _state_of_input()

    def is_safe(self) -> bool:
        """Not within another program, nor where a pipe would have to be read twice."""
        program = Path(sys.argv[0])
        is_named_so = "stepkit" in (program.name, program.parent.name) and program.stem in ("stepkit", "__main__")
        is_the_command = is_named_so and sys.orig_argv[1 - len(sys.argv) :] == sys.argv[1:]
        return self._is_the_first and is_the_command and self._input == _state_of_input() and not _names_a_pipe()

    def now(self) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        os.chdir(self._folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._environment)


def _state_of_input() -> object:
    """It changes once a file or a pipe on standard input has been read. Typing ahead in a terminal does not count."""
    if os.isatty(0):
        return None
    with suppress(OSError):
        return os.lseek(0, 0, os.SEEK_CUR)
    (poll := select.poll()).register(0)
    return poll.poll(0)


def _names_a_pipe() -> bool:
    with suppress(OSError):  # An argument may be too long for a path.
        return any(Path(each.rpartition("=")[2]).is_fifo() for each in sys.argv[1:])
    return False
