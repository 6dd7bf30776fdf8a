"""Finds out, by calling them, which of a step's methods draws samples."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError, first_line
from stepkit.base.log import logger
from stepkit.data.specs import blank_batch
from stepkit.data.stream import Stream
from stepkit.inference.prediction_files import Named
from stepkit.inference.running import in_order
from stepkit.inference.sampling.drawing import Drawer, are_alike
from stepkit.inference.sampling.pictures import is_picture
from stepkit.step.origin import kept_with

_ROWS = 64  # Of a batch whose size the run left open.


@dataclass(frozen=True)
class Inputs:
    """The batches for a `predict` that reads them. Both are asked only if needed, since they may load much."""

    make: Callable[[], Any]
    are_chosen: Callable[[], bool]  # For this draw, so that `samples()`, which cannot see them, will not do.
    are_given: bool = False  # By the caller, so that nothing else will do.


@dataclass(frozen=True)
class Source:
    method: str
    trial: Named  # It shows what the blocks are like.
    blocks: Iterator[Named]
    draws: bool
    is_collapsed: bool = False  # It draws, but gives the same rows all the same.


def find_source(drawer: Drawer, inputs: Inputs | None, method: str | None, cleanup: ExitStack) -> Source:
    record = drawer.record
    uses_samples = method != "predict" and record.samples is not None
    uses_predict = method != "samples" and _has_predict(drawer, is_needed=not uses_samples)
    if not (uses_samples or uses_predict):
        raise _draws_nothing(f"{record.name} has no {method or 'samples or predict'} method.")
    if uses_predict and inputs is not None and inputs.are_given:
        return _from_data(drawer, inputs.make(), cleanup)
    failures: list[Exception] = []
    if uses_predict and (source := _from_blanks(drawer, failures)):
        return source
    from_samples = _from_samples(drawer) if uses_samples else None
    samples_draw = from_samples is not None and from_samples.draws
    if uses_predict and inputs is not None and (not samples_draw or inputs.are_chosen()):
        source = _from_data(drawer, inputs.make(), cleanup)
        samples_vary = from_samples is not None and samples_draw and not from_samples.is_collapsed
        if (source.draws and not (source.is_collapsed and samples_vary)) or method == "predict":
            return source
    cause = failures and f"{type(failures[0]).__name__}: {first_line(failures[0])}"
    failure = f"{record.name}.predict fails on a batch of zeros ({cause})" if cause else None
    if from_samples is not None:
        if failure:
            logger.info(f"{failure}, so samples() draws.")
        return from_samples
    if inputs is None:
        cause = failure or f"{record.name}.predict draws nothing, or reads what its batch holds"
        fix = "Pass data= with batches for it, or give the folder of the run in place of the step."
        raise StepkitError(f"{cause}. {fix}") from next(iter(failures), None)
    raise _draws_nothing(f"{record.name}.predict draws nothing: for what it makes of some data, use predict.")


def batches_of(data: Any, step: Any, seed: int, cleanup: ExitStack) -> Iterator[Any]:
    """Pass after pass."""
    stream = Stream(in_order(data), seed, for_training=False)
    stream.step = step
    cleanup.callback(stream.release)
    while True:
        current = stream.upcoming()
        yield current.peek()
        stream.moved(current.skip(1))


def _has_predict(drawer: Drawer, *, is_needed: bool) -> bool:
    """One that takes other arguments than a batch is an error only if nothing else can draw."""
    with suppress(*[] if is_needed else [StepkitError]):
        return drawer.record.method("predict") is not None
    return False


def _from_samples(drawer: Drawer) -> Source:
    trial, first = drawer.trial("samples"), drawer.block(0, "samples")
    fixed = {name for name, rows in trial.items() if are_alike(rows, first.get(name))}
    is_collapsed = fixed == trial.keys()
    if is_collapsed and not drawer.has_drawn:
        return Source("samples", trial, iter([first]), draws=False)
    left_out = {name for name in fixed if not is_collapsed and is_picture(trial[name], is_promised=True)}
    for name in sorted(left_out):
        logger.info(f"'{name}' is left out, since samples() returns the same pictures for it each time.")

    def drawn(block: Named) -> Named:
        return {name: rows for name, rows in block.items() if name not in left_out}

    blocks = itertools.chain([first], (drawer.block(number, "samples") for number in itertools.count(1)))
    return Source("samples", drawn(trial), map(drawn, blocks), draws=True, is_collapsed=is_collapsed)


def _from_data(drawer: Drawer, data: Any, cleanup: ExitStack) -> Source:
    return _from_batches(drawer, batches_of(data, drawer.record.step, drawer.seed, cleanup))


def _from_batches(drawer: Drawer, batches: Iterator[Any]) -> Source:
    batch = next(batches)
    trial, first = drawer.trial("predict", batch), drawer.block(0, "predict", batch)
    rest = (drawer.block(number, "predict", each) for number, each in enumerate(batches, 1))
    varies = not _are_all_alike(trial, first)
    is_collapsed = drawer.has_drawn and not varies
    return Source("predict", trial, itertools.chain([first], rest), varies or is_collapsed, is_collapsed)


def _from_blanks(drawer: Drawer, failures: list[Exception]) -> Source | None:
    """For a `predict` that draws, and gives the same for zeros as for other values."""
    for spec in (each.known[0] for each in reversed(kept_with(drawer.record.step).shapes) if each.known):
        if not all(leaf is None or isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(spec)):
            continue
        blank = blank_batch(tf.nest.map_structure(_with_rows, spec))
        try:
            source = _from_batches(drawer, itertools.repeat(blank))
            if source.draws and _are_all_alike(source.trial, drawer.trial("predict", _filled(blank))):
                return source
        except tf.errors.ResourceExhaustedError:
            raise
        except Exception as error:  # It may need true data. If that is not the cause, it raises there again.
            failures.append(error)
    return None


def _with_rows(leaf: Any) -> Any:
    is_open = leaf is not None and leaf.shape.rank and leaf.shape[0] is None
    return tf.TensorSpec([_ROWS, *leaf.shape[1:]], leaf.dtype) if is_open else leaf


def _filled(blank: Any) -> Any:
    """With values that are valid as pixels, labels, ids and masks alike."""
    rng = np.random.default_rng(0)

    def fill(zeros: tf.Tensor) -> tf.Tensor:
        if zeros.dtype == tf.string:
            return tf.fill(zeros.shape, "1")
        values = np.array(rng.random(zeros.shape) * (256 if zeros.dtype == tf.uint8 else 2))
        values.flat[:1] = 1
        return tf.cast(np.floor(values) if zeros.dtype.is_bool else values, zeros.dtype)

    return tf.nest.map_structure(lambda leaf: None if leaf is None else fill(leaf), blank)


def _are_all_alike(first: Named, second: Named) -> bool:
    return all(are_alike(rows, second.get(name)) for name, rows in first.items())


def _draws_nothing(cause: str) -> StepkitError:
    return StepkitError(
        f"{cause} For samples, add `def samples(self)` or `def predict(self, batch)`, which draws from self.rng. "
        "A stored run takes the new code with --recipe FILE."
    )
