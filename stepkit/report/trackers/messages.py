"""What a run and a tracker's process tell each other.

The run appends its messages to a file with no name. Unlike a pipe, that never makes it wait for the reader.
"""

import os
import pickle
import time
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple

from stepkit.base.epoch import Values

_LENGTH_BYTES = 8
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Opening:
    id: str
    name: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class Point:
    iteration: int
    values: Values
    samples: dict[str, bytes]
    time: float


@dataclass(frozen=True)
class Ending:
    status: str


Message = Opening | Point | Ending


class Reply(NamedTuple):
    """The run is `found` at an address, so many messages are `sent`, or the tracker has `failed` for a reason."""

    kind: Literal["found", "sent", "failed"]
    detail: Any


def append(file: IO[bytes], message: Message) -> None:
    content = pickle.dumps(message)
    file.write(len(content).to_bytes(_LENGTH_BYTES) + content)
    file.flush()


class Inbox:
    """The reading end, in the tracker's process."""

    def __init__(self, descriptor: int, run_pid: int) -> None:
        self.opening: Opening | None = None
        self.points: list[Point] = []
        self.status: str | None = None  # Once the run has ended.
        self.count = 0
        self._descriptor, self._offset = descriptor, 0
        self._run_pid = run_pid

    def is_orphaned(self) -> bool:
        return os.getppid() != self._run_pid

    def read_for(self, seconds: float = _POLL_SECONDS) -> None:
        """Or until the run has ended."""
        deadline = time.monotonic() + seconds
        while self.status is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._read()

    def _read(self) -> None:
        is_orphaned = self.is_orphaned()  # Asked first, so that the run's last messages are not missed.
        while (message := self._next()) is not None:
            self.count += 1
            if isinstance(message, Opening):
                self.opening = message
            elif isinstance(message, Point):
                self.points.append(message)
            else:
                self.status = message.status
        if is_orphaned and self.status is None:
            self.status = "killed"

    def _next(self) -> Message | None:
        """None until one is written whole."""
        head = os.pread(self._descriptor, _LENGTH_BYTES, self._offset)
        if len(head) < _LENGTH_BYTES:
            return None
        content = os.pread(self._descriptor, length := int.from_bytes(head), self._offset + _LENGTH_BYTES)
        if len(content) < length:
            return None
        self._offset += _LENGTH_BYTES + length
        return pickle.loads(content)
