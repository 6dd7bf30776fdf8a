"""What a run has settled about its micro-batches, and how `minimize` learns of it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError, shown
from stepkit.base.log import logger
from stepkit.base.typed.spans import is_count
from stepkit.distribute.replicas import replica_count, require_rows, row_count, working_apart


@dataclass
class Splitting:
    """One for a run, which keeps it in its checkpoints."""

    count: int | None = None  # What "auto" stands for. It is 1 until trials have settled it.
    devices: str | None = None  # That the trials ran on.
    trained: int = 0  # The parameters that were not frozen then.
    unrolls: bool = False  # A run from before format 4 does, since a loop may round otherwise.

    def __post_init__(self) -> None:
        self.is_trial = self.is_told = False
        self.asked_rows: set[int | None] = set()  # Of each share that "auto" was asked for. None is an open size.

    def resume(self, saved: dict[str, Any], iteration: int) -> None:
        if iteration:
            vars(self).update(saved or {"unrolls": True})


_current: ContextVar[Splitting | None] = ContextVar("splitting", default=None)


@contextmanager
def splitting_by(splitting: Splitting) -> Iterator[None]:
    """Holds in this thread, so enter it in each replica."""
    token = _current.set(splitting)
    try:
        with working_apart() if splitting.is_trial else nullcontext():
            yield
    finally:
        _current.reset(token)


def may_loop() -> bool:
    splitting = _current.get()
    return not (tf.executing_eagerly() or (splitting and splitting.unrolls))


def piece_count(batch: Any, micro_batches: Any) -> int:
    is_auto = isinstance(micro_batches, str) and micro_batches == "auto"
    if not (is_auto or is_count(micro_batches)):
        raise StepkitError(
            f"micro_batches is {shown(micro_batches)}. Give a Python whole number, 1 or more, or 'auto'."
        )
    if not is_auto and micro_batches == 1:
        return 1
    require_rows(batch, "into micro-batches")
    rows = rows if isinstance(rows := row_count(batch), int) else None
    count = _settled_count(rows) if is_auto else int(micro_batches)
    # Replicas must make the same reductions, so none of several may leave its empty pieces out.
    return count if rows is None or replica_count() > 1 else max(1, min(count, rows))


def _settled_count(rows: int | None) -> int:
    if (splitting := _current.get()) is None:
        return 1
    if not tf.executing_eagerly():
        splitting.asked_rows.add(rows)
    elif splitting.count is None:
        logger.warning(
            "An eager step gets no trials, so micro_batches='auto' is 1. If that does not fit, give a number."
        )
    return splitting.count or 1
