"""Sees the gradients that a step hands to its optimizers, summed over the replicas."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.compat.functions import shadowed, unconverted
from stepkit.compat.in_keras import keras_internals
from stepkit.step.state.inventory import Inventory, Key, backing


class Spy:
    """It is part of what is traced while it is `watching`. Unless it `applies` them, no optimizer does anything."""

    def __init__(self, inventory: Inventory, *, applies: bool) -> None:
        self.offered: set[int] = set()  # The ids of the variables that some optimizer is to train.
        self.applied: set[str] = set()  # The names of the optimizers that have run.
        self._gradients: dict[int, np.ndarray] = {}
        self._inventory = inventory
        self._applies = applies

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for key, optimizer in self._inventory.optimizers.items():
                stack.enter_context(shadowed(optimizer, {"apply": self._spying(key.owner.name, optimizer)}))
            yield

    def take_gradients(self) -> dict[Key, np.ndarray]:
        """Those since the last call."""
        found, self._gradients = self._gradients, {}
        return {key: found[id(each)] for key, each in self._inventory.variables.items() if id(each) in found}

    def _spying(self, name: str, optimizer: keras.Optimizer) -> Callable[..., Any]:
        keras_apply = optimizer.apply

        @unconverted
        def apply(grads: Any, trainable_variables: Any = None, **more: Any) -> Any:
            variables = (
                keras_internals.trained_variables(optimizer) if trainable_variables is None else trainable_variables
            )
            pairs = [(id(backing(variable)), each) for variable, each in zip(variables, grads, strict=True)]
            self.offered.update(identity for identity, _ in pairs)
            self._send_to_host(name, [(identity, each) for identity, each in pairs if each is not None])
            return keras_apply(grads, trainable_variables, **more) if self._applies else None

        return apply

    def _send_to_host(self, name: str, pairs: list[tuple[int, Any]]) -> None:
        def receive(replica: np.ndarray, *gradients: np.ndarray) -> None:
            self.applied.add(name)
            for (identity, _), gradient in zip(pairs, gradients, strict=True) if replica == 0 else ():
                self._gradients[identity] = self._gradients.get(identity, 0) + gradient.astype(np.float64)

        context = tf.distribute.get_replica_context()
        replica = 0 if context is None else context.replica_id_in_sync_group
        tf.numpy_function(receive, [replica, *(tf.convert_to_tensor(each) for _, each in pairs)], [])
