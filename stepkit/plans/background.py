"""Calls graphs in a second thread, so that the first is free to load the next batches."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

from stepkit.base.borrowing import borrowing

# A call needs the interpreter a few times, and by default would wait 5 ms for it each time while a source computes.
_SWITCH_SECONDS = 2e-4


class Background:
    """The steps move and the source stays, since a source may be tied to its thread or draw from global generators."""

    def __init__(self) -> None:
        self.busy_until = 0.0  # An estimate, by `time.perf_counter`.
        self._seconds_a_step = 0.0
        self._finished_at = 0.0
        self._calls: deque[Future[None]] = deque()
        self._thread = ThreadPoolExecutor(1, "stepkit-steps")
        self._while_busy = ExitStack()

    @property
    def idle_since(self) -> float:
        return math.inf if self._calls and not self._calls[-1].done() else self._finished_at

    def submit(self, call: Callable[[], object], steps: int) -> None:
        """Returns as soon as no more than one call is before it. It does not run if that one fails."""
        while len(self._calls) > 1:
            self._calls[0].result()
            self._calls.popleft()
        before = self._calls[-1] if self._calls else None
        if before is None:
            self._while_busy.enter_context(borrowing("switch interval", sys.getswitchinterval, sys.setswitchinterval))
            sys.setswitchinterval(_SWITCH_SECONDS)
        now = time.perf_counter()
        self.busy_until = (max(now, self.busy_until) if self.idle_since > now else now) + steps * self._seconds_a_step
        self._calls.append(self._thread.submit(self._run, call, steps, before))

    def wait(self) -> None:
        """Until every call is done. Raises the first failure."""
        if not self._calls:
            return
        with self._while_busy:
            wait(self._calls)
            last, self._calls, self.busy_until = self._calls[-1], deque(), 0.0
            last.result()

    def _run(self, call: Callable[[], object], steps: int, before: Future[None] | None) -> None:
        if before is not None:
            before.result()
        began = time.perf_counter()
        call()
        self._finished_at = time.perf_counter()
        self._seconds_a_step = (self._finished_at - began) / steps
