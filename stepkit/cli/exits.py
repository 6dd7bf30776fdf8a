"""The ways in which the command ends."""

import errno
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from stepkit.base.process.signals import pause_signals

DONE = 0
FAILED = 1
BAD_INPUT = 2
PAUSED = 75  # EX_TEMPFAIL: a scheduler may start the job again.
INTERRUPTED = 130

_SHOW_CURSOR = b"\x1b[?25h"


def print_traceback(error: Exception) -> None:
    """From the first frame of the user's own code, if there is one."""
    package = Path(__file__).parents[1]
    frames = error.__traceback__
    while frames is not None and _is_plumbing(Path(frames.tb_frame.f_code.co_filename), package):
        frames = frames.tb_next
    tells_its_place = isinstance(error, SyntaxError) or "in user code:" in str(error)  # As AutoGraph's do.
    if frames is None and not tells_its_place:
        frames = error.__traceback__
    traceback.print_exception(type(error), error, frames)


def _is_plumbing(file: Path, package: Path) -> bool:
    if file.is_relative_to(package):
        return not file.is_relative_to(package / "recipes")
    return "/tensorflow/python/" in file.as_posix() or file.name.startswith(("__autograph_", "contextlib."))


def drop_unread_output() -> None:
    """Python would try a closed pipe or terminal once more as it exits, and replace the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def pause_on_signals() -> None:
    """For the seconds before the driver listens, in which there is nothing to save."""
    for number in pause_signals():
        signal.signal(number, lambda *_: os._exit(PAUSED))


def leave_on_second_ctrl_c() -> None:
    """Python's handlers wait for a running graph, so a thread watches. A run is safe at any moment."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)

    def watch() -> None:
        count = 0
        while count < 2:
            count += reader.recv(1)[0] == signal.SIGINT
        with suppress(OSError):  # Its reader may be gone.
            if sys.stdout.isatty():
                os.write(1, _SHOW_CURSOR)
            os.write(2, b"\nLeft at once. The last checkpoint is intact.\n")
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()
