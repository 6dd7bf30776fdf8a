"""Event files for TensorBoard, written without it."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.report.grids import Grid

_Event, _Summary = tf.compat.v1.Event, tf.compat.v1.Summary


class Events:
    """One file for each start of a run. Those of earlier starts lose the steps that are to be done again."""

    def __init__(self, run_dir: Path, kept_through: int) -> None:
        folder = run_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        earlier = sorted(folder.glob("events.out.tfevents.*.stepkit"))
        for path in reversed(earlier):
            if _rewind(path, kept_through):
                break
        # TensorBoard reads in the order of names, and clocks differ between machines.
        last_stamp = int(earlier[-1].name.split(".")[3]) if earlier else 0
        self._path = folder / f"events.out.tfevents.{max(int(time.time()), last_stamp + 1)}.stepkit"
        self._writer: Any = None

    def scalars(self, values: Mapping[str, float], iteration: int) -> None:
        with np.errstate(over="ignore"):
            entries = [_Summary.Value(tag=name, simple_value=np.float32(value)) for name, value in values.items()]
        self._write(entries, iteration)

    def image(self, name: str, grid: Grid, iteration: int) -> None:
        image = _Summary.Image(height=grid.height, width=grid.width, encoded_image_string=grid.png)
        self._write([_Summary.Value(tag=f"samples/{name}", image=image)], iteration)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write(self, entries: list[Any], iteration: int) -> None:
        if self._writer is None:
            self._writer = tf.io.TFRecordWriter(str(self._path))
            self._writer.write(_Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        event = _Event(wall_time=time.time(), step=iteration, summary=_Summary(value=entries))
        self._writer.write(event.SerializeToString())
        self._writer.flush()


def _rewind(path: Path, iteration: int) -> bool:
    """Cuts the file after its last event up to `iteration`. False if it has no such event, and is gone."""
    framing = 16  # Each record's length and two checksums.
    size, has_points = 0, False
    with suppress(tf.errors.DataLossError):  # A last record that a kill cut short.
        for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
            event = _Event.FromString(record)
            if event.step > iteration:
                break
            size += len(record) + framing
            has_points |= event.HasField("summary")
    if not has_points:
        path.unlink()
    elif size < path.stat().st_size:
        os.truncate(path, size)
    return has_points
