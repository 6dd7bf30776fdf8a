"""The run's end of a tracker's process: it posts messages, never waits before the end, and warns once."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress

from stepkit.base.log import logger
from stepkit.base.typed.trackers import TRACKERS
from stepkit.report import text
from stepkit.report.trackers.messages import Message, Reply, append

_SENDER = "stepkit.report.trackers.sender"
_UNANNOUNCED_SECONDS = 3.0


class Courier:
    def __init__(self, name: str, patience: float, *, has_records: bool) -> None:
        self._title, self._patience, self._has_records = TRACKERS[name], patience, has_records
        self._posted = self._sent = 0
        self._behind_since = time.monotonic()
        self._has_warned = self._is_failing = self._is_dismissed = False
        self._held = ExitStack()
        try:
            self._launch(name)
        except OSError as error:
            self._give_up(f"its process could not be started ({error})")

    def post(self, message: Message) -> None:
        self._posted += 1  # First, or a process that has died meanwhile would seem to have finished.
        self._listen()
        if self._sent == self._posted - 1:
            self._behind_since = time.monotonic()
        elif time.monotonic() - self._behind_since > self._patience:
            self._warn(f"it has not answered for {text.duration(self._patience)}")
        if not self._is_dismissed:
            try:
                append(self._spool, message)
            except OSError as error:
                self._give_up(f"its messages could not be written to {tempfile.gettempdir()} ({error.strerror})")

    def wait_until(self, deadline: float) -> None:
        """For the last message to arrive."""
        self._listen(min(deadline, time.monotonic() + _UNANNOUNCED_SECONDS))
        if not self._is_dismissed and (left := deadline - time.monotonic()) > 0:
            logger.info(f"Waiting for {self._title}, for {text.duration(left)} at most.")
            self._listen(deadline)
        if self._sent != self._posted:
            self._warn("it has not answered in time")
            advice = " The same command sends the rest, also if the run is finished." * self._has_records
            logger.info(f"{self._title} lacks some of this run.{advice}")

    def dismiss(self) -> None:
        self._is_dismissed = True
        with suppress(OSError):  # Closing the file tries a failed write again.
            self._held.close()

    def _launch(self, name: str) -> None:
        self._spool = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._replies, far_end = multiprocessing.Pipe(duplex=False)
        self._held.callback(self._replies.close)
        descriptors = (self._spool.fileno(), far_end.fileno())
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _SENDER, name, *map(str, (*descriptors, os.getpid(), self._patience))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Out of reach of Ctrl-C, after which it still has work.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._held.callback(self._process.wait)
        self._held.callback(self._process.kill)

    def _listen(self, deadline: float = 0.0) -> None:
        while not self._is_dismissed and self._replies.poll(max(0.0, deadline - time.monotonic())):
            try:
                reply = self._replies.recv()
            except (EOFError, OSError):
                self.dismiss()
                if self._process.returncode and self._sent != self._posted:
                    self._warn(f"its process has ended with code {self._process.returncode}")
            else:
                self._note(reply)

    def _note(self, reply: Reply) -> None:
        if reply.kind == "found":
            logger.info(f"{self._title}: {reply.detail}")
        elif reply.kind == "failed":
            self._warn(reply.detail)
        else:
            self._sent, self._behind_since = reply.detail, time.monotonic()
            if self._is_failing:
                self._is_failing = False
                logger.info(f"{self._title} is getting this run again, with what it had missed.")

    def _give_up(self, why: str) -> None:
        self.dismiss()
        self._warn(why)

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = self._is_failing = True
            logger.warning(f"Logging to {self._title} is held up, which does not affect training: {why}.")
