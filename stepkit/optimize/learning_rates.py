"""The learning rates of a step's optimizers."""

from typing import Any

import keras
import tensorflow as tf

from stepkit.base.epoch import Values
from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_keras.nested_optimizers import by_rate_name
from stepkit.optimize.loss_scale import scaling_values
from stepkit.step.record import StepRecord
from stepkit.step.state.inventory import Inventory, Owner


def optimizer_values(record: StepRecord) -> Values:
    """Each one's learning rate, and under float16 its loss scale and skipped steps."""
    values: Values = {}
    for name, optimizer in record.members("optimizers").items():
        for label, each in by_rate_name(name, optimizer).items():
            values[f"{label}_lr"] = float(tf.convert_to_tensor(each.learning_rate))
        values.update((f"{name}_{what}", value) for what, value in scaling_values(optimizer).items())
    return values


def rate_sources(inventory: Inventory) -> dict[str, tuple[Owner, Any]]:
    """The variable, schedule or function behind each learning rate, with the optimizer that it is restored with."""
    return {
        label: (key.owner, keras_internals.learning_rate_source(each))
        for key, outer in inventory.optimizers.items()
        for label, each in by_rate_name(key.owner.name, outer).items()
    }


def fixed_rates(inventory: Inventory) -> Values:
    """The learning rates that are numbers, not schedules."""
    sources = rate_sources(inventory).items()
    return {name: float(each.numpy()) for name, (_, each) in sources if isinstance(each, keras.Variable)}
