"""Every use of a private TensorFlow or Keras name. tests/test_upstream.py fails when one changes."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context

from stepkit.base.errors import StepkitError

# Otherwise AutoGraph puts a stack trace in front of the message.
StepkitError.ag_pass_through = True  # type: ignore[attr-defined]


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `function` use `if` and `for` on tensors, without converting stepkit's own code around it."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, conversion_ctx=enabled)(function)


def is_xla_compiled(function: Any) -> bool:
    return bool(function._jit_compile)


def runtime_has_started() -> bool:
    return context.context()._context_handle is not None


def swap_global_randomness(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """Exchanges TensorFlow's global seed, the source of its op seeds and Keras's global generator.

    `tf.random.set_seed` would also drop every cached kernel, restarting the random ops of traced graphs.
    """
    runtime = context.context()
    before = (runtime._seed, getattr(runtime, "_rng", None), swap_keras_generator(state[2]))
    runtime._seed, runtime._rng = state[:2]
    return before


def swap_keras_generator(generator: Any) -> Any:
    """Exchanges what `keras.random.*(seed=None)` draws from, in this thread."""
    before = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, generator)
    return before


def sublayers(layer: Any) -> list[Any]:
    """The layer and all layers inside it."""
    return layer._flatten_layers()


def own_variables(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def thawable_variables(layer: Any) -> list[Any]:
    """The variables that train once no layer is frozen."""
    return [variable for each in sublayers(layer) for variable in each._trainable_variables]


def is_layer_graph(layer: Any) -> bool:
    """Whether this is a Sequential or functional model, whose layers are no attributes."""
    return isinstance(layer, keras.Sequential | keras.Function)


@functools.cache
def bookkeeping_attributes() -> frozenset[str]:
    """The private attributes that Keras gives any model, as opposed to those that its author does."""
    source = keras.Input([1], name="probe")
    probes = (keras.Model(name="probe"), keras.Model(source, source, name="probe"))
    return frozenset(name for probe in probes for name in vars(probe) if name.startswith("_")) | {"_functional"}


def knows_variable(optimizer: Any, variable: Any) -> bool:
    return optimizer._var_key(variable) in optimizer._trainable_variables_indices


def learning_rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function that gives the learning rate."""
    return optimizer._learning_rate


def trained_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def moving_averages(optimizer: Any) -> list[tuple[Any, Any]]:
    """Each variable that a built optimizer with `use_ema` updates, with its average."""
    pairs = zip(trained_variables(optimizer), optimizer._model_variables_moving_average, strict=True)
    return [(variable, average) for variable, average in pairs if average is not None]


def dataset_is_endless(dataset: Any) -> bool:
    """Also sees through `filter`, `unbatch` and the like, after which the cardinality is unknown."""
    cardinality = dataset.cardinality()
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        return bool(cardinality == tf.data.INFINITE_CARDINALITY)
    inputs = dataset._inputs()
    can_cut = type(dataset).__name__ in ("_TakeDataset", "_TakeWhileDataset")
    return bool(inputs) and not can_cut and all(map(dataset_is_endless, inputs))


_added_losses = threading.local()
_keras_add_loss = keras.Layer.add_loss


@functools.wraps(_keras_add_loss)
def _add_loss(layer: Any, loss: Any) -> None:
    _keras_add_loss(layer, loss)
    terms = getattr(_added_losses, "terms", None)
    if terms is not None and not in_stateless_scope():  # That scope is Keras inferring shapes.
        terms.extend((layer, term) for term in tf.nest.flatten(loss))


@contextmanager
def collecting_added_losses() -> Iterator[list[tuple[Any, Any]]]:
    """Gathers each (layer, term) added in this thread: `layer.losses` only holds those of the last call."""
    # Left in place, since replicas enter and leave in their own threads, out of step with each other.
    keras.Layer.add_loss = _add_loss
    outer = getattr(_added_losses, "terms", None)
    _added_losses.terms = []
    try:
        yield _added_losses.terms
    finally:
        _added_losses.terms = outer
