"""What a run writes for people to look at: the log, TensorBoard's events and the sample pictures."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from stepkit.base.epoch import ROW_KEYS, Row, Values
from stepkit.report.grids import Grid
from stepkit.report.log_file import append_log, rewind_log
from stepkit.report.loggers.writer import Logged
from stepkit.report.overview import stored_pictures
from stepkit.report.tensorboard import Events, stored_scalars
from stepkit.store.files import replace_file, writing_to
from stepkit.store.folder import RunFolder
from stepkit.store.places.place import Place


class Records:
    def __init__(self, folder: RunFolder, kept_through: int) -> None:
        self._folder = folder
        self._events = Events(kept_through)
        folder.write(lambda here: rewind_log(here, kept_through))
        folder.write(self._events.rewind, "tensorboard")

    def log(self, stamped_lines: str) -> None:
        self._folder.write(lambda here: append_log(here, stamped_lines))

    def scalars(self, values: Mapping[str, float], iteration: int) -> None:
        self._folder.write(lambda here: self._events.scalars(here, values, iteration), "tensorboard")

    def pictures(self, grids: Mapping[str, Grid], iteration: int) -> None:
        self._folder.write(lambda here: _write_pictures(here, grids, iteration), "samples")
        self._folder.write(lambda here: self._events.images(here, grids, iteration), "tensorboard")

    def histograms(self, tensors: Iterable[tuple[str, Any]], iteration: int) -> None:
        self._folder.write(lambda here: self._events.histograms(here, tensors, iteration), "tensorboard")

    def earlier_points(self) -> dict[int, Values]:
        """By step. Only the events have those that were logged within an epoch."""
        return stored_scalars(self._folder.usable_path() / "tensorboard")

    def latest_pictures(self, iteration: int) -> dict[str, bytes]:
        """Those of the last step that has any, up to this one."""
        files = self._picture_files(iteration)
        return _read_pictures(files[max(files)]) if files else {}

    def earlier(self, history: list[Row], iteration: int) -> Iterator[Logged]:
        """All that was logged up to that step. The history has more digits than the events, but no infinity."""
        points, files = self.earlier_points(), self._picture_files(iteration)
        for row in history:
            stored = points.setdefault(row["iteration"], {})
            values = {name: value for name, value in row.items() if name not in ROW_KEYS}
            stored |= {name: value for name, value in values.items() if math.isfinite(value) or name not in stored}
        for step in sorted(step for step in points if step <= iteration):
            yield step, points[step], _read_pictures(files.get(step, {}))

    def close(self) -> None:
        with writing_to(self._folder.path):
            self._events.close()

    def _picture_files(self, iteration: int) -> dict[int, dict[str, Place]]:
        """By step and name, up to that step."""
        files: dict[int, dict[str, Place]] = {}
        for name, by_step in stored_pictures(self._folder.usable_path()).items():
            for step in (step for step in by_step if step <= iteration):
                files.setdefault(step, {})[name] = by_step[step]
        return files


def _read_pictures(files: Mapping[str, Place]) -> dict[str, bytes]:
    pngs = {}
    for name, path in files.items():
        # A damaged picture must not keep a run from going on. Pillow calls a wrong checksum a SyntaxError.
        with suppress(OSError, SyntaxError), Image.open(io.BytesIO(png := path.read_bytes())) as image:
            image.verify()
            pngs[name] = png
    return pngs


def _write_pictures(folder: Path, grids: Mapping[str, Grid], iteration: int) -> None:
    folder.mkdir(exist_ok=True)
    for name, grid in grids.items():
        replace_file(folder / f"{file_name(name)}-{iteration:09d}.png", grid.png)


def file_name(name: str) -> str:
    """Escaped as in a URL, so that no name leaves the folder and no two names meet."""
    return re.sub(r'^\.|[\x00-\x1f/\\:*?"<>|%]', lambda match: f"%{ord(match[0]):02X}", name)
