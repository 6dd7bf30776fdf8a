"""Times Keras's own `Model.fit`, on the model, data and devices of a setting."""

import dataclasses
import multiprocessing
import sys
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from stepkit.benchmarking.measuring.parts import replica_variable
from stepkit.benchmarking.measuring.timing import Ready, Timing, lead_in, peak_bytes, without_a_run
from stepkit.children.child import Report
from stepkit.children.setting import Setting
from stepkit.compat.functions import shadowed, unconverted
from stepkit.compat.numerics import computing_with
from stepkit.data.endless import endless
from stepkit.data.passes import Reading
from stepkit.data.sources import opening
from stepkit.data.sources.arrays import Arrays
from stepkit.data.sources.own_rows import OwnRows, loaded_dataset
from stepkit.distribute import devices
from stepkit.driver.startup.building import BuildSettings, build_step
from stepkit.training.resolving import resolve


class _Lap(NamedTuple):
    steps_per_second: float
    has_traced: bool


_Laps = Generator[float, _Lap, None]  # Asks for a lap of so many seconds, and is told how it went.


def time_fit(report: Report, setting: Setting, seconds: float, *, like: Ready) -> None:
    """Reports as `time_setting` does. `like` is what that has reported for the same setting."""
    multiprocessing.set_start_method(None, force=True)  # A PyDataset's workers start as in any other program.
    recipe = setting.recipe()
    parts, options = resolve(recipe), without_a_run(recipe.options)
    with computing_with(options.precision, deterministic=options.deterministic):
        # Unless a number is asked for, it has the threads that it would have without stepkit.
        strategy = devices.start(options.devices, options.threads, devices.thread_count())
        source, began = parts.make_data(), time.perf_counter()
        model = build_step(parts.make_step, strategy, BuildSettings(options.steps, options.seed), "graph").step
        watch = _Stopwatch(_turns(report, seconds, like, began), replica_variable(strategy, tf.int64))
        with shadowed(model, {"train_step": watch.counting(model.train_step)}):
            model.fit(**arguments_for(source, model, options.seed), epochs=sys.maxsize, verbose=0, callbacks=[watch])
    raise RuntimeError("It stopped before the last round.")


def arguments_for(source: Any, model: keras.Model, seed: int) -> dict[str, Any]:
    """The data as a user of `fit` would pass it. What Keras has no reader for becomes a generator."""
    whole = source
    if isinstance(source, opening.EachPass):
        source = source.make(seed, step=model) if opening.takes_the_step(source) else source.make(seed)
    if isinstance(source, OwnRows) and isinstance(source.batches, tf.data.Dataset):
        source = loaded_dataset(source, Reading())
    if isinstance(source, Arrays):
        return _as_arrays(source)
    is_of_a_library = type(source).__module__.startswith(("torch.", "grain."))
    if is_of_a_library or isinstance(source, tf.data.Dataset | keras.utils.PyDataset):
        return {"x": source}
    if opening.takes_the_step(whole):
        return {"x": endless(opening.EachPass(lambda seed: whole.make(seed, step=model)), seed)}
    return {"x": endless(whole, seed)}


def _as_arrays(source: Arrays) -> dict[str, Any]:
    rows = len(source) * source.batch_size
    arrays = tf.nest.map_structure(lambda each: each if each is None else each[:rows], source.arrays)
    parts = arrays if type(arrays) in (tuple, list) and len(arrays) <= 3 else [arrays]
    named = dict(zip(("x", "y", "sample_weight"), parts, strict=False))
    return {**named, "batch_size": source.batch_size, "shuffle": source.shuffle}


def _turns(report: Report, seconds: float, like: Ready, began: float) -> _Laps:
    yield 0.0
    compiled = time.perf_counter()
    lap = yield seconds
    own = dataclasses.replace(like, threads=devices.thread_count(), why_no_time_shares=None)
    report(dataclasses.replace(own, compile_seconds=compiled - began, warmup_seconds=time.perf_counter() - compiled))
    while True:
        if untimed := lead_in(seconds, lap.steps_per_second):
            yield untimed
        if not (lap := (yield seconds - untimed)).has_traced:
            report(Timing(lap.steps_per_second, *peak_bytes()))


class _Stopwatch(keras.callbacks.Callback):  # type: ignore[misc]
    """Cuts one long `fit` into laps. It hears of no batch's end, for which `fit` would wait for the logs."""

    def __init__(self, laps: _Laps, steps: tf.Variable) -> None:
        super().__init__()
        self._laps = laps
        self._steps = steps  # Counted in the graph, since a call may run several, and fewer at an epoch's end.
        self._begin(next(laps))

    def counting(self, train_step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @unconverted
        def counted(batch: Any) -> Any:
            self._has_traced |= not tf.executing_eagerly()
            self._steps.assign_add(1)
            return train_step(batch)

        return counted

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if time.perf_counter() - self._began >= self._seconds:
            tf.test.experimental.sync_devices()
            if steps := int(self._steps.numpy()) - self._steps_before:
                self._begin(self._laps.send(_Lap(steps / (time.perf_counter() - self._began), self._has_traced)))

    def _begin(self, seconds: float) -> None:
        self._seconds, self._steps_before, self._has_traced = seconds, int(self._steps.numpy()), False
        self._began = time.perf_counter()
