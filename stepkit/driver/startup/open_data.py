"""Makes the streams of a job, brings them to their saved places, and checks them."""

import functools
from typing import Any

from stepkit.compat.in_tensorflow.tf_shuffles import with_shuffles_rewound
from stepkit.data import resuming
from stepkit.data.leaks import warn_of_leaky_split
from stepkit.data.passes import Reading
from stepkit.data.sharing import SharedGenerators
from stepkit.data.stream import Position, Stream
from stepkit.distribute.replicas import local_replicas
from stepkit.driver.epoch.evaluation import EVAL_STEPS_FIX
from stepkit.driver.job import Job
from stepkit.driver.progress import Progress
from stepkit.driver.saving.data_state import DATA, EVAL_DATA
from stepkit.driver.startup.building import seeded
from stepkit.driver.startup.replay import resumed, resumed_evaluations
from stepkit.driver.startup.same_job import require_same_data
from stepkit.driver.step_runner import StepRunner
from stepkit.report.displays.kernel import is_notebook


class Data:
    """Each stream is placed before the step is built, unless it reads the model: then after the step is restored."""

    def __init__(self, job: Job, progress: Progress, position: Position, states: dict[str, Any]) -> None:
        self._job, self._progress, self._position = job, progress, position
        self._states = {name: states[name] for name in (DATA, EVAL_DATA) if name in states}
        self._shared = SharedGenerators(position, states.get(DATA, {}))
        self._step: Any = None
        self.training = self._stream(for_training=True)
        self._put_back_source = resuming.snapshot_of_source(self.training)
        self.evaluation: Stream | None = None
        steps = [self._begin_training, self._begin_evaluation]
        for step in reversed(steps) if self._shared.are_saved else steps:
            step()
        warn_of_leaky_split(self.training, self.evaluation)

    def place_the_rest(self, runner: StepRunner) -> None:
        self._step = runner.record.step
        if self.training.reads_the_model:
            self._place_training()
            runner.training.stream = self.training
        self.training.put_back_source = self._put_back_source
        if runner.evaluation is not None and runner.evaluation.stream.reads_the_model:
            runner.evaluation.stream = self._place_evaluation(runner.evaluation.stream)
        if self._progress.epoch_steps or self.training.reads_the_model:
            self.catch_up()  # Within an epoch, the draws of start_epoch are among those that were saved.

    def catch_up(self) -> None:
        self._shared.catch_up(self.training)

    def _begin_training(self) -> None:
        if not self.training.reads_the_model:
            self._place_training()

    def _begin_evaluation(self) -> None:
        if self._job.parts.make_eval_data is None or (source := self._source(for_training=False)) is False:
            return
        self.evaluation = data = self._stream_of(source, for_training=False)
        if data.reads_the_model:
            return
        if self._shared.are_saved:
            self._shared.place_aside(data, self._place_evaluation)
        else:
            self._place_evaluation(data)

    def _place_training(self) -> None:
        job, progress, options = self._job, self._progress, self._job.options
        if progress.iteration and not progress.is_over(options):
            remake, state = functools.partial(self._stream, for_training=True, again=True), self._states.pop(DATA, None)
            self.training = data = resumed(job, self.training, remake, self._position, state, progress.iteration)
            self._shared.warn_of_any_in_both(data)
            # A source that failed could not tell whether the batch before was its last.
            if options.steps_per_epoch is None and self._position.fingerprint is None and data.current.ended:
                progress.epoch_is_trained = progress.epoch_steps > 0 and resuming.is_at(data, self._position)
            resuming.find_a_batch(data, state or {})
        if self.training.opened is None:
            self.training.open(0)
        require_same_data(job.coordinator, self.training)
        if options.steps_per_epoch is None and options.steps is None and options.epochs != 0:
            self.training.require_an_end("Set steps_per_epoch, or steps for the whole run.")

    def _place_evaluation(self, data: Stream) -> Stream:
        job = self._job
        if not self._progress.is_over(job.options):
            remake = functools.partial(self._stream, for_training=False, again=True)
            data = resumed_evaluations(job, data, remake, self._progress, self._states.get(EVAL_DATA, {}))
        if not data.reads_the_model:
            require_same_data(job.coordinator, data)
        self.evaluation = data
        return data

    def _stream(self, *, for_training: bool, again: bool = False) -> Stream:
        return self._stream_of(self._source(for_training=for_training, again=again), for_training=for_training)

    def _source(self, *, for_training: bool, again: bool = False) -> Any:
        job, options = self._job, self._job.options
        make = job.parts.make_data if for_training else job.parts.make_eval_data
        assert make is not None
        if again or is_notebook():  # A dataset outlives its cell, and the next start must read it as this one does.
            make = functools.partial(with_shuffles_rewound, make, options.seed)
        return seeded(make, options.seed)

    def _stream_of(self, source: Any, *, for_training: bool) -> Stream:
        job, options = self._job, self._job.options
        reading = Reading(local_replicas(job.strategy), options.prefetch, job.is_saved)
        stream = Stream(source, options.seed, reading, for_training=for_training)
        stream.step = self._step
        job.at_its_end.callback(stream.release)
        if not for_training and options.eval_steps is None:
            stream.require_an_end(EVAL_STEPS_FIX)
        return stream
