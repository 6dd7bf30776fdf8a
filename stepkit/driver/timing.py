"""Everything that the driver decides by the clock."""

import sys
import time

from stepkit.base.typed.spans import Interval
from stepkit.distribute.coordinator import Coordinator
from stepkit.plans.plan import Plan

_CALL_SECONDS = 0.3  # The display and signals wait for a call to end.
_GROWTH = 4
_LONGEST_CALL = 2**20
_RATE_MEMORY = 0.85
_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.05, 0.05  # Of waiting for input.


class CallSizer:
    """Advances a plan in calls that last about as long as people will wait."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._length = 1
        self._recent_steps = self._recent_seconds = self._recent_waiting = 0.0

    @property
    def steps_per_second(self) -> float | None:
        return self._recent_steps / self._recent_seconds if self._recent_seconds else None

    @property
    def waiting(self) -> float | None:
        """The share of the recent time in which the step waited for input, if it is worth telling."""
        is_notable = self._recent_waiting > max(_NOTABLE_SECONDS, _NOTABLE_SHARE * self._recent_seconds)
        return min(1.0, self._recent_waiting / self._recent_seconds) if is_notable else None

    def advance(self, *limits: int | None) -> int:
        """One call, of no more steps than any limit."""
        # After a change the step may be far slower. A worker can only go as far as all the others.
        self._length = min(self.plan.task.setup.coordinator.gather("a call", 1 if self.plan.is_cold else self._length))
        began, traces, waited = time.perf_counter(), self.plan.traces, self.plan.waited
        most = min((limit for limit in limits if limit is not None), default=sys.maxsize)
        self.plan.horizon = self.plan.done + most
        steps = self.plan.advance(min(self._length, most))
        self.plan.wait()
        seconds = time.perf_counter() - began
        if self.plan.traces != traces:  # Then this call says nothing of the speed.
            return steps
        affordable = int(_CALL_SECONDS * steps / seconds)
        self._length = max(1, min(affordable, max(self._length, steps * _GROWTH), _LONGEST_CALL))
        self._recent_steps = self._recent_steps * _RATE_MEMORY + steps
        self._recent_seconds = self._recent_seconds * _RATE_MEMORY + seconds
        self._recent_waiting = self._recent_waiting * _RATE_MEMORY + self.plan.waited - waited
        return steps


class Cadence:
    """Comes due at each multiple of some steps, or when some time has passed."""

    def __init__(self, interval: Interval, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._interval = interval
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def steps_left(self, iteration: int) -> int | None:
        steps = self._interval.steps
        return None if steps is None else steps - iteration % steps

    def is_due(self, iteration: int) -> bool:
        if self._interval.steps is not None:
            return iteration % self._interval.steps == 0
        seconds = self._interval.seconds
        return seconds is not None and self._coordinator.from_chief(
            "the clock", time.monotonic() - self._since >= seconds
        )
