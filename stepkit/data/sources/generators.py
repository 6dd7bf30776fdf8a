"""The generators and counters that a source may move. Their states stand in for the batches that a resume skips."""

import base64
import ctypes
import json
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from stepkit.compat.global_rng import derive_seed
from stepkit.compat.in_tensorflow import tf_runtime
from stepkit.data.sources.attributes import around, counters_of, held_by

States = dict[str, Any]  # By the generator's name.

_MT19937_BYTES = 4 * 625  # Its words and its place among them.
_last_read: dict[str, Any] = {}


class _Access(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    seed: Callable[[int], object] | None = None
    identity: object = None  # Two sources know one generator by two names.


class Generators:
    """The global ones, and those in the attributes of a source, in its classes and at the top of their modules."""

    def __init__(self, source: Any) -> None:
        runs_code = type(source) not in (list, tuple)
        own = dict(_own(source)) if runs_code else {}
        self.own = frozenset(own)
        self._all = _GLOBAL | own if runs_code else {}

    def read(self, names: Iterable[str] | None = None) -> States:
        return {name: self._all[name].read() for name in (self._all if names is None else names)}

    def write(self, states: States) -> None:
        for name in states.keys() & self._all.keys():
            self._all[name].write(states[name])

    def identities(self, names: Iterable[str]) -> dict[object, str]:
        return {self._all[name].identity: name for name in self.own.intersection(names)}

    def are_those_of(self, source: Any) -> bool:
        """It may have replaced one. This is far quicker than to look for them all anew."""
        known = self.identities(self.own)
        return all(id(value) in known for path, value in held_by(source) if any(_in(path, value)))

    def seed(self, *source: int | str) -> None:
        for name, access in self._all.items():
            if access.seed is not None:
                access.seed(derive_seed(*source, name))


def changes(now: States, before: States) -> States:
    return {name: state for name, state in now.items() if _as_json(state) != _as_json(before.get(name))}


def packed(states: States) -> bytes:
    """One short line, since a checkpoint may hold one for each pass."""
    return _as_json(states).encode() if states else b""


def unpacked(line: bytes) -> States:
    def decoded(node: dict[str, Any]) -> Any:
        return np.frombuffer(base64.b64decode(node["base64"]), node["dtype"]) if "base64" in node else node

    return json.loads(line, object_hook=decoded) if line else {}


@dataclass(frozen=True)
class _Python:
    """The state of a `random.Random`. It is read for each batch, and becomes an array only if it is saved."""

    state: Any


def _as_json(value: Any) -> str:
    def encoded(leaf: Any) -> Any:
        if isinstance(leaf, _Python):
            return [leaf.state[0], np.array(leaf.state[1], np.uint32), leaf.state[2]]
        return {"dtype": leaf.dtype.str, "base64": base64.b64encode(leaf.tobytes()).decode()}

    return json.dumps(value, default=encoded)


def _of_python(get: Callable[[], Any]) -> _Access:
    def write(saved: Any) -> None:
        version, words, gauss = saved.state if isinstance(saved, _Python) else saved
        get().setstate((version, tuple(np.asarray(words).tolist()), gauss))

    return _Access(lambda: _Python(get().getstate()), write, lambda seed: get().seed(seed))


def _of_legacy_numpy(generator: Any) -> _Access:
    return _Access(lambda: generator.get_state(legacy=False), generator.set_state, generator.seed)


def _read_global_numpy() -> Any:
    """To read its state takes 50 microseconds, for each batch, and to see that it has not moved takes one."""
    bits = np.random.mtrand.get_bit_generator()
    words = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if type(bits) is np.random.MT19937 else None
    known_words, state = _last_read.get("numpy", (None, None))
    if words is None or words != known_words or state["has_gauss"]:
        _last_read["numpy"] = words, (state := np.random.get_state(legacy=False))
    return state


def _of_numpy(bits: np.random.BitGenerator) -> _Access:
    def write(state: Any) -> None:
        bits.state = state

    return _Access(lambda: bits.state, write, lambda seed: write(type(bits)(seed).state))


def _read_keras() -> Any:
    generator = tf_runtime.keras_generator()
    return None if generator is None else generator.state.numpy()


def _write_keras(state: Any) -> None:
    generator = None if state is None else keras.random.SeedGenerator(0)
    if generator is not None:
        generator.state.assign(state)
    tf_runtime.swap_keras_generator(generator)


def _of_counter(holder: Any, name: str) -> _Access:
    def read() -> Any:
        value = getattr(holder, name, None)
        return value if type(value) in (int, float) else None

    def write(value: Any) -> None:
        if value not in (None, read()):
            setattr(holder, name, value)

    return _Access(read, write, identity=(id(holder), name))


def _own(source: Any) -> Iterator[tuple[str, _Access]]:
    held = list(held_by(source))
    for path, value in (*held, *around(held)):
        yield from ((name, access._replace(identity=id(value))) for name, access in _in(path, value))
    for path, holder in held:
        yield from ((f"{path}.{name}", _of_counter(holder, name)) for name in counters_of(holder))


def _in(name: str, value: Any) -> Iterator[tuple[str, _Access]]:
    if isinstance(value, np.random.Generator):
        yield name, _of_numpy(value.bit_generator)
    elif isinstance(value, np.random.RandomState):
        yield name, _of_legacy_numpy(value)
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield name, _of_python(lambda: value)
    elif isinstance(value, keras.random.SeedGenerator | tf.random.Generator):
        yield name, _Access(value.state.numpy, value.state.assign)
    elif isinstance(value, keras.Layer) and not value.weights:  # It augments. A model's belong to the step.
        for index, variable in enumerate(value.variables):
            yield f"{name}.{index}", _Access(variable.numpy, variable.assign)


_GLOBAL = {
    "random": _of_python(lambda: random),
    "np.random": _of_legacy_numpy(np.random)._replace(read=_read_global_numpy),
    "tf.random": _of_python(lambda: tf_runtime.global_tensorflow_seed()[1]),
    "keras.random": _Access(_read_keras, _write_keras),
}
