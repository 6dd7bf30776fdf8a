"""What to export, and how. It needs no TensorFlow, so that a slip is refused at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepkit.base.errors import StepkitError, shown
from stepkit.store.places.place import Place

SUFFIXES = {"keras": ".keras", "saved_model": "", "tflite": ".tflite", "onnx": ".onnx"}
_OTHER_NAMES = {"savedmodel": "saved_model", "tf_saved_model": "saved_model", "litert": "tflite"}


@dataclass(frozen=True)
class Request:
    folder: Place
    format: str
    models: Sequence[str] | None  # None stands for all.
    raw: bool


def format_named(typed: Any, argument: str) -> str:
    name = typed.lower().replace("-", "_") if isinstance(typed, str) else ""
    if (name := _OTHER_NAMES.get(name, name)) not in SUFFIXES:
        raise StepkitError(f"{argument} is {shown(typed)}. Give keras, saved_model, tflite or onnx.")
    return name


def model_names(given: Any, argument: str) -> Sequence[str] | None:
    if given is None:
        return None
    names = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not names or not all(isinstance(name, str) and name.strip(", ") for name in names):
        raise StepkitError(f"{argument} needs the name of a model or several, as in 'generator', not {shown(given)}.")
    return names
