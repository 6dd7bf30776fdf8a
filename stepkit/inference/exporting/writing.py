"""Writes a step's models one after another, with their averaged or their raw weights."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.compat.global_rng import IsolatedRng
from stepkit.inference.exporting.choosing import chosen_models, is_built, why_dispensable
from stepkit.inference.exporting.converters.converting import Checked, Converter
from stepkit.inference.exporting.converters.runtimes import RUNTIMES
from stepkit.inference.exporting.keras_files import write_with_keras
from stepkit.inference.exporting.refusal import NotExportable
from stepkit.inference.exporting.request import SUFFIXES, Request
from stepkit.inference.outputs import require_free
from stepkit.report.records import file_name
from stepkit.step.record import record_of
from stepkit.step.state.averaging import assign_averages, averages
from stepkit.step.state.inventory import Inventory, backing, replica_parts, rolled_back
from stepkit.store.places.place import Place, is_taken


@dataclass(frozen=True)
class Written:
    name: str
    path: Place
    is_averaged: bool  # Its weights differ from the raw ones.
    checked: Checked | None


def require_exporter(format: str) -> None:
    """Comes before a run is loaded, which takes a while."""
    if format in RUNTIMES:
        RUNTIMES[format].require()


def write_models(step: Any, request: Request, inputs: Sequence[str] = ()) -> Iterator[Written]:
    """Yields each as it is written. A file in the way stops all; a model that fails does not hold up the others."""
    record, failures = record_of(step), []
    models, inventory = chosen_models(record, request.models), Inventory(record)
    targets = {name: _free_target(name, request, inputs) for name, each in models.items() if is_built(each)}
    for name in (name for name in models if name not in targets):
        logger.warning(f"'{name}' is left out, since it is no Keras model that has been built.")
    averaged = set() if request.raw else _differing_from_averages(inventory)
    with rolled_back(inventory):
        write = _writer(request.format, inventory, [models[name] for name in targets])
        if not request.raw:
            assign_averages(inventory)
        for name, target in targets.items():
            try:
                with IsolatedRng("export"):
                    checked = write(models[name], target)
            except NotExportable as why:
                if request.models is None and (kind := why_dispensable(models[name], models.values())):
                    logger.warning(f"'{name}', {kind}, is left out: {why}")
                else:
                    failures.append(_failure(name, target, why))
            else:
                yield Written(name, target, any(id(backing(v)) in averaged for v in models[name].weights), checked)
    if failures:
        raise StepkitError(" ".join(failures))


def _writer(format: str, inventory: Inventory, models: Collection[Any]) -> Callable[[Any, Place], Checked | None]:
    if format in RUNTIMES:
        return Converter(RUNTIMES[format], inventory, models).write
    return lambda model, target: write_with_keras(model, target, as_saved_model=format == "saved_model")


def _free_target(name: str, request: Request, inputs: Sequence[str]) -> Place:
    target = request.folder / (file_name(name) + SUFFIXES[request.format])
    if request.format == "saved_model" and is_taken(target):
        raise StepkitError(f"{target} exists. Move it away, or choose another --out.")
    require_free(target, inputs)
    return target


def _differing_from_averages(inventory: Inventory) -> set[int]:
    """The ids of such variables."""
    return {
        id(variable)
        for variable, average in averages(inventory)
        if not np.array_equal(replica_parts(variable)[0], replica_parts(average)[0])
    }


def _failure(name: str, target: Place, why: NotExportable) -> str:
    return f"Keras cannot export '{name}': {why}" + (
        f" {target} is still the earlier file." if is_taken(target) else ""
    )
