"""NumPy arrays whose memory TensorFlow takes over, where it would copy any other."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_ALIGNMENT = 64  # TensorFlow shares no memory that is aligned less.


def can_share(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fiu" and dtype.isnative and dtype.itemsize <= 8


def new_buffer(shape: Sequence[int], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    padded = np.empty(size + _ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def shared(buffer: np.ndarray) -> tf.Tensor:
    return tf.experimental.dlpack.from_dlpack(buffer.__dlpack__())


def taken(array: np.ndarray, indices: np.ndarray, length: int | None = None) -> Any:
    """`array[indices]`, at the start of a first axis of that length. What lies behind it is not set."""
    if array.dtype.hasobject:
        return array[indices]
    buffer = new_buffer((length or len(indices), *indices.shape[1:], *array.shape[1:]), array.dtype)
    if array.flags.c_contiguous and array.flags.aligned:  # Or np.take would first copy the whole of it.
        np.take(array, indices, axis=0, out=buffer[: len(indices)], mode="clip")  # The default mode copies once more.
    else:
        buffer[: len(indices)] = array[indices]
    return shared(buffer) if can_share(array.dtype) and array.size else buffer
