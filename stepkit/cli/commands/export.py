"""`stepkit export RUN --out DIR`: writes a stored run's models as files that need no stepkit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import arg

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.limits import check_path_length
from stepkit.cli import exits
from stepkit.cli.parsing import Switch, parse_all
from stepkit.cli.stored_runs import RunFlags, opened
from stepkit.store.places.place import Place, place_of


@dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Write a run's models as files that need no stepkit."""

    # a folder or URL, which gets one file or folder a model
    out: Annotated[str, arg(metavar="DIR")]
    # a Keras file, or a SavedModel folder
    format: Annotated[str, arg(metavar="{keras,saved_model}")] = "keras"
    # write the trained weights, not the averages of use_ema
    raw: Switch = False


def main(arguments: Sequence[str]) -> int:
    asked = parse_all(Flags, arguments, prog="stepkit export")
    check_path_length("RUN", asked.run)
    folder, as_saved_model = place_of(asked.out), _is_saved_model(asked.format)
    written: list[Place] = []
    averaged: set[Place] = set()
    try:
        with opened(asked) as loaded:
            from stepkit.inference.export import averaged_models, export, target_of
            from stepkit.inference.outputs import paths_in

            if not asked.raw:
                averaged = {target_of(name, folder, as_saved_model) for name in averaged_models(loaded.step)}
            inputs = paths_in(loaded.recipe.config)
            written += export(loaded.step, folder, as_saved_model=as_saved_model, raw=asked.raw, inputs=inputs)
    finally:
        for path in written:
            print(f"Wrote {path} ({'averaged' if path in averaged else 'raw'} weights)")
    return exits.DONE


def _is_saved_model(typed: str) -> bool:
    if typed.lower() not in ("keras", "saved_model", "savedmodel", "saved-model", "tf_saved_model"):
        raise StepkitError(f"--format is {shown(typed)}. Give keras or saved_model.")
    return typed.lower() != "keras"
