"""What a recipe refers to, on its way to a child process."""

import dataclasses
import io
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Line, floats

import stepkit
from stepkit.children import pickling
from stepkit.distribute import devices


def sent(value):
    pickling.Pickler(file := io.BytesIO()).write(value)
    return pickling.read(io.BytesIO(file.getvalue())), file.tell()


def test_a_mapped_array_is_mapped_again():
    np.save("large.npy", np.arange(100_000.0).reshape(-1, 10))
    rows = np.load("large.npy", mmap_mode="r")[:5:-2, 3:]
    copy, size = sent(stepkit.Arrays(rows, 4))
    np.testing.assert_array_equal(copy.arrays, rows)
    assert size < 1000


def test_a_model_brings_its_own_layers_and_loss():
    class Doubling(keras.Layer):
        def call(self, x):
            return 2 * x

    def gap(y, predicted):
        return y - predicted

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1), Doubling()])
    model.compile("sgd", gap)
    copy, _ = sent(model)
    assert copy(floats([3])).numpy() == model(floats([3])).numpy() and copy.loss(3, 1) == 2


def test_what_cannot_be_sent_is_named():
    lock, numbers = threading.Lock(), tf.data.Dataset.from_generator(lambda: [[1.0]], tf.float32)

    class Locked(Line):
        def forward(self, x):
            with lock:
                return super().forward(x)

    for recipe, words in [
        (stepkit.Recipe(Locked, [floats(1)]), r"'lock', which \S+Locked.forward uses, is a lock"),
        (stepkit.Recipe(Line, lambda: numbers), "'numbers', .* calls Python"),
        (stepkit.Recipe(Line, (each for each in [floats(1)])), "The recipe's data is a generator"),
    ]:
        with pytest.raises(stepkit.StepkitError, match=f"{words}.* Make it inside"):
            stepkit.check(recipe)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"plan": ["graph", "fussed"]}, "Did you mean 'fused'"),
        ({"plan": "auto"}, "times each plan"),
        ({"threads": [1, 0.5]}, "whole numbers"),
        ({"devices": []}, "no value"),
        ({"batch_size": 4}, "this recipe lacks"),
        ({"seconds": "1"}, "above 0"),
        ({"profile": True}, "Give the folder"),
        ({"rates": 1}, "Did you mean 'rate'"),
    ],
)
def test_wrong_keywords_are_refused(keywords, words):
    config = dataclasses.make_dataclass("Config", ["rate"])(0.1)
    with pytest.raises(stepkit.StepkitError, match=words):
        stepkit.bench(stepkit.Recipe(Line, [floats(1)], config), **keywords)


def test_no_package_shadows_a_public_name():
    packages = {each.stem for each in Path(stepkit.__file__).parent.iterdir()}
    assert packages & set(stepkit.__all__) == {"metrics"}  # Which is that package.


@pytest.mark.parametrize("grows", [True, False])
def test_bench_warns_if_this_process_holds_the_whole_gpu(grows, monkeypatch, caplog):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["gpu"])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: None)
    monkeypatch.setattr(tf.config.experimental, "get_memory_growth", lambda _: grows)
    devices.warn_of_reserved_gpus()
    assert ("TF_FORCE_GPU_ALLOW_GROWTH" in caplog.text) != grows
