"""What must be set before TensorFlow starts."""

import pytest
import tensorflow as tf
from processes import Command

from stepkit.distribute import devices


def start_on_pretended_gpus(asked, right):
    """In a process that has not started TensorFlow."""
    calls, gpus = [], [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(3)]
    tf.config.get_visible_devices = lambda kind: gpus
    tf.config.get_logical_device_configuration = lambda device: None
    tf.config.experimental.set_memory_growth = lambda gpu, on: calls.append(
        (gpu, devices.tf_runtime.runtime_has_started())
    )
    tf.distribute.MirroredStrategy = lambda names, cross_device_ops: calls.append((names, cross_device_ops))
    devices.start(asked, threads=1)
    assert calls == [*((gpu, False) for gpu in gpus), (right, None)]


@pytest.mark.parametrize(
    ("asked", "right"), [("auto", ["/gpu:0", "/gpu:1", "/gpu:2"]), ("gpu:2,0", ["/gpu:0", "/gpu:2"])]
)
def test_memory_growth_is_set_on_every_gpu_before_tensorflow_starts(asked, right):
    Command(start_on_pretended_gpus, asked, right).ends_with(0)
