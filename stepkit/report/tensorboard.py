"""Event files for TensorBoard, written without it."""

import inspect
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.epoch import Values
from stepkit.report.grids import Grid
from stepkit.report.histograms import histogram_of
from stepkit.store.files import replace_file

_Event, _Summary, _SessionLog = tf.compat.v1.Event, tf.compat.v1.Summary, tf.compat.v1.SessionLog
_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.stepkit")


class Events:
    """One file for each start of a run. Those of earlier starts lose the steps that are to be done again."""

    def __init__(self, kept_through: int) -> None:
        self._kept_through = kept_through
        self._writer: Any = None

    def rewind(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for _, path in sorted(_stamped_files(folder).items(), reverse=True):
            if _rewind(path, self._kept_through):
                break

    def scalars(self, folder: Path, values: Mapping[str, float], iteration: int) -> None:
        with np.errstate(over="ignore"):
            entries = [_Summary.Value(tag=name, simple_value=np.float32(value)) for name, value in values.items()]
        self._write(folder, entries, iteration)

    def images(self, folder: Path, grids: Mapping[str, Grid], iteration: int) -> None:
        for name, grid in grids.items():
            image = _Summary.Image(height=grid.height, width=grid.width, encoded_image_string=grid.png)
            self._write(folder, [_Summary.Value(tag=f"samples/{name}", image=image)], iteration)

    def histograms(self, folder: Path, tensors: Iterable[tuple[str, tf.Tensor]], iteration: int) -> None:
        found = ((name, histogram_of(tensor.numpy())) for name, tensor in tensors)
        self._write(folder, [_Summary.Value(tag=name, histo=each) for name, each in found if each], iteration)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write(self, folder: Path, entries: list[Any], iteration: int) -> None:
        if self._writer is None:
            self._open(folder)
        self._add(step=iteration, summary=_Summary(value=entries))
        self._writer.flush()

    def _open(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads in the order of names, and clocks differ between machines.
        stamp = max(int(time.time()), max(_stamped_files(folder), default=0) + 1)
        self._writer = tf.io.TFRecordWriter(str(folder / f"events.out.tfevents.{stamp}.stepkit"))
        self._add(file_version="brain.Event:2")
        # An open TensorBoard drops what it has read from this step on, but it ignores the first START that it meets.
        for _ in range(2):
            self._add(step=self._kept_through + 1, session_log=_SessionLog(status=_SessionLog.START))

    def _add(self, **fields: Any) -> None:
        self._writer.write(_Event(wall_time=time.time(), **fields).SerializeToString())


def stored_scalars(folder: Path) -> dict[int, Values]:
    """By step."""
    points: dict[int, Values] = {}
    for _, path in sorted(_stamped_files(folder).items()):
        for event in map(_Event.FromString, _records(path) if path.is_file() else ()):
            entries = (each for each in event.summary.value if each.HasField("simple_value"))
            if scalars := {each.tag: each.simple_value for each in entries}:
                points[event.step] = scalars
    return points


def _records(path: Path) -> Iterator[bytes]:
    read = inspect.unwrap(tf.compat.v1.io.tf_record_iterator)  # Without its notice. A TFRecordDataset prints others.
    with suppress(tf.errors.DataLossError):  # A last record that a kill cut short.
        yield from read(str(path))


def _stamped_files(folder: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))}


def _rewind(path: Path, iteration: int) -> bool:
    """Cuts the file after its last event up to `iteration`, and says whether a point is left.

    A file with none stays, since an open TensorBoard would wait for it to come back.
    """
    if not path.is_file():
        return False
    framing = 16  # Each record's length and two checksums.
    size, has_points = 0, False
    for record in _records(path):
        event = _Event.FromString(record)
        if event.step > iteration:
            break
        size += len(record) + framing
        has_points |= event.HasField("summary")
    if size < path.stat().st_size:
        with path.open("rb") as file:
            replace_file(path, file.read(size))  # Truncating it would reach through a link.
    return has_points
