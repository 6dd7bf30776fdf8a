"""Reads a step's Keras metrics, and leaves out those that the phase at hand does not update."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np

from stepkit.base.epoch import Values
from stepkit.base.errors import StepkitError, kind_of, printable
from stepkit.compat.functions import shadowed
from stepkit.step.state.walk import walk


class Metrics:
    def __init__(self, members: Callable[[], dict[str, keras.Metric]]) -> None:
        self._members = members
        self._updated: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes which metrics the step updates meanwhile: a count that stays at 0 shows no other sign."""
        with ExitStack() as stack:
            for name, metric in self._members().items():
                noting = functools.partial(self._note, name, metric.update_state)
                stack.enter_context(shadowed(metric, {"update_state": noting}))
            yield

    def read(self, returned: Values) -> Values:
        """Beside what the step has returned. The metric wins a name, since a step may also return its result."""
        values = dict(returned)
        for name, metric in self._members().items():
            # A mean of nothing would read as 0.
            counts_when_empty = name in self._updated and not isinstance(metric, keras.metrics.Mean)
            if counts_when_empty or any(np.any(variable.numpy()) for variable in metric.variables):
                values.update(flattened(name, metric.result()))
        return values

    def reset(self) -> None:
        for metric in self._members().values():
            if metric.variables:
                metric.reset_state()

    def _note(self, name: str, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._updated.add(name)
        return update(*args, **kwargs)


class Captions:
    """What some figures mean nothing without, such as the extractor of an FID. A metric gives it as its `caption`."""

    def __init__(self, step: Any, members: Mapping[str, keras.Metric]) -> None:
        names = {id(metric): name for name, metric in members.items()}
        metrics = (each for _, each in walk([members, step]) if isinstance(each, keras.Metric))
        self.texts = {
            names.get(id(each), each.name): str(each.caption or "") for each in metrics if hasattr(each, "caption")
        }

    def of(self, logged: Iterable[str]) -> list[str]:
        found = ((name, self.texts.get(name, self.texts.get(name.removeprefix("val_")))) for name in logged)
        return [printable(f"{name} {text}") for name, text in found if text]


def flattened(name: str, value: Any) -> Values:
    """One float for each entry of a dict or a vector."""
    if isinstance(value, Mapping):
        return {key: each for entry in value for key, each in flattened(f"{name}/{entry}", value[entry]).items()}
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    if array.dtype.kind in "OUSc":
        raise StepkitError(f"The metric '{name}' is {kind_of(value)}. Metrics are numbers, or arrays of them.")
    if array.size == 1:
        return {name: float(array.item())}
    return {"/".join([name, *map(str, index)]): float(array[index]) for index in np.ndindex(array.shape)}


def unflattened(values: Values) -> dict[str, Any]:
    """The entries of each vector or matrix joined into an array again."""
    joined: dict[str, Any] = dict(values)
    for name in [found[1] for key in values if (found := re.fullmatch(r"(.+?)(/0)+", key))]:
        keys = [key for key in values if re.fullmatch(rf"{re.escape(name)}(/\d+)+", key)]
        shape = [int(last) + 1 for last in keys[-1].removeprefix(f"{name}/").split("/")]
        if len(keys) == np.prod(shape) > 1:
            joined[name] = np.array([joined.pop(key) for key in keys], np.float32).reshape(shape)
    return joined
