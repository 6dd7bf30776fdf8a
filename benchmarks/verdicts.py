"""How every benchmark reports: the hardware, then each figure against its target."""

import io
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

import keras
import tensorflow as tf

import stepkit
from stepkit.benchmarking.results import hardware


def silently() -> AbstractContextManager[object]:
    return redirect_stdout(io.StringIO())


def train_silently(recipe: stepkit.Recipe, **options: Any) -> stepkit.Run:
    with silently():
        return stepkit.train(recipe, **options)


def print_hardware() -> None:
    machine = hardware()
    print(
        f"{machine['cpu']}, {machine['cores']} cores, GPUs: {machine['gpus'] or 'none'}, "
        f"TensorFlow {tf.__version__}, Keras {keras.__version__}"
    )


def verdict(figure: str, target: str, is_met: bool) -> bool:
    print(f"{'met   ' if is_met else 'MISSED'}  {figure} (target: {target})")
    return is_met
