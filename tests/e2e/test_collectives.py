"""The tests of replicas again, on the collectives that GPUs and workers use."""

import functools

import pytest
import tensorflow as tf
from processes import ROOT, Command

from stepkit.distribute import devices as device_setup


def run_on_collectives(selection, file="distribute/test_replicas.py"):
    """With one strategy for all tests, since the collectives of two clash."""
    strategy = functools.cache(lambda: tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"]))
    device_setup._strategy_on = lambda *_, **__: strategy()
    tests = str(ROOT / "tests" / file)
    return pytest.main([tests, "-n0", "-q", "-pno:cacheprovider", "--basetemp=scratch", "-k", selection])


def test_two_devices_do_the_same_on_real_collectives():
    """`cpu:2` reduces on one device, which accepts more than the collectives of GPUs and workers do."""
    selection = "(cpu:2 and not spectral and not learned and not own_rows) or differs_between"
    Command(run_on_collectives, selection).ends_with(0)


def test_compiled_replicas_do_too():
    Command(
        run_on_collectives, "update_of_one_device or overflow or bad_index_on", "plans/test_compiling_more.py"
    ).ends_with(0)
