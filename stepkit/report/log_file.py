"""`log.txt`: everything that a run said, with the time."""

import re
from datetime import datetime
from pathlib import Path

from stepkit.store.files import replace_file

_NAME = "log.txt"
_POINT = re.compile(rb"\S+ (?:(?:part of )?epoch \S+  )?step ([\d,]+)\b")


def stamped(line: str) -> str:
    return f"{datetime.now().astimezone().isoformat(timespec='seconds')} {line}\n"


def append_log(run_dir: Path, stamped_lines: str) -> None:
    with (run_dir / _NAME).open("a", encoding="utf-8") as file:
        file.write(stamped_lines)


def rewind_log(run_dir: Path, iteration: int) -> None:
    """Drops the metrics of later steps, which are to be done again. Messages stay."""
    if not (path := run_dir / _NAME).is_file():
        return
    lines = path.read_bytes().splitlines(keepends=True)
    kept = [line for line in lines if _step_of(line) <= iteration]
    is_shared = path.is_symlink() or path.stat().st_nlink > 1  # As in a run that was copied by linking.
    if kept != lines or is_shared:
        replace_file(path, b"".join(kept))


def _step_of(line: bytes) -> int:
    match = _POINT.match(line)
    return int(match[1].replace(b",", b"")) if match else 0
