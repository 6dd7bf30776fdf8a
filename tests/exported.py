"""Runs exported files as their users would, and makes small steps to export."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import fit

import stepkit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_MODULES = {"tflite": ["ai_edge_litert"], "onnx": ["onnxruntime", "tf2onnx"]}


def require_extra(format):
    for module in _MODULES[format]:
        pytest.importorskip(module, reason=f"needs the extra {format}")


def opened(path):
    """A function from the file's inputs to its outputs, both by name."""
    if Path(path).suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(model_path=str(path)).get_signature_runner()
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(names, inputs), strict=True))


def assert_gives(path, expected, **inputs):
    expected, found = expected if isinstance(expected, dict) else {"output_0": expected}, opened(path)(**inputs)
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], np.asarray(expected[name]), atol=1e-5, rtol=1e-5, strict=True)


def files_in(folder):
    return {each.name: each.read_bytes() for each in Path(folder).iterdir()}


class Shrinking(stepkit.TrainStep):
    """Trains each of its models to give zeros for a batch."""

    def __init__(self, models, **settings):
        super().__init__()
        self.models, self.optimizer = models, keras.optimizers.SGD(0.1, **settings)

    def train(self, batch):
        return stepkit.minimize(self.losses_of, batch, {"loss": (list(self.models.values()), self.optimizer)})

    def losses_of(self, batch):
        outputs = tf.nest.flatten([self.run(model, batch) for model in self.models.values()])
        return {"loss": [tf.square(tf.cast(each, tf.float32)) for each in outputs]}

    def run(self, model, batch):
        return model(batch, training=True)


def trained(make, *batches, **options):
    """A step with the model that `make` gives, or with its dict of them."""

    def step():
        return Shrinking(made if isinstance(made := make(), dict) else {"model": made})

    return fit(step, list(batches), **{"plan": "graph", **options}).step
