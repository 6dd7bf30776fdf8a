"""For each format: Keras's exporter, and the runtime that runs what it writes."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.extras import import_extra
from stepkit.compat.versions import minor_version
from stepkit.inference.exporting.converters.silence import silenced
from stepkit.inference.exporting.converters.trials import Named


class Runtime(Protocol):
    name: str
    missing_op: re.Pattern[str]  # Finds the name of an op that it lacks, in an error.

    def require(self) -> None: ...

    def convert(self, model: keras.Model, inputs: Sequence[tf.TensorSpec], path: Path) -> None: ...

    def open(self, path: Path) -> Callable[[Named], Named]: ...


class LiteRT:
    name = "LiteRT"
    missing_op = re.compile(r"'tf\.(\w+)' op (?:is neither|requires)")

    def require(self) -> None:
        if minor_version(keras) < (3, 15):  # The exporter came with 3.13, and at first ignored `input_signature`.
            raise StepkitError(
                f"The format tflite needs the LiteRT exporter of Keras 3.15 or newer, and this is {keras.__version__}. "
                'Run: pip install "keras>=3.15" "stepkit[tflite]"'
            )
        self._interpreter()

    def convert(self, model: keras.Model, inputs: Sequence[tf.TensorSpec], path: Path) -> None:
        # Keras would also allow TensorFlow's own ops, which LiteRT cannot run without TensorFlow.
        ops = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
        model.export(str(path), "litert", verbose=False, input_signature=[list(inputs)], target_spec=ops)

    def open(self, path: Path) -> Callable[[Named], Named]:
        interpreter = self._interpreter().Interpreter(model_content=path.read_bytes())
        runner = interpreter.get_signature_runner("serving_default")
        return lambda inputs: runner(**{name: _encoded(each) for name, each in inputs.items()})

    def _interpreter(self) -> Any:
        return import_extra("ai_edge_litert.interpreter", "tflite", "The format tflite")


class OnnxRuntime:
    name = "ONNX Runtime"
    missing_op = re.compile(r"No Op registered for (\w+)")

    def require(self) -> None:
        with silenced():
            self._onnxruntime()
            import_extra("tf2onnx", "onnx", "The format onnx")

    def convert(self, model: keras.Model, inputs: Sequence[tf.TensorSpec], path: Path) -> None:
        model.export(str(path), "onnx", verbose=False, input_signature=[list(inputs)])

    def open(self, path: Path) -> Callable[[Named], Named]:
        session = self._onnxruntime().InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    def _onnxruntime(self) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or it would report to its maker on each model.
        return import_extra("onnxruntime", "onnx", "The format onnx")


def _encoded(values: np.ndarray) -> np.ndarray:
    return np.char.encode(values.astype(str)) if values.dtype == object else values


RUNTIMES: dict[str, Runtime] = {"tflite": LiteRT(), "onnx": OnnxRuntime()}
