"""Private TensorFlow names for running functions that exist only as `FunctionDef`s."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context


def call_definitions(definitions: Sequence[Any], arguments: list[tf.Tensor]) -> list[tf.Tensor]:
    """Calls the last one. Each may call those before it, and any traced function. A name is defined once a process."""
    runtime, signature = context.context(), definitions[-1].signature
    for each in definitions:
        if not runtime.has_function(each.signature.name):
            runtime.add_function_def(each)
    return runtime.call_function(signature.name.encode(), arguments, len(signature.output_arg))
