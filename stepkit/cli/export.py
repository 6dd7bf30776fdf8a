"""`stepkit export RUN --out DIR`."""

from collections.abc import Sequence
from pathlib import Path

from stepkit.cli import exits
from stepkit.cli.stored_runs import opened, parser_for


def main(arguments: Sequence[str]) -> int:
    parser = parser_for("export", "Write a run's models as files that need no stepkit.", with_data=False)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets one file or folder a model")
    parser.add_argument("--format", type=_format, choices=["keras", "saved_model"], default="keras")
    asked = parser.parse_args(arguments)
    written: list[Path] = []
    try:
        with opened(asked) as loaded:
            from stepkit.tools.export import export

            written += export(loaded.step, asked.out.expanduser(), as_saved_model=asked.format == "saved_model")
    finally:
        for path in written:
            print(f"Wrote {path}")
    return exits.DONE


def _format(typed: str) -> str:
    return "saved_model" if typed.lower() in ("savedmodel", "saved-model", "tf_saved_model") else typed
