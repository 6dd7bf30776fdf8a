"""Optimizers that hand their work to others: `LossScaleOptimizer`, `MultiOptimizer`, or a user's own wrapper."""

from typing import Any

import keras


def with_inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """It, and all that it holds at any depth."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for each in value if isinstance(value, list | tuple) else [value]:
                if isinstance(each, keras.Optimizer) and not any(each is known for known in found):
                    found.append(each)
    return found


def updating_optimizers(optimizer: Any) -> list[keras.Optimizer]:
    """Those with the update rule and the learning rate, which Keras's two wrappers lack."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return list(inner.optimizers) if is_multi_optimizer(inner) else [inner]


def by_rate_name(name: str, optimizer: Any) -> dict[str, keras.Optimizer]:
    """Each updating optimizer under the name by which its rate is logged: `name`, or `name_0`, `name_1`..."""
    inner = updating_optimizers(optimizer)
    return {name: inner[0]} if len(inner) == 1 else {f"{name}_{index}": each for index, each in enumerate(inner)}


def is_multi_optimizer(optimizer: Any) -> bool:
    return isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))
