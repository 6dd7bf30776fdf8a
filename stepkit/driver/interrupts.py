"""Requests to save and leave: signals, and the end of the allowed time."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stepkit.driver.run import Status

PAUSE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Request(NamedTuple):
    status: Status
    cause: str


class Interrupts:
    def __init__(self, max_seconds: float | None) -> None:
        self.signalled: Request | None = None
        self.has_work_to_save = False  # Until then, Ctrl-C leaves at once.
        self._deadline = None if max_seconds is None else time.monotonic() + max_seconds
        self._ctrl_c_count = 0

    def request(self) -> Request | None:
        if self.signalled is None and self._deadline is not None and time.monotonic() >= self._deadline:
            return Request("paused", "max_time")
        return self.signalled

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, *PAUSE_SIGNALS) if is_main else ()
        # None stands for a handler from outside Python, which could not be put back.
        before = {each: signal.signal(each, self._on_signal) for each in numbers if signal.getsignal(each) is not None}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        if number != signal.SIGINT:
            self.signalled = self.signalled or Request("paused", signal.Signals(number).name)
            return
        self._ctrl_c_count += 1
        if self._ctrl_c_count > 1 or not self.has_work_to_save:
            raise KeyboardInterrupt
        self.signalled = Request("interrupted", "Ctrl-C")
