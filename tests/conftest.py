import gc
import os
import shutil
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each child process would compile TensorFlow anew.

import pytest

E2E = Path(__file__).with_name("e2e")


def pytest_configure(config):
    """Devices and threads are fixed once TensorFlow starts. Tests of the start-up use child processes."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    if config.option.numprocesses and not hasattr(config, "workerinput"):
        return  # This process only hands out the tests.
    # Tracing makes so many objects that the collector, at its usual pace, takes a large part of the suite's time.
    gc.set_threshold(50_000)
    import tensorflow as tf

    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.constant(0)
    gc.freeze()


def pytest_itemcollected(item):
    if E2E in item.path.parents:
        item.add_marker("slow")


def pytest_collection_modifyitems(items):
    """The longest go first, so that the run does not end with one process waiting for the other."""
    items.sort(key=lambda item: item.path != E2E / "test_recipes.py")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    """TensorFlow keeps some graphs for good, and each full collection would go through them all again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cpu:2", marks=pytest.mark.slow)])
def devices(request):
    return request.param


@pytest.fixture(params=["graph", "eager"])
def plan(request):
    return request.param


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_no_earlier_trials(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STEPKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def cluster():
    from processes import Cluster

    made = Cluster() if shutil.which("unshare") else None
    if made is None or not made.is_up:
        pytest.skip("needs leave to make a network of its own")
    yield made
    made.close()
