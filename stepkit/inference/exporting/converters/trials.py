"""Made-up inputs for a model, and what Keras gives for them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from stepkit.compat.in_keras import keras_internals
from stepkit.compat.watching import watching_real_ops
from stepkit.inference.exporting.converters.endpoint import outputs_of
from stepkit.inference.exporting.converters.signatures import Signature
from stepkit.inference.exporting.keras_files import LOOKUPS
from stepkit.inference.exporting.refusal import NotExportable, gist

Named = dict[str, np.ndarray]

_ROWS = (3, 1)  # One trial for each, so that an open batch is seen to be open.
_SIZES = (32, 16, 8, 4, 2, 1, 64, 128, 224, 256)  # For any other open axis. A model may take only some.
_DRAWS = 200


@dataclass(frozen=True)
class Trial:
    inputs: Named
    outputs: list[Named]  # Of calls in a row: one, or many if the model draws random numbers.


def trials_of(layer: keras.Layer, signature: Signature) -> list[Trial]:
    trials, sizes = list[Trial](), list[int](_SIZES)
    for rows in _ROWS:
        size, trial = _first_that_runs(layer, signature, rows, sizes)
        sizes.sort(key=lambda each: each == size)  # The next trial takes another, if it can.
        trials.append(trial)
    return trials


def _first_that_runs(layer: keras.Layer, signature: Signature, rows: int, sizes: list[int]) -> tuple[int, Trial]:
    causes = []
    has_open_axes = any(None in spec.shape[1:].as_list() for spec in signature.inputs)
    for size, is_tame in itertools.product(sizes if has_open_axes else sizes[:1], (False, True)):
        try:
            trial = _trial(layer, signature, dict(_made_up(layer, signature, rows, size, is_tame=is_tame)))
        except NotExportable:
            raise
        except Exception as error:  # Whatever the user's layers raise.
            causes.append(gist(error))
            continue
        if _has_numbers(trial.outputs[0], everywhere=not is_tame):
            return size, trial
        causes.append("Its outputs are not finite.")
    raise NotExportable(
        f"It does not run on made-up inputs, so no file could be checked. {causes[0]} Give it a keras.Input with the "
        "shape and dtype that it takes, or use --format saved_model."
    )


def _trial(layer: keras.Layer, signature: Signature, inputs: Named) -> Trial:
    model, ops = functools.partial(outputs_of, layer, signature), set[str]()
    with watching_real_ops(lambda op, *_: ops.add(op)):
        first = _run(model, inputs)
    if not any("Random" in op or "Multinomial" in op for op in ops):
        return Trial(inputs, [first])
    traced = tf.function(model, autograph=False)
    return Trial(inputs, [first, *(_run(traced, inputs) for _ in range(_DRAWS - 1))])


def _run(model: Callable[[list[tf.Tensor]], dict[str, tf.Tensor]], inputs: Named) -> Named:
    return {name: np.asarray(each) for name, each in model(list(map(tf.constant, inputs.values()))).items()}


def _has_numbers(outputs: Named, *, everywhere: bool) -> bool:
    finite = [np.isfinite(each) for each in outputs.values() if each.dtype.kind == "f" and each.size]
    return all(each.all() if everywhere else each.any() for each in finite)


def _made_up(
    layer: keras.Layer, signature: Signature, rows: int, size: int, *, is_tame: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Tame ones are what nearly any model takes: floats from 0 to 1, and whole numbers that are 0 or 1."""
    rng, parts = np.random.default_rng(rows), keras_internals.sublayers(layer)
    ids = min((each.input_dim for each in parts if isinstance(each, keras.layers.Embedding)), default=256)
    words = [str(word) for each in parts if isinstance(each, LOOKUPS) for word in each.get_vocabulary(False)[:100]]
    of_ids = _inputs_of_embeddings(layer)
    for index, spec in enumerate(signature.inputs):
        shape = [known or (size if axis else rows) for axis, known in enumerate(spec.shape)]
        if spec.dtype == tf.string:
            values = rng.choice([*words, "unknown"], shape)
        elif spec.dtype.is_floating and index not in of_ids:
            values = rng.uniform(0 if is_tame else -1, 1, shape)
        else:
            values = rng.integers(0, 2 if is_tame or spec.dtype.is_bool else min(ids, spec.dtype.max), shape)
        yield spec.name, np.asarray(values).astype(spec.dtype.as_numpy_dtype)


def _inputs_of_embeddings(layer: keras.Layer) -> set[int]:
    """Their places. A `keras.Input` has floats by default, and those between -1 and 1 would all be the id 0."""
    embeddings = [each for each in keras_internals.sublayers(layer) if isinstance(each, keras.layers.Embedding)]
    fed = {id(getattr(each, "input", None)) for each in embeddings}
    return {index for index, each in enumerate(getattr(layer, "inputs", None) or ()) if id(each) in fed}
