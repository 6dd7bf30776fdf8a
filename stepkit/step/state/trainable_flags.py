"""The `trainable` flags of a step's layers and Keras variables, by their paths."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras

from stepkit.compat.in_keras import keras_internals
from stepkit.step.state.walk import Path, walk

_HOLDER_TYPES = (keras.Layer, keras.Variable)


def flag_holders(found: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    """Among what a walk has found."""
    return {"/".join(path): each for path, each in found if isinstance(each, _HOLDER_TYPES)}


def write_flags(step: Any, flags: Mapping[str, bool]) -> None:
    """Leaves all others as they are."""
    holders = flag_holders(walk(step)) if flags else {}
    wanted = {path: flags.get(path, holder.trainable) for path, holder in holders.items()}
    if all(holders[path].trainable == flag for path, flag in wanted.items()):
        return
    # A layer passes its flag on to all that it holds, so the largest go first.
    for path in sorted(holders, key=lambda path: -_layer_count(holders[path])):
        holders[path].trainable = wanted[path]


def _layer_count(holder: Any) -> int:
    return len(keras_internals.sublayers(holder)) if isinstance(holder, keras.Layer) else 0
