"""Ends a trial whose sweep was killed, so that nothing trains on unnoticed."""

import os
import signal
import threading
import time
from pathlib import Path

from stepkit.store.places.holders import holder_of

_VARIABLE = "STEPKIT_SWEEP"
_POLL_SECONDS = 0.2


def tether_to(run_dir: Path) -> dict[str, str]:
    """For the environment of the trial that is to train there."""
    return {_VARIABLE: f"{os.getpid()}:{run_dir}"}


def follow_the_sweep(exit_code: int) -> None:
    """In `stepkit train`. It does nothing unless a sweep started this very process."""
    parent, _, run_dir = os.environ.pop(_VARIABLE, "").partition(":")

    def watch() -> None:
        while os.getppid() == int(parent):
            time.sleep(_POLL_SECONDS)
        if holder_of(Path(run_dir)).facts.get("pid") != os.getpid():
            os._exit(exit_code)  # It has nothing to save, and the next sweep could not tell that it is coming.
        os.kill(os.getpid(), signal.SIGTERM)

    if parent.isdecimal():
        threading.Thread(target=watch, name="stepkit-tether", daemon=True).start()
