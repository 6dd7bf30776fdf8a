"""`log.txt`: everything that a run said, with the time."""

import re
from datetime import datetime
from pathlib import Path

from stepkit.store.files import replace_file

_POINT = re.compile(rb"\S+ (?:epoch \S+  )?step ([\d,]+)\b")


def stamped(line: str) -> str:
    return f"{datetime.now().astimezone().isoformat(timespec='seconds')} {line}\n"


class LogFile:
    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "log.txt"

    def write(self, stamped_lines: str) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(stamped_lines)

    def rewind(self, iteration: int) -> None:
        """Drops the metrics of later steps, which are to be done again. Messages stay."""
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        kept = [line for line in lines if _step_of(line) <= iteration]
        if kept != lines:
            replace_file(self._path, b"".join(kept))


def _step_of(line: bytes) -> int:
    match = _POINT.match(line)
    return int(match[1].replace(b",", b"")) if match else 0
