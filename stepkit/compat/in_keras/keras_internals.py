"""Private names of Keras's layers and optimizers."""

import functools
from typing import Any

import keras
import tensorflow as tf

_TRACKING_PREFIXES = (
    "_self_name_based_restores",
    "_self_saveable_object_factories",
    "_self_setattr_tracking",
    "_self_tracked_trackables",
    "_self_unconditional_",
    "_self_update_uid",
)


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
    probes = (keras.Model(name="probe"), keras.Model(source, keras.layers.Identity(name="same")(source), name="probe"))
    return frozenset(name for probe in probes for name in vars(probe) if name.startswith("_")) | {"_functional"}


def knows_variable(optimizer: Any, variable: Any) -> bool:
    return optimizer._var_key(variable) in _knowing(optimizer)._trainable_variables_indices


def learning_rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function that gives the learning rate."""
    return optimizer._learning_rate


def trained_variables(optimizer: Any) -> list[Any]:
    return list(_knowing(optimizer)._trainable_variables)


def _knowing(optimizer: Any) -> Any:
    """The `LossScaleOptimizer` of an older Keras keeps no list of its variables."""
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_wrapper and not optimizer._trainable_variables else optimizer


def slots_of(optimizer: Any, variable: Any) -> list[tf.Variable]:
    """Adam's two moments, or SGD's momentum."""
    is_sgd = isinstance(optimizer, keras.optimizers.SGD)
    slots = [optimizer.momentums] if is_sgd else [optimizer._momentums, optimizer._velocities]
    return [each[optimizer._get_variable_index(variable)].value for each in slots]


def moving_averages(optimizer: Any) -> list[tuple[Any, Any]]:
    """Each variable that a built optimizer with `use_ema` updates, with its average."""
    pairs = zip(trained_variables(optimizer), optimizer._model_variables_moving_average, strict=True)
    return [(variable, average) for variable, average in pairs if average is not None]


def is_tracking_attribute(name: str) -> bool:
    """Of TensorFlow's own bookkeeping on any trackable object. KerasHub's `_self_attention_layer` is none."""
    return name.startswith(_TRACKING_PREFIXES)
