"""How every benchmark reports: the hardware, then each figure against its target."""

import io
import os
import platform
import re
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import stepkit


def train_silently(recipe: stepkit.Recipe, **options: Any) -> stepkit.Run:
    with redirect_stdout(io.StringIO()):
        return stepkit.train(recipe, **options)


def print_hardware() -> None:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{len(tf.config.list_physical_devices('GPU'))} GPUs, TensorFlow {tf.__version__}, Keras {keras.__version__}"
    )


def verdict(figure: str, target: str, is_met: bool) -> bool:
    print(f"{'met   ' if is_met else 'MISSED'}  {figure} (target: {target})")
    return is_met
