"""How a command imports TensorFlow, and starts again to give it other threads."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from stepkit.base.quiet import quiet_start

_RESTARTED = "STEPKIT_RESTARTED"


def import_tensorflow() -> None:
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    with quiet_start():
        import tensorflow as tf

        tf.config.list_physical_devices()


def restarter() -> Callable[[], NoReturn] | None:
    """What starts this command anew under the same process id, unless it is part of another program or has done so."""
    program = Path(sys.argv[0])
    is_the_command = "stepkit" in (program.name, program.parent.name) and program.stem in ("stepkit", "__main__")
    if os.environ.pop(_RESTARTED, None) or not is_the_command:
        return None
    folder, environment = Path.cwd(), os.environ | {_RESTARTED: "1"}  # The recipe may change both.

    def restart() -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        os.chdir(folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

    return restart
