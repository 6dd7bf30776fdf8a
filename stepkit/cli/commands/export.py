"""`stepkit export RUN --out DIR`: writes a stored run's models as files that need no stepkit."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import UseAppendAction, arg

from stepkit.base.errors import printable
from stepkit.base.typed.limits import check_path, check_path_length
from stepkit.cli import exits
from stepkit.cli.parsing import Switch, parse_all
from stepkit.cli.startup import import_tensorflow
from stepkit.cli.stored_runs import RunFlags, opened
from stepkit.inference.exporting.request import Request, format_named, model_names
from stepkit.store.places.place import place_of

if TYPE_CHECKING:
    from stepkit.inference.exporting.writing import Written

_Names = Annotated[UseAppendAction[list[list[str]]], arg(metavar="NAME [NAME ...]", help_behavior_hint="")]


@dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Write a run's models as files that need no stepkit."""

    # a folder or URL, which gets one file or folder a model
    out: Annotated[str, arg(metavar="DIR")]
    # tflite and onnx need the extra of that name, and each such file is run and compared with its model
    format: Annotated[str, arg(metavar="{keras,saved_model,tflite,onnx}")] = "keras"
    # the models to write (default: all)
    models: _Names = field(default_factory=list)
    # write the trained weights, not the averages of use_ema
    raw: Switch = False


def main(arguments: Sequence[str]) -> int:
    asked = parse_all(Flags, arguments, prog="stepkit export")
    check_path_length("RUN", asked.run)
    check_path("--out", asked.out)
    names = model_names(list(itertools.chain(*asked.models)) if asked.models else None, "--models")
    request = Request(place_of(asked.out), format_named(asked.format, "--format"), names, asked.raw)
    import_tensorflow()
    from stepkit.inference.exporting.writing import require_exporter, write_models
    from stepkit.inference.outputs import paths_in

    require_exporter(request.format)
    stdout = sys.stdout  # While a run is open, what is printed goes to stderr.
    with opened(asked) as loaded:
        for written in write_models(loaded.step, request, paths_in(loaded.recipe.config)):
            print(*map(printable, _lines_on(written)), sep="\n", file=stdout, flush=True)
    return exits.DONE


def _lines_on(written: "Written") -> list[str]:
    lines = [f"Wrote {written.path} ({'averaged' if written.is_averaged else 'raw'} weights)"]
    if checked := written.checked:
        difference, has_random_outputs = checked.agreement
        findings = [] if difference is None else [f"at most {difference:.1g} from the Keras model"]
        findings += ["its random draws have the model's mean and spread"] * has_random_outputs
        lines += [
            f"  {', '.join(map(_described, checked.signature.inputs))} -> {', '.join(checked.outputs)}",
            f"  Checked with {checked.runtime}: {'; '.join(findings)}",
        ]
    return lines


def _described(spec: Any) -> str:
    sizes = (str(size or ("any" if axis else "batch")) for axis, size in enumerate(spec.shape))
    return f"{spec.name} {spec.dtype.name}[{', '.join(sizes)}]"
