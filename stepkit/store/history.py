"""`metrics.jsonl`: one line of JSON for each finished epoch."""

import json
import math
import os
from pathlib import Path

from stepkit.base.epoch import Row
from stepkit.base.notices import notices
from stepkit.store.files import replace_file, writing_to

_NAME = "metrics.jsonl"


def read_history(run_dir: Path, epochs: int) -> list[Row]:
    """The rows that a checkpoint after that many epochs has seen."""
    path, rows = run_dir / _NAME, [row for row in stored_rows(run_dir) if row["epoch"] <= epochs]
    if len(rows) < epochs:
        notices.warning(
            f"{path} holds {len(rows)} of the {epochs} finished epochs. Training is not affected, but the history, "
            "best and patience know only those. Put a copy of the file back to mend that."
        )
    return rows


def stored_rows(run_dir: Path) -> list[Row]:
    path = run_dir / _NAME
    lines = path.read_bytes().splitlines() if path.exists() else []
    return list({row["epoch"]: row for row in map(_parse, lines) if row is not None}.values())


def write_history(run_dir: Path, rows: list[Row]) -> None:
    with writing_to(run_dir):
        replace_file(run_dir / _NAME, b"".join(map(_line, rows)))


def append_history(run_dir: Path, row: Row) -> None:
    with writing_to(run_dir), (run_dir / _NAME).open("ab", buffering=0) as file:
        end, line = file.tell(), _line(row)
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            file.truncate(end)  # A full disk must not leave half a line.
            raise
        os.fsync(file.fileno())  # Before the checkpoint that counts on this row.


def _line(row: Row) -> bytes:
    return json.dumps({name: value if math.isfinite(value) else None for name, value in row.items()}).encode() + b"\n"


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:  # Cut short by a power cut.
        return None
    if not (isinstance(row, dict) and isinstance(row.get("epoch"), int)):
        return None
    return {name: math.nan if value is None else value for name, value in row.items()}
