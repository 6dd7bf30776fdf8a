import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

import pytest
import tensorflow as tf

# Fixed once TensorFlow starts, so they are set for the whole suite. Tests of the start-up use child processes.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.constant(0)

# Tracing makes so many objects that the collector, at its usual pace, takes a large part of the suite's time.
gc.freeze()
gc.set_threshold(50_000)


@pytest.fixture(params=["cpu", "cpu:2"])
def devices(request):
    return request.param


@pytest.fixture(params=["graph", "eager"])
def plan(request):
    return request.param


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
