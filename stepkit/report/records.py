"""What a run writes for people to look at: the log, TensorBoard's events and the sample pictures."""

import re
from collections.abc import Mapping
from pathlib import Path

from stepkit.report.grids import Grid
from stepkit.report.log_file import LogFile
from stepkit.report.tensorboard import Events
from stepkit.store.files import replace_file, writing_to


class Records:
    def __init__(self, run_dir: Path, kept_through: int) -> None:
        self._dir = run_dir
        with writing_to(run_dir):
            self._log = LogFile(run_dir)
            self._log.rewind(kept_through)
            self._events = Events(run_dir, kept_through)

    def log(self, stamped_lines: str) -> None:
        with writing_to(self._dir):
            self._log.write(stamped_lines)

    def scalars(self, values: Mapping[str, float], iteration: int) -> None:
        with writing_to(self._dir):
            self._events.scalars(values, iteration)

    def pictures(self, grids: Mapping[str, Grid], iteration: int) -> None:
        folder = self._dir / "samples"
        with writing_to(self._dir):
            folder.mkdir(exist_ok=True)
            for name, grid in grids.items():
                replace_file(folder / f"{file_name(name)}-{iteration:09d}.png", grid.png)
                self._events.image(name, grid, iteration)

    def close(self) -> None:
        with writing_to(self._dir):
            self._events.close()


def file_name(name: str) -> str:
    """Escaped as in a URL, so that no name leaves the folder and no two names meet."""
    return re.sub(r'^\.|[\x00-\x1f/\\:*?"<>|%]', lambda match: f"%{ord(match[0]):02X}", name)
