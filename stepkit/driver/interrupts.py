"""Requests to save and leave: signals, and the end of the allowed time."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stepkit.base.process.signals import pause_signals
from stepkit.distribute.coordinator import Coordinator
from stepkit.report.run import Status


class Request(NamedTuple):
    status: Status
    cause: str


class Interrupts:
    def __init__(self, max_seconds: float | None) -> None:
        self.signalled: Request | None = None  # In this process.
        self.coordinator = Coordinator()
        self.has_work_to_save = False  # Until then, Ctrl-C leaves at once.
        self._deadline = None if max_seconds is None else time.monotonic() + max_seconds
        self._ctrl_c_count = 0
        self._agreed_on: Request | None = None

    @property
    def is_leaving_at_once(self) -> bool:
        return self._ctrl_c_count > 1

    @property
    def was_signalled(self) -> bool:
        """Whether the last request that all workers agreed on came from a signal to any of them."""
        return self._agreed_on is not None and self._agreed_on.cause != "max_time"

    def signal(self) -> Request | None:
        """A signal to any worker. All must ask at once, as for `request`."""
        return self._agreed(self.signalled)

    def request(self) -> Request | None:
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        return self._agreed(self.signalled or (Request("paused", "max_time") if is_late else None))

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, *pause_signals()) if is_main else ()
        # None stands for a handler from outside Python, which could not be put back.
        before = {each: signal.signal(each, self._on_signal) for each in numbers if signal.getsignal(each) is not None}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _agreed(self, own: Request | None) -> Request | None:
        first = self.coordinator.first("signals", own)
        self._agreed_on = first and Request(*first)
        return self._agreed_on

    def _on_signal(self, number: int, _: object) -> None:
        if number != signal.SIGINT:
            self.signalled = self.signalled or Request("paused", signal.Signals(number).name)
            return
        self._ctrl_c_count += 1
        if self.is_leaving_at_once or not self.has_work_to_save:
            raise KeyboardInterrupt
        self.signalled = Request("interrupted", "Ctrl-C")
