"""A compiled Keras model as a step: its `train_step`, `test_step` and `predict_step`, with the logs of `fit`."""

import random
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.epoch import Values
from stepkit.base.errors import StepkitError
from stepkit.compat.functions import unconverted
from stepkit.compat.in_keras import keras_internals, keras_training
from stepkit.distribute.replicas import replica_count, row_count, sum_over_replicas
from stepkit.step.logs.metrics import Metrics, flattened, unflattened
from stepkit.step.logs.sums import Last
from stepkit.step.state.walk import is_container, walk


def is_keras_model(value: Any) -> bool:
    """Of any generation of Keras. One that has `optimizers` is a plain step, which merely inherits from a model."""
    return not hasattr(value, "optimizers") and (isinstance(value, keras.Model) or keras_training.is_of_keras_2(value))


def require_trainable_model(model: Any) -> None:
    if keras.backend.backend() != "tensorflow":
        raise StepkitError(
            f"Keras runs on {keras.backend.backend()}, and stepkit on TensorFlow. Set KERAS_BACKEND=tensorflow before "
            "Keras is imported."
        )
    if keras_training.is_of_keras_2(model):
        raise StepkitError(
            f"{type(model).__name__} is a tf_keras (Keras 2) model, and stepkit takes Keras 3. Build it with "
            "`import keras`, and unset TF_USE_LEGACY_KERAS."
        )
    if not model.compiled:
        raise StepkitError(
            f"The model '{model.name}' is not compiled. Call model.compile(optimizer=..., loss=...) first. A compile "
            "method of your own must call super().compile()."
        )


class ModelStep:
    """Has what a plain step has. `python_rng` is the state of `random` from which an unbuilt model is to draw."""

    def __init__(self, model: keras.Model, python_rng: Any = None) -> None:
        require_trainable_model(model)
        self.model = model
        self.python_rng = python_rng
        self.first_rows: dict[str, int] = {}  # Of each task's first batch, where logs are to equal those of `fit`.
        self._has_run = False
        self._is_callable = _overrides(model, "call")
        self.evaluate = self._evaluate if self._is_callable or _overrides(model, "test_step") else None
        self.predict = self._predict if self._is_callable or _overrides(model, "predict_step") else None
        self.samples, self.start_epoch = (_own_method(model, name) for name in ("samples", "start_epoch"))

    @property
    def models(self) -> dict[str, keras.Layer]:
        """Its parts by attribute name, and the whole as `model` if that can be called."""
        parts = self._attributes(keras.Layer)
        return {"whole_model" if "model" in parts else "model": self.model, **parts} if self._is_callable else parts

    @property
    def optimizers(self) -> dict[str, keras.Optimizer]:
        found = self._attributes(keras.Optimizer)
        if (
            len(found) > 1
            and _overrides(self.model, "compile")
            and type(self.model.optimizer) is keras.optimizers.RMSprop
        ):
            found.pop("optimizer", None)  # What a bare super().compile() makes. It is saved all the same.
        return found

    @property
    def metrics(self) -> dict[str, keras.Metric]:
        """The inventory finds the others through the model's attributes."""
        compiled = {"compiled": self.model, **self._attributes(keras.Model)}.items()
        return {
            f"{at}.{name}": each for at, one in compiled for name, each in keras_training.compiled_metrics(one).items()
        }

    @unconverted
    def train(self, batch: Any) -> dict[str, Last]:
        with _weighing_shares(batch), self._weighing_outputs("train", batch), self._building():
            return _last_values(self.model, self.model.train_step(batch), _known_rows(batch))

    @unconverted
    def _evaluate(self, batch: Any) -> dict[str, Last]:
        with self._weighing_outputs("evaluate", batch):
            return _last_values(self.model, self.model.test_step(batch), _known_rows(batch))

    @unconverted
    def _predict(self, batch: Any) -> Any:
        return self.model.predict_step(batch)

    def _weighing_outputs(self, task: str, batch: Any) -> AbstractContextManager[None]:
        """`fit` knows at most its first batch size, so in each output's loss any other counts as one example."""
        weight = rows = row_count(batch)
        if task in self.first_rows and replica_count() == 1 and not self.model.run_eagerly:
            is_exact = tf.equal(rows, self.first_rows[task]) & keras_training.traces_first_batch_exactly(self.model)
            weight = tf.where(is_exact, rows, 1)
        return keras_training.weighing_output_losses(self.model, weight)

    @contextmanager
    def _building(self) -> Iterator[None]:
        """The first weights then are those that `Model.fit` would have drawn."""
        if self._has_run or self.python_rng is None:
            yield
            return
        self._has_run, outer = True, random.getstate()
        random.setstate(self.python_rng)
        try:
            yield
        finally:
            self.python_rng = random.getstate()
            random.setstate(outer)

    def _attributes(self, kind: type) -> dict[str, Any]:
        bookkeeping = keras_internals.bookkeeping_attributes()
        own = {name: value for name, value in vars(self.model).items() if name not in bookkeeping}
        held = walk(
            {name: value for name, value in own.items() if not keras_internals.is_tracking_attribute(name)},
            is_container,
        )
        return {".".join(path): each for path, each in held if isinstance(each, kind) and each is not self.model}


class ModelMetrics(Metrics):
    """As in `fit`: the model's metrics if the step returns just their names, and else what the last step returned."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(dict)
        self._model = model

    def read(self, returned: Values) -> Values:
        results = self._model.get_metrics_result() if returned else {}
        if results.keys() != unflattened(returned).keys():
            return returned
        return {key: each for name, result in results.items() for key, each in flattened(name, result).items()}

    def reset(self) -> None:
        self._model.reset_metrics()


def _weighing_shares(batch: Any) -> AbstractContextManager[None]:
    if replica_count() == 1:
        return nullcontext()
    rows = tf.cast(row_count(batch), tf.float32)
    return keras_training.scaling_losses_by(tf.math.divide_no_nan(rows, sum_over_replicas(rows)))


def _last_values(model: keras.Model, logs: Any, rows: int | None) -> dict[str, Last]:
    """A value with one entry an example counts as its mean, since a short batch has fewer."""
    found: dict[str, Last] = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        if isinstance(value, Mapping):
            found |= _last_values(model, value, rows)
        elif value is not None:
            tensor = tf.cast(keras.ops.convert_to_tensor(value), tf.float64)
            if (tensor.shape.num_elements() or 1) == 1 or (
                tensor.shape[0] == rows and name not in model.get_metrics_result()
            ):
                found[name] = Last(tf.reduce_mean(tensor))
            else:
                found |= {"/".join([name, *map(str, at)]): Last(tensor[at]) for at in np.ndindex(*tensor.shape)}
    return found


def _known_rows(batch: Any) -> int | None:
    return rows if isinstance(rows := row_count(batch), int) else None


def _overrides(model: keras.Model, name: str) -> bool:
    return name in vars(model) or getattr(type(model), name) is not getattr(keras.Model, name)


def _own_method(model: keras.Model, name: str) -> Any:
    return getattr(model, name) if callable(getattr(type(model), name, None)) else None
