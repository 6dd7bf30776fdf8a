"""The state of one Keras callback, for a checkpoint. Nothing is pickled."""

import enum
import logging
import os
import random
import types
from collections import deque
from pathlib import Path, PurePath
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks

from stepkit.base.errors import kind_of
from stepkit.base.events import is_stateful
from stepkit.base.log import logger
from stepkit.step.state.inventory import Inventory, backing, replica_parts
from stepkit.step.state.walk import VARIABLE_TYPES, walk
from stepkit.store.python_values import Unsavable, digest

_CSV_SIZE = "the file's size"
_HOLDERS = (
    *VARIABLE_TYPES,
    keras.Layer,
    keras.Metric,
    keras.Optimizer,
    keras.random.SeedGenerator,
    tf.random.Generator,
)
_STATELESS = (PurePath, enum.Enum, range, types.ModuleType, logging.Logger, tf.data.Dataset, keras.utils.PyDataset)
# What Keras's own callbacks set up again by themselves.
_REBUILT = {
    callbacks.Callback: "params _model",
    callbacks.CSVLogger: "append append_header keys writer csv_file",
    callbacks.ProgbarLogger: "progbar",
    callbacks.TensorBoard: "_writers _summary_module _prev_summary_state _batch_trace_context _is_tracing",
}


class CallbackState:
    """Holds only the attributes that have changed since training began, so that a new `patience` counts."""

    def __init__(self, callback: callbacks.Callback) -> None:
        self._callback = callback
        self._skipped = {
            name for kind, names in _REBUILT.items() if isinstance(callback, kind) for name in names.split()
        }
        if hasattr(callback, "monitor_op"):  # Keras flips the sign of min_delta as it chooses that.
            self._skipped |= {"monitor_op", "min_delta"}
        self._first: dict[str, str] = {}  # Digests.

    def begin_training(self, saved: dict[str, Any] | None, inventory: Inventory) -> None:
        self._inventory, callback = inventory, self._callback
        if saved is not None and _CSV_SIZE in saved and Path(callback.filename).is_file():
            os.truncate(callback.filename, min(saved[_CSV_SIZE], Path(callback.filename).stat().st_size))
            appends, callback.append = callback.append, True
            callback.on_train_begin({})
            callback.append = appends
        else:
            callback.on_train_begin({})
        self._first = {} if is_stateful(callback) else {name: mark for name, (_, mark) in self._savable().items()}

    def read(self) -> dict[str, Any]:
        callback = self._callback
        if is_stateful(callback):
            return {"own": self._own_state()}
        changed = {
            name: saved for name, (saved, mark) in self._savable(warns=True).items() if mark != self._first.get(name)
        }
        is_local_csv = isinstance(callback, callbacks.CSVLogger) and Path(callback.filename).is_file()
        return {"attributes": changed} | ({_CSV_SIZE: Path(callback.filename).stat().st_size} if is_local_csv else {})

    def write(self, state: dict[str, Any]) -> None:
        if state.get("own") and is_stateful(self._callback):
            self._callback.set_state(*state["own"])
        for name, (kind, content) in state.get("attributes", {}).items():
            self._first.pop(name, None)
            try:
                setattr(self._callback, name, self._decoded(kind, content, getattr(self._callback, name, None)))
            except (AttributeError, ValueError):
                self._warn(name, "is not there, or not as it was saved, when training begins")

    def _own_state(self) -> list[Any]:
        try:
            digest(state := self._callback.get_state())
        except Unsavable as why:
            self._warn("get_state()", f"cannot be saved, since {why}")
            return []
        return [state]

    def _savable(self, *, warns: bool = False) -> dict[str, tuple[Any, str]]:
        found = {}
        for name, value in vars(self._callback).items():
            try:
                if name not in self._skipped:
                    found[name] = (saved := self._encoded(value), digest(saved))
            except Unsavable:
                leaves = tf.nest.flatten(value) if isinstance(value, list | tuple) else [value]
                is_users = not type(self._callback).__module__.startswith("keras.")
                if warns and is_users and not all(callable(each) or isinstance(each, _STATELESS) for each in leaves):
                    self._warn(name, f"is {kind_of(value)}, which cannot be saved")
        return found

    def _encoded(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, set | deque):
            return type(value).__name__, [
                sorted(value, key=repr) if isinstance(value, set) else list(value),
                getattr(value, "maxlen", None),
            ]
        if isinstance(value, np.random.Generator):
            return "numpy generator", value.bit_generator.state
        if isinstance(value, np.random.RandomState):
            return "numpy state", value.get_state()
        if type(value) is random.Random:
            return "python generator", value.getstate()
        leaves = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if leaves and all(isinstance(each, _HOLDERS) for each in leaves):
            return "variables", [np.asarray(each.numpy()) for each in self._variables_in(value)]
        return "value", value

    def _decoded(self, kind: str, content: Any, present: Any) -> Any:
        match kind:
            case "value":
                return content
            case "set":
                return set(content[0])
            case "deque":
                return deque(*content)
            case "numpy generator":
                present.bit_generator.state = content
            case "numpy state":
                present.set_state(content)
            case "python generator":
                present.setstate(content)
            case "variables":
                for variable, value in zip(self._variables_in(present), content, strict=True):
                    for part in replica_parts(variable):
                        part.assign(value)
        return present

    def _variables_in(self, value: Any) -> list[tf.Variable]:
        """Apart from the step's, which are saved with it."""
        of_step = {id(each) for each in (*self._inventory.layers.values(), *self._inventory.variables.values())}
        of_step.add(id(self._inventory.record.step))
        held = () if id(value) in of_step else walk(value, lambda each: id(each) not in of_step)
        return [
            backing(each) for _, each in held if isinstance(each, VARIABLE_TYPES) and id(backing(each)) not in of_step
        ]

    def _warn(self, name: str, problem: str) -> None:
        logger.warning(
            f"{type(self._callback).__name__}.{name} {problem}, so a resume does not bring it back. If it matters, "
            "give the callback get_state() and set_state(state), with numbers, text and arrays."
        )
