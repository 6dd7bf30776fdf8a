"""Puts the weights of a `.keras` or `.weights.h5` file into one model. No code in the file is run."""

import tempfile
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import h5py
import keras

from stepkit.base.errors import StepkitError, listing
from stepkit.base.selection import Selection
from stepkit.step.state.inventory import Inventory, Key, Owner
from stepkit.step.state.outside_state import read_tables, write_tables
from stepkit.step.state.walk import walk

SUFFIXES = (".keras", ".weights.h5")

_FIX = "Build the model as it was saved, or choose another one with --restore NAME."


class KerasFileRestore:
    """Works in stages, like `Restore`."""

    def __init__(self, path: Path, inventory: Inventory, selection: Selection, *, where: str) -> None:
        self.where = where
        self._path = path
        models = inventory.record.members("models")
        chosen = list(selection.names or ([] if selection.groups == {"optimizers"} else models))
        if len(chosen) != 1 or not isinstance(models.get(chosen[0]), keras.Model):
            held = [name for name, model in models.items() if isinstance(model, keras.Model)]
            raise StepkitError(
                f"{where} holds the weights of one Keras model. Name the model that takes them with --restore. "
                f"The step has: {listing(held)}."
            )
        self._name, self._model = chosen[0], models[chosen[0]]
        self._is_loaded = False

    def apply(self) -> bool:
        if self._is_loaded or not self._model.built:
            return False
        try:
            self._compare(_weight_shapes(self._path))
            self._take_tables()
            self._model.load_weights(self._path)
        except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise StepkitError(
                f"{self.where} cannot be read as the weights of '{self._name}': {error}. "
                "Give a file from model.save or model.save_weights of Keras 3."
            ) from None
        self._is_loaded = True
        return True

    def is_complete(self) -> bool:
        return self._is_loaded

    def finish(self) -> set[Owner]:
        if not self._is_loaded:
            raise StepkitError(f"'{self._name}' is not built, so it cannot take {self.where}. Build it in __init__.")
        return {Owner("models", self._name)}

    def _take_tables(self) -> None:
        """Vocabularies are no weights, so Keras would keep those of the model."""
        layers = self._layers_of(self._model)
        if not (own := read_tables(layers)):
            return
        saved = {}
        if self._path.suffix == ".keras":
            with suppress(TypeError, ValueError, ImportError):  # It has a class or a lambda that Keras refuses.
                saved = read_tables(self._layers_of(keras.saving.load_model(self._path, compile=False)))
        if missing := [key for key in own if key not in saved]:
            raise StepkitError(
                f"{missing[0]} is a vocabulary or a list of boundaries, which cannot be read from {self.where}. "
                "If you know that it is the same, call load_weights in the step's __init__ instead."
            )
        write_tables(layers, saved)

    def _layers_of(self, model: keras.Model) -> dict[Key, keras.Layer]:
        owner = Owner("models", self._name)
        return {Key(owner, "/".join(path)): each for path, each in walk(model) if isinstance(each, keras.Layer)}

    def _compare(self, saved: dict[str, Any]) -> None:
        """Keras would stop halfway at a wrong shape, and pass over layers that only the file has."""
        with tempfile.TemporaryDirectory() as scratch:
            own_file = Path(scratch, "own.weights.h5")
            self._model.save_weights(own_file)
            own = _weight_shapes(own_file)
        for name in {**own, **saved}:
            if own.get(name) != saved.get(name):
                ours, theirs = (f"of shape {each[name]}" if name in each else "absent" for each in (own, saved))
                raise StepkitError(
                    f"'{self._name}' does not fit {self.where}: its variable {name} is {ours}, "
                    f"and the saved one is {theirs}. {_FIX}"
                )


def _weight_shapes(path: Path) -> dict[str, Any]:
    shapes = {}

    def note(name: str, item: Any) -> None:
        of_compilation = any(part == "optimizer" or "metrics" in part for part in name.split("/")[:-1])
        if isinstance(item, h5py.Dataset) and not of_compilation:
            shapes[name] = item.shape

    with ExitStack() as stack:
        file: Any = path
        if path.suffix == ".keras":
            file = stack.enter_context(stack.enter_context(zipfile.ZipFile(path)).open("model.weights.h5"))
        stack.enter_context(h5py.File(file, "r")).visititems(note)
    return shapes
