"""`stepkit export RUN --out DIR`."""

from collections.abc import Sequence
from pathlib import Path

from stepkit.cli import exits
from stepkit.cli.stored_runs import opened, parser_for


def main(arguments: Sequence[str]) -> int:
    parser = parser_for("export", "Write a run's models as files that need no stepkit.", with_data=False)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets one file or folder a model")
    parser.add_argument("--format", type=_format, choices=["keras", "saved_model"], default="keras")
    parser.add_argument("--raw", action="store_true", help="write the trained weights, not the averages of use_ema")
    asked = parser.parse_args(arguments)
    folder, as_saved_model = asked.out.expanduser(), asked.format == "saved_model"
    written: list[Path] = []
    averaged: set[Path] = set()
    try:
        with opened(asked) as loaded:
            from stepkit.tools.export import averaged_models, export, target_of
            from stepkit.tools.outputs import paths_in

            if not asked.raw:
                averaged = {target_of(name, folder, as_saved_model) for name in averaged_models(loaded.step)}
            inputs = paths_in(loaded.recipe.config)
            written += export(loaded.step, folder, as_saved_model=as_saved_model, raw=asked.raw, inputs=inputs)
    finally:
        for path in written:
            print(f"Wrote {path} ({'averaged' if path in averaged else 'raw'} weights)")
    return exits.DONE


def _format(typed: str) -> str:
    return "saved_model" if typed.lower() in ("savedmodel", "saved-model", "tf_saved_model") else typed
