"""Writes a step's models, with their averaged weights, as files that need no stepkit."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from stepkit.base.errors import StepkitError
from stepkit.base.notices import notices
from stepkit.report.records import file_name
from stepkit.step import upstream
from stepkit.step.averaging import averaged_weights
from stepkit.step.inventory import Inventory
from stepkit.step.record import record_of
from stepkit.store.files import writing_to


def export(step: Any, folder: Path, *, as_saved_model: bool) -> Iterator[Path]:
    """Yields each as it is written. One that fails does not hold up the others."""
    record, failures = record_of(step), []
    if not (models := record.members("models")):
        raise StepkitError(f"{record.name} has no models to export. Keep them in attributes, or in self.models.")
    with averaged_weights(Inventory(record)):
        for name, model in models.items():
            target = folder / (file_name(name) + ("" if as_saved_model else ".keras"))
            if not isinstance(model, keras.Layer) or not model.built:
                notices.warning(f"'{name}' is left out, since it is no Keras model that has been built.")
            elif as_saved_model and target.exists():
                failures.append(f"{target} exists. Move it away, or choose another --out.")
            elif failure := _write(name, model, target, as_saved_model):
                failures.append(failure)
            else:
                yield target
    if failures:
        raise StepkitError(" ".join(failures))


def _write(name: str, layer: keras.Layer, target: Path, as_saved_model: bool) -> str | None:
    with writing_to(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch, warnings.catch_warnings(action="ignore"):
            aside = Path(scratch, target.name)
            try:
                model = _as_model(layer)
                model.export(str(aside), verbose=False) if as_saved_model else model.save(aside)
            except (NotImplementedError, TypeError, ValueError, AssertionError) as error:
                fix = "Give it a keras.Input" if as_saved_model else "Give it a get_config, or try --format saved_model"
                return f"Keras cannot export '{name}': {' '.join(str(error).split())[:200]} {fix}."
            aside.replace(target)
    own = {type(each).__name__ for each in upstream.sublayers(layer) if _is_users(each)}
    if own and not as_saved_model:
        notices.warning(
            f"To load {target}, Keras needs your code for {', '.join(sorted(own))}. "
            "With --format saved_model it needs none."
        )
    return None


def _as_model(layer: keras.Layer) -> keras.Model:
    if isinstance(layer, keras.Model):
        return layer
    shape = (layer.get_build_config() or {}).get("input_shape")
    if not shape or isinstance(shape[0], list | tuple):
        raise ValueError("It is a layer with no single input.")
    return keras.Sequential([keras.Input(shape[1:]), layer])


def _is_users(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith("keras.")
