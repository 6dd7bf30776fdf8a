"""Calls graphs in a second thread, so that the first is free to load the next batches."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

from stepkit.base.process.borrowing import borrowing

# A call needs the interpreter a few times, and by default would wait 5 ms for it each time while a source computes.
_SWITCH_SECONDS = 2e-4
_WAITING_BYTES = 32 * 2**20  # Of the feeds that are submitted, unless there are only two.


class _Call(NamedTuple):
    future: Future[None]
    steps: int
    size: int


class Background:
    """The steps move and the source stays, since a source may be tied to its thread or draw from global generators."""

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque()
        self._seconds_a_step = self._began_at = self._finished_at = 0.0  # By `time.perf_counter`.
        self._thread = ThreadPoolExecutor(1, "stepkit-steps")
        self._while_busy = ExitStack()

    @property
    def idle_since(self) -> float:
        return math.inf if self._calls and not self._calls[-1].future.done() else self._finished_at

    def seconds_left(self) -> float:
        """An estimate, for all its calls."""
        steps = sum(each.steps for each in self._calls if not each.future.done())
        spent = time.perf_counter() - self._began_at if self._began_at > self._finished_at else 0.0
        return max(0.0, steps * self._seconds_a_step - spent)

    def submit(self, run: Callable[[], object], steps: int, size: int) -> None:
        """Returns once there is room for a feed of that many bytes. It is not run if a call before it fails."""
        calls = self._calls
        while len(calls) > 1 and (calls[0].future.done() or size + sum(each.size for each in calls) > _WAITING_BYTES):
            calls[0].future.result()
            calls.popleft()
        if not calls:
            self._while_busy.enter_context(borrowing("switch interval", sys.getswitchinterval, sys.setswitchinterval))
            sys.setswitchinterval(_SWITCH_SECONDS)
        future = self._thread.submit(self._run, run, steps, calls[-1].future if calls else None)
        calls.append(_Call(future, steps, size))

    def wait(self) -> None:
        """Until every call is done. Raises the first failure."""
        if not self._calls:
            return
        with self._while_busy:
            wait([last := self._calls[-1].future])
            self._calls.clear()
            last.result()

    def _run(self, run: Callable[[], object], steps: int, before: Future[None] | None) -> None:
        if before is not None:
            before.result()
        self._began_at = time.perf_counter()
        run()
        self._finished_at = time.perf_counter()
        self._seconds_a_step = (self._finished_at - self._began_at) / steps
