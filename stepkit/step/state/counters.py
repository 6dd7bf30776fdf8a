"""The Python numbers that a step changes as it is traced, so that a second trace can see what the first saw."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from typing import Any

import keras

from stepkit.step.state.walk import Path, walk


class Counters:
    def __init__(self, step: Any) -> None:
        self.first_values: dict[Path, float] = {}
        self._step = step
        self._seen: list[dict[Path, float]] = []  # By the trace that counts, of each variant in turn.
        self._variant: object = None
        self._script: list[dict[Path, float]] = []

    def start_anew(self) -> None:
        self.first_values, self._seen, self._variant = {}, [], None

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = self._numbers()
        yield
        changed = {path: before[path] for path, now in self._numbers().items() if before.get(path, now) != now}
        self.first_values = changed | self.first_values

    @contextmanager
    def undoing(self) -> Iterator[None]:
        before = self._numbers()
        try:
            yield
        finally:
            self._write({path: before[path] for path, now in self._numbers().items() if before.get(path, now) != now})

    def before_a_trace(self, variant: object) -> None:
        """TensorFlow traces a variant twice if it creates variables, and keeps the second."""
        index = len(self._seen) - (variant is self._variant)
        self._write(self._script[index] if index < len(self._script) else {})
        self._seen[index:], self._variant = [self._numbers()], variant

    @contextmanager
    def repeating(self, other: "Counters") -> Iterator[None]:
        """Meanwhile each trace sees what that of `other` saw. Afterwards the numbers are as they are now."""
        counted = other.first_values.keys()
        *self._script, now = (
            {path: each[path] for path in counted & each.keys()}
            for each in (*other._seen, self._numbers() if counted else {})
        )
        try:
            yield
        finally:
            self._script = []
            self._write(now)

    def _found(self) -> dict[Path, Any]:
        """Keras's own objects set some numbers as they are built."""
        return dict(walk(self._step, lambda each: not isinstance(each, keras.Layer | keras.Optimizer | keras.Metric)))

    def _numbers(self) -> dict[Path, float]:
        # NaN would seem to change each time.
        return {path: each for path, each in self._found().items() if type(each) in (int, float) and each == each}

    def _write(self, numbers: dict[Path, float]) -> None:
        found = self._found() if numbers else {}
        for path in numbers.keys() & found.keys():
            holder, name = found[path[:-1]], path[-1]
            if isinstance(holder, MutableMapping):
                holder.update({key: numbers[path] for key in holder if str(key) == name})
            elif isinstance(holder, list):
                holder[int(name)] = numbers[path]
            else:
                with suppress(AttributeError):  # A tuple, or a frozen dataclass, which the step has replaced whole.
                    setattr(holder, name, numbers[path])
