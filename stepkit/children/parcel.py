"""A recipe that exists only in this process, packed into a file for its children."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import keras

from stepkit.base.code_objects import names_in
from stepkit.base.errors import RunFailed, kind_of
from stepkit.base.options import Options, override
from stepkit.base.recipe import Recipe
from stepkit.children import pickling
from stepkit.children.reducers import Unreachable
from stepkit.distribute import devices

_KERAS_SETTINGS = ("floatx", "epsilon", "image_data_format", "dtype_policy")  # A cell may have set them.


@dataclass(frozen=True)
class Parcel:
    path: Path
    options: Options
    keras_settings: dict[str, Any]

    def load(self, changes: dict[str, Any]) -> Recipe:
        """The devices come first, since a tensor in the parcel would start TensorFlow without them."""
        options = override(self.options, **changes)
        strategy = devices.start(options.devices, options.threads)
        for name, value in self.keras_settings.items():
            getattr(keras.config, f"set_{name}")(value)
        with self.path.open("rb") as file:
            try:
                recipe = pickling.read(file)
            except Unreachable:
                raise
            except Exception as error:
                raise Unreachable(
                    f"A child process cannot rebuild what the recipe refers to ({type(error).__name__}: {error}). "
                    "Make that inside the recipe's step or data function."
                ) from error
        return dataclasses.replace(recipe, options=dataclasses.replace(options, devices=strategy))


def pack(recipe: Recipe, path: Path) -> Parcel:
    with path.open("wb") as file:
        pickler = pickling.Pickler(file)
        try:
            pickler.write(recipe)
        except Exception as error:
            raise _refusal(recipe, pickler.code, error) from error
    return Parcel(path, recipe.options, {name: getattr(keras.config, name)() for name in _KERAS_SETTINGS})


def _refusal(recipe: Recipe, code: list[Any], error: Exception) -> Exception:
    parts = ((f"The recipe's {field.name}", getattr(recipe, field.name)) for field in dataclasses.fields(recipe))
    for place, value in (*(each for one in reversed(code) for each in _referred_to_by(one)), *parts):
        if not isinstance(value, FunctionType | ModuleType | type) and not _can_be_pickled(value):
            cause = " ".join(str(getattr(error, "message", error)).split())[:200].rstrip(".")
            return Unreachable(
                f"{place} is {kind_of(value)} that cannot be sent to a child process ({cause}). Make it inside the "
                "recipe's step or data function, so that each process has its own."
            )
    return RunFailed(f"The recipe could not be written for a child process: {type(error).__name__}: {error}")


def _referred_to_by(code: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(code, type):
        attributes = ((name, value) for name, value in vars(code).items() if not name.startswith(("__", "_abc_")))
        yield from ((f"{code.__name__}.{name}", value) for name, value in attributes)
        return
    named = {name: code.__globals__[name] for name in names_in(code.__code__) if name in code.__globals__}
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not set yet.
            named[name] = cell.cell_contents
    named |= zip(code.__code__.co_varnames[: code.__code__.co_argcount][::-1], (code.__defaults__ or ())[::-1])  # noqa: B905
    yield from ((f"'{name}', which {code.__qualname__} uses,", value) for name, value in named.items())


def _can_be_pickled(value: Any) -> bool:
    with Path(os.devnull).open("wb") as nowhere, suppress(Exception):
        pickling.Pickler(nowhere).write(value)
        return True
    return False
