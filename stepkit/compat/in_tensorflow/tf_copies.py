"""Private names from which a `tf.function` is made anew, since one that has been traced cannot be pickled."""

from typing import Any


def function_settings(function: Any) -> dict[str, Any]:
    """As keywords of `tf.function`."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }
