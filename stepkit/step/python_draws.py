"""Notices draws from Python's and NumPy's generators, which no checkpoint holds."""

import pickle
import random
import sys
from typing import Any

import numpy as np

from stepkit.step.state.walk import walk

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class PythonDraws:
    """Watches the two global generators, and those in the attributes of a step, its layers and its module."""

    def __init__(self, step: Any) -> None:
        module = getattr(sys.modules.get(type(step).__module__), "__dict__", {})
        held = {".".join(path): each for path, each in walk(step)} | module
        self._generators = {name: each for name, each in held.items() if isinstance(each, _GENERATORS)}
        self._states = self._read()

    def used(self) -> list[str]:
        """Those that have been drawn from since it was made."""
        return [name for name, state in self._read().items() if state != self._states[name]]

    def _read(self) -> dict[str, bytes]:
        states: dict[str, Any] = {
            "Python's random module": random.getstate(),
            "NumPy's np.random": np.random.get_state(),
        }
        states |= {f"the Python generator {name}": each for name, each in self._generators.items()}
        return {name: pickle.dumps(each) for name, each in states.items() if not isinstance(each, random.SystemRandom)}
