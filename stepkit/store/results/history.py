"""`metrics.jsonl`: one line of JSON for each finished epoch."""

import json
import math
import os
from pathlib import Path

from stepkit.base.epoch import Row
from stepkit.base.log import logger
from stepkit.store.files import replace_file
from stepkit.store.folder import RunFolder
from stepkit.store.places.place import Place

_NAME = "metrics.jsonl"


def read_history(folder: RunFolder, epochs: int) -> list[Row]:
    """The rows that a checkpoint after that many epochs has seen."""
    path, rows = folder.path / _NAME, [row for row in stored_rows(folder.usable_path()) if row["epoch"] <= epochs]
    if len(rows) < epochs:
        logger.warning(
            f"{path} holds {len(rows)} of the {epochs} finished epochs. Training is not affected, but the history, "
            "best and patience know only those. Put a copy of the file back to mend that."
        )
    return rows


def stored_rows(run_dir: Place) -> list[Row]:
    path = run_dir / _NAME
    lines = path.read_bytes().splitlines() if path.is_file() else []
    return list({row["epoch"]: row for row in map(_parse, lines) if row is not None}.values())


def write_history(folder: RunFolder, rows: list[Row]) -> None:
    folder.put(_NAME, b"".join(map(_line, rows)))


def append_history(folder: RunFolder, row: Row) -> None:
    line = _line(row)
    whole = folder.essentials[_NAME] = folder.essentials[_NAME] + line
    folder.write(
        lambda here: _append(here / _NAME, line) if (here / _NAME).exists() else replace_file(here / _NAME, whole)
    )


def _append(path: Path, line: bytes) -> None:
    with path.open("ab", buffering=0) as file:
        end = file.tell()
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
