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
