"""Runs the steps since an anchor once more, through the run's own graphs, to find the first that goes wrong."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from stepkit.compat.in_tensorflow.tf_shuffles import with_shuffles_rewound
from stepkit.compat.in_tensorflow.tf_variables import read_to_host
from stepkit.data import resuming
from stepkit.data.batches import on_host
from stepkit.data.sharing import SharedGenerators
from stepkit.data.sources import opening
from stepkit.data.sources.arrays import ArraysPass
from stepkit.data.stream import Stream
from stepkit.driver.divergence.anchor import Anchor, CannotReplay
from stepkit.driver.job import Job
from stepkit.driver.saving.data_state import DATA
from stepkit.driver.saving.python_state import read_states, write_states
from stepkit.driver.startup.building import seeded
from stepkit.driver.startup.replay import resumed
from stepkit.driver.step_runner import StepRunner
from stepkit.driver.timing import CallSizer
from stepkit.report.displays.display import Activity
from stepkit.step.state.inventory import snapshot, snapshot_of

_LOOKS = 200  # In one round, at the steps under suspicion. If there are more, another round narrows them down.
_DATA_FIX = "build it inside the recipe's data function, and seed it (stepkit.EachPass gives a seed)"
STRAYS = (
    "a callback that acts between batches, state that the step does not hold, or a GPU without --deterministic "
    "makes a replay differ"
)


class Moment(NamedTuple):
    """Just before one step."""

    step: int  # Its number, from 1.
    batch: Any
    examples: np.ndarray | None  # Where its rows are in the `Arrays`.
    come_back: Callable[[], None]


class Replay:
    def __init__(self, job: Job, runner: StepRunner, anchor: Anchor) -> None:
        self.has_strayed = False  # Its sums have differed from those of the run.
        self._job, self._runner, self._anchor = job, runner, anchor
        self._plan = plan = runner.training
        self._end, self._own_stream, self._sizer = plan.done, plan.stream, CallSizer(plan)
        self._landmarks = dict(anchor.landmarks)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """The caller gets the step as the run left it."""
        plan, runner = self._plan, self._runner
        undo = snapshot_of(runner.inventory.distinct_variables(), read=read_to_host)
        states, totals = read_states(runner.stateful), plan.task.sums.totals
        try:
            yield
        finally:
            undo()
            write_states(runner.stateful, states)
            plan.task.sums.rewind(totals)
            plan.done, plan.stream = self._end, self._own_stream

    def first(self, has_happened: Callable[[], bool]) -> Moment | None:
        """Of the step after which that first holds, which it runs. None if it held before any."""
        # Weights mostly spoil the sums a step later, which ends the run after that call.
        plan, low, high = self._plan, [self._anchor.iteration, *self._landmarks][-3:][0], self._end
        while True:
            self._rewind()
            if has_happened():
                return None
            stride, moment, before = max(1, (high - low) // _LOOKS), None, plan.done
            while plan.done == before or not has_happened():
                if (before := plan.done) >= high:
                    raise CannotReplay(f"this time the steps went well; {STRAYS}")
                moment = self._moment() if before >= low and stride == 1 else None
                self._advance(low - before if before < low else stride)
            if moment is not None:
                return moment
            low, high = before, plan.done

    def onwards(self, moment: Moment) -> Iterator[Moment]:
        """That one, whose step has just run, and each after it. The caller may change the step in between."""
        while True:
            come_back = self._snapshot()
            yield moment
            come_back()
            if self._plan.done >= self._end:
                return
            moment = self.next_step()

    def next_step(self) -> Moment:
        moment = self._moment()
        self._advance(1)
        return moment

    def require_time(self) -> None:
        if request := self._job.interrupts.request():
            raise CannotReplay(f"it was cut short by {request.cause}")

    def _advance(self, limit: int) -> None:
        self.require_time()
        plan, first = self._plan, self._anchor.iteration
        landmark = next((step for step in self._landmarks if step > plan.done), self._end)
        with plan.stream.holding_back_its_fault():  # A batch that failed after the run's last is not its cause.
            self._sizer.advance(limit, landmark - plan.done)
        if plan.done < self._end:
            plan.stream.current.fault.raise_if_any()
        if (totals := self._landmarks.get(plan.done)) is not None:
            own = plan.task.sums.totals.numpy()[: len(totals)]
            self.has_strayed |= not np.array_equal(own, totals, equal_nan=True)
        if (display := self._job.reporter.display).wants_activity():
            display.activity(Activity("replaying", plan.done - first, self._end - first, self._sizer.steps_per_second))

    def _moment(self) -> Moment:
        current = self._plan.stream.upcoming()
        examples = current.next_examples() if isinstance(current, ArraysPass) else None
        return Moment(self._plan.done + 1, on_host(current.peek(), copy=True), examples, self._snapshot())

    def _snapshot(self) -> Callable[[], None]:
        runner, sums = self._runner, self._plan.task.sums
        undo, totals, states = snapshot(runner.inventory), sums.totals, read_states(runner.stateful)

        def come_back() -> None:
            undo()
            sums.rewind(totals)
            write_states(runner.stateful, states)

        return come_back

    def _rewind(self) -> None:
        self.require_time()
        anchor, plan = self._anchor, self._plan
        state = anchor.checkpoint.state.get(DATA) if anchor.checkpoint else None
        anchor.restore()
        plan.stream.release()
        stream = resumed(self._job, self._new_stream(), self._new_stream, anchor.position, state, anchor.iteration)
        plan.stream = stream
        self.require_time()
        if not resuming.is_at(stream, anchor.position):
            raise CannotReplay(f"the data does not give the same batches again; {_DATA_FIX}")
        SharedGenerators(anchor.position, state or {}).catch_up(stream)

    def _new_stream(self) -> Stream:
        own, seed = self._own_stream, self._job.options.seed
        own.put_back_source()
        source = seeded(functools.partial(with_shuffles_rewound, self._job.parts.make_data, seed), seed)
        own.put_back_source()  # To make it may change a ready-made source, as `fit` does with `on_epoch_end`.
        if opening.is_single_use(source) and opening.batches_of(source) is opening.batches_of(own.source):
            raise CannotReplay(f"the data is a generator or an iterator, which can be read only once; {_DATA_FIX}")
        stream = Stream(source, seed, own.reading, for_training=True)
        stream.step = own.step
        self._job.at_its_end.callback(stream.release)
        return stream
