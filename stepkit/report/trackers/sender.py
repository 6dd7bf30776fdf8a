"""A tracker's process: it hands the run's messages to the client, and tries again until the run has ended."""

import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Protocol

from stepkit.base.errors import StepkitError, readable
from stepkit.base.process.signals import pause_signals
from stepkit.report.trackers.messages import Inbox, Opening, Point, Reply
from stepkit.report.trackers.mlflow_client import MlflowClient
from stepkit.report.trackers.turns import taking_turns
from stepkit.report.trackers.wandb_client import WandbClient

_TRIES = 2  # Before a failure is told, and again once the run has ended.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 15.0
_LONGEST_REASON = 400


class Client(Protocol):
    """Making one opens the remote run, or continues it. Any call may raise, and is then made again."""

    address: str

    def __init__(self, opening: Opening) -> None: ...

    def send(self, points: Sequence[Point]) -> None:
        """Only what the tracker does not have yet."""

    def end(self, status: str) -> None: ...


CLIENTS: dict[str, type[Client]] = {"mlflow": MlflowClient, "wandb": WandbClient}


class Sender:
    def __init__(self, kind: type[Client], opening: Opening, inbox: Inbox, replies: Connection) -> None:
        self._kind, self._opening, self._inbox, self._replies = kind, opening, inbox, replies
        self._client: Client | None = None
        self._sent = 0

    def run(self) -> None:
        while self._keep_trying() and self._inbox.status is None:
            self._inbox.read_for()

    def _keep_trying(self) -> bool:
        """Says whether all has arrived."""
        failures, last_tries, pause = 0, 0, _SHORTEST_PAUSE
        while last_tries < _TRIES:
            try:
                self._send()
            except Exception as error:
                if (failures := failures + 1) == _TRIES:
                    self._reply(Reply("failed", _reason(error)))
            else:
                return True
            last_tries += self._inbox.status is not None
            time.sleep(_SHORTEST_PAUSE * (last_tries < _TRIES))
            self._inbox.read_for(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        if self._client is not None and self._inbox.status is not None:
            with suppress(Exception):  # It may be only the pictures that the tracker refuses.
                self._client.end(self._inbox.status)
        return False

    def _send(self) -> None:
        inbox = self._inbox
        if self._client is None:
            self._client = self._kind(self._opening)
            self._reply(Reply("found", readable(self._client.address)))
        if inbox.points:
            self._client.send(inbox.points)
            inbox.points = []
        if inbox.status is not None:
            self._client.end(inbox.status)
        if self._sent != inbox.count:
            self._sent = inbox.count
            self._reply(Reply("sent", self._sent))

    def _reply(self, reply: Reply) -> None:
        with suppress(OSError):  # The run may have been killed.
            self._replies.send(reply)


def _reason(error: Exception) -> str:
    said = str(error) if isinstance(error, StepkitError) else f"{type(error).__name__}: {error}"
    said = readable(" ".join(said.split())).rstrip(".")
    return said if len(said) <= _LONGEST_REASON else f"{said[: _LONGEST_REASON // 2]}...{said[-_LONGEST_REASON // 2 :]}"


def _leave_after_the_run(inbox: Inbox, patience: float) -> None:
    """A run that was killed cannot end a client that hangs."""
    while not inbox.is_orphaned():
        time.sleep(1)
    time.sleep(patience)
    os._exit(1)


def main(name: str, spool: str, replies: str, run_pid: str, patience: str) -> None:
    for number in (signal.SIGINT, *pause_signals()):  # A scheduler signals every process of a job.
        signal.signal(number, signal.SIG_IGN)
    inbox = Inbox(int(spool), int(run_pid))
    threading.Thread(target=_leave_after_the_run, args=(inbox, float(patience)), daemon=True).start()
    while inbox.opening is None and inbox.status is None:
        inbox.read_for()
    pipe = Connection(int(replies), readable=False)
    if inbox.opening is not None:
        with taking_turns(name, inbox.opening.id):  # The process of a killed start may still be sending this run.
            Sender(CLIENTS[name], inbox.opening, inbox, pipe).run()
    os._exit(0)  # Without waiting for the client's threads.


if __name__ == "__main__":
    main(*sys.argv[1:])
