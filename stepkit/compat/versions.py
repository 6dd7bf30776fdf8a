"""What happens where TensorFlow or Keras lacks a private name: a speed-up turns off, and anything else is refused."""

import inspect
import re
import traceback
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger

NEWEST_TESTED = {tf: (2, 22), keras: (3, 16)}


class UnsupportedVersion(StepkitError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"stepkit cannot work with {_installed()}: {problem}. {_fix()}")
        self.problem = problem


def minor_version(module: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", module.__version__)[:2]))


def is_untested() -> bool:
    return any(minor_version(module) > newest for module, newest in NEWEST_TESTED.items())


@contextmanager
def needing_private_names() -> Iterator[None]:
    """Only for a name that this folder asks for. An error in the user's code stays as it is."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        is_ours = Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(Path(__file__).parent)
        if is_ours and (isinstance(error, ImportError) or _is_upstream(error.obj)):
            raise UnsupportedVersion(f"a private name is gone ({error})") from error
        raise


@contextmanager
def trying_speed_up(name: str) -> Iterator[None]:
    """Leaves the block where it needs a private name that is gone."""
    try:
        with needing_private_names():
            yield
    except UnsupportedVersion as error:
        logger.warning(f"Training goes on without {name}, since in {_installed()} {error.problem}. {_fix()}")


def has_other_settings(value: Any, known: Container[str]) -> bool:
    """Whether it was made with an argument that a replacement does not know, as a newer Keras may bring."""
    parameters = inspect.signature(type(value).__init__).parameters.values()
    others = (each for each in parameters if each.name not in known and each.default is not each.empty)
    return any(getattr(value, each.name, each.default) not in (each.default, {}) for each in others)


def _is_upstream(value: Any) -> bool:
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    homes = [value.__name__] if inspect.ismodule(value) else [each.__module__ for each in kinds]
    return any(each.startswith(("keras", "tensorflow")) for each in homes)


def _installed() -> str:
    return f"TensorFlow {tf.__version__} and Keras {keras.__version__}"


def _fix() -> str:
    caps = " ".join(f'"{module.__name__}<{major}.{minor + 1}"' for module, (major, minor) in NEWEST_TESTED.items())
    return f"Upgrade stepkit, or install versions that it is tested with: pip install {caps}"
