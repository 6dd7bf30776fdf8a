"""Undoes trial steps, without a second copy of a large model in memory."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.step.state.inventory import replica_parts, snapshot_of

_LEAST_BYTES = 2**18  # Of a variable that is worth writing.


def snapshot_on_disk(variables: list[tf.Variable], tables: Iterable[Any]) -> Callable[[], None]:
    """The large variables go to a file without a name. What the disk refuses stays in memory."""
    parts = {id(part): part for variable in variables for part in replica_parts(variable)}
    large = [each for each in parts.values() if (each.shape.num_elements() or 0) * each.dtype.size >= _LEAST_BYTES]
    written = []
    with suppress(OSError):
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        for part in (each for each in large if each.dtype.is_floating):
            np.asarray(part.read_value()).tofile(file)
            written.append(parts.pop(id(part)))
    undo_the_rest = snapshot_of(list(parts.values()), tables)

    def undo() -> None:
        undo_the_rest()
        if written:
            file.seek(0)
        for part in written:
            values = np.fromfile(file, part.dtype.as_numpy_dtype, part.shape.num_elements())
            part.assign(values.reshape(part.shape), read_value=False)

    return undo
