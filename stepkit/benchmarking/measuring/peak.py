"""The most FLOPs a second that the devices reach on large matrix products."""

import time
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from stepkit.children.child import Report
from stepkit.distribute import devices

_SIZES = (256, 512, 1024, 2048, 4096, 8192)
_LEAST_SECONDS = 0.01  # Of one reading, beside which Python's part vanishes.
_TURN = 1 / 4  # Of a setting's.


class Hardware(NamedTuple):
    devices: str
    precision: str


def hardware_of(names: str, precision: str) -> Hardware:
    """Logical CPU devices are all the same processor."""
    return Hardware("cpu" if names.startswith("cpu") else names, precision)


def time_peak(report: Report, hardware: Hardware, seconds: float) -> None:
    """Reports the dtype, and then each turn the best reading. It has all the cores, whatever a setting has."""
    devices.start(hardware.devices, devices.core_count())
    kind, _, numbers = hardware.devices.partition(":")
    names = [f"/{kind}:{each or 0}" for each in numbers.split(",")]
    own = keras.DTypePolicy(hardware.precision).compute_dtype
    # A processor without half precision emulates it, and that is not its peak.
    readings = {each: _reading(names, each) for each in {own, "float32" if "16" in own else own}}
    dtype = max(readings, key=lambda each: readings[each]())
    report(dtype)
    while True:
        best, until = readings[dtype](), time.perf_counter() + seconds * _TURN
        while time.perf_counter() < until:
            best = max(best, readings[dtype]())
        report(best)


def _reading(names: list[str], dtype: str) -> Callable[[], float]:
    """A function that measures FLOPs a second, with the smallest matrices that take long enough."""
    for size in _SIZES:
        matrices = [_matrix(name, size, dtype) for name in names]
        if (seconds := min(_multiply(matrices, 1) for _ in range(3))) >= _LEAST_SECONDS:
            break
    repeats = 1 + int(_LEAST_SECONDS / seconds)
    return lambda: 2 * size**3 * repeats * len(names) / _multiply(matrices, repeats)


def _matrix(device: str, size: int, dtype: str) -> tf.Tensor:
    with tf.device(device):
        return tf.cast(tf.random.stateless_normal([size, size], [0, 0]), dtype)


def _multiply(matrices: list[tf.Tensor], repeats: int) -> float:
    began = time.perf_counter()
    for matrix in matrices * repeats:
        with tf.device(matrix.device):
            tf.matmul(matrix, matrix)
    tf.test.experimental.sync_devices()
    return time.perf_counter() - began
