"""Keeps the traces of `evaluate` and `predict` with their step, for as long as a new trace would be the same."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from stepkit.compat.functions import unconverted
from stepkit.compat.numerics import precision
from stepkit.distribute.replicas import spans_workers
from stepkit.inference.surroundings import surroundings_of
from stepkit.plans.kept import Traces
from stepkit.plans.tracing.task import Task
from stepkit.step.origin import kept_with, origin_of
from stepkit.step.state.settings import Settings
from stepkit.step.state.walk import PLAIN_TYPES

_MOST_BYTES = 2**26  # A larger array in a global is data, perhaps mapped from a disk, and no constant of a graph.


class _Circumstances:
    """All that a graph would freeze, at one moment."""

    def __init__(self, step: Any, strategy: tf.distribute.Strategy) -> None:
        self.settings, self.surroundings = Settings(step), Settings(surroundings_of(step), _MOST_BYTES)
        self.process = (strategy, precision(), keras.config.floatx(), threading.get_ident())


class _Shelf:
    def __init__(self, circumstances: _Circumstances) -> None:
        self.traces: dict[str, Traces] = {}
        self._circumstances = circumstances
        self._written: set[str] = set()  # Numbers and texts that the step's own code keeps outside it, as a tally.

    def holds_under(self, now: _Circumstances) -> bool:
        then = self._circumstances
        if now.process != then.process or now.settings.differ_from(then.settings):
            return False
        return set(map(_without_index, now.surroundings.changed_since(then.surroundings))) <= self._written

    def note_tracing(self, before: _Circumstances, after: _Circumstances) -> None:
        """What a trace has itself built or assigned is no reason for another."""
        changed = after.surroundings.changed_since(before.surroundings)
        self._written |= {_without_index(path) for path, value in changed.items() if isinstance(value, PLAIN_TYPES)}
        self._circumstances = after


@contextmanager
def traces_of(
    step: Any, name: str, strategy: tf.distribute.Strategy, make_task: Callable[[], Task]
) -> Iterator[Traces]:
    """They are off the shelf meanwhile, so no two calls share them, and a call that fails leaves none behind."""
    if origin_of(step).is_eager:
        _is_true_anywhere(True, strategy)
        yield Traces(make_task())
        return
    kept, before = kept_with(step), _Circumstances(step, strategy)
    if kept.traces is None or not kept.traces.holds_under(before):
        kept.traces = _Shelf(before)
    shelf = kept.traces
    traces = shelf.traces.pop(name, None)
    if _is_true_anywhere(traces is None, strategy):
        traces = Traces(make_task())
    known = len(traces)
    yield traces
    if len(traces) > known:
        shelf.note_tracing(before, _Circumstances(step, strategy))
    if traces.is_worth_keeping:
        shelf.traces[name] = traces


def _without_index(path: str) -> str:
    """A list that the step appends to counts as one."""
    return re.sub(r"\.\d+$", "", path)


def _is_true_anywhere(flag: bool, strategy: tf.distribute.Strategy) -> bool:
    """All workers make a task or none does, since its variables are broadcast.

    That would wait without end for a lost worker, so they meet here first, in an op that `peer_timeout` limits.
    """
    if not spans_workers(strategy):
        return flag
    return bool(strategy.reduce("SUM", strategy.run(unconverted(lambda: tf.constant(float(flag)))), axis=None))
