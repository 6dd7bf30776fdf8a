"""The inputs of a converted file: their names, shapes and dtypes, and the arguments of the model that they make."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from stepkit.inference.exporting.refusal import NotExportable

Call = tuple[tuple[Any, ...], dict[str, Any]]  # Arguments and keywords, with a spec for each tensor.

_GIVEN_BY_KERAS = re.compile(r"(keras_tensor|input_layer)(_\d+)?")  # They depend on what the process made before.


@dataclass(frozen=True)
class Signature:
    call: Call
    inputs: list[tf.TensorSpec]

    def arguments(self, tensors: Iterable[Any]) -> Call:
        """In Keras's order, like the inputs. `tf.nest` would sort the keys of an `OrderedDict`."""
        waiting = iter(tensors)
        leaves = [next(waiting) if isinstance(leaf, tf.TypeSpec) else leaf for leaf in keras.tree.flatten(self.call)]
        return keras.tree.pack_sequence_as(self.call, leaves)

    @property
    def rows(self) -> int | None:
        """The size of the batch, as the first input tells it."""
        return next((spec.shape[0] for spec in self.inputs if spec.shape.rank), None)

    def with_rows(self, rows: int | None) -> "Signature":
        """An input whose first axis is not the batch keeps it."""

        def changed(spec: tf.TensorSpec) -> tf.TensorSpec:
            is_batched = spec.shape[:1].as_list() == [self.rows]
            return tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype, spec.name) if is_batched else spec

        return Signature(self.call, list(map(changed, self.inputs)))


def has_usable_inputs(layer: keras.Layer) -> bool:
    """A `Sequential` that was given no `keras.Input` makes up one of floats, even for an embedding's ids."""
    if (inputs := _keras_inputs(layer)) is None:
        return False
    takes_ids = isinstance(layer, keras.Sequential) and isinstance(layer.layers[0], keras.layers.Embedding)
    return not takes_ids or "int" in inputs.dtype


def signature_of(layer: keras.Layer, seen: Call | None) -> Signature:
    """From a call that was seen, or else from what Keras remembers."""
    call = seen or _remembered_call(layer)
    leaves = [(path, leaf) for path, leaf in keras.tree.flatten_with_path(call) if isinstance(leaf, tf.TypeSpec)]
    if not leaves or not all(isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None for _, spec in leaves):
        raise NotExportable(
            "Its inputs are not dense tensors with a known number of axes. Pad them and give it a keras.Input for "
            "each, or use --format keras."
        )
    names = distinct_names("input", [key_in(path[1:]) or _own_name(spec) for path, spec in leaves])
    specs = (spec for _, spec in leaves)
    return Signature(call, [tf.TensorSpec(s.shape, in_full(s.dtype), n) for s, n in zip(specs, names, strict=True)])


def key_in(path: Sequence[Any]) -> str:
    """The name of a place in a nest, if a dict on the way gives it one."""
    named = [index for index, each in enumerate(path) if isinstance(each, str)]
    return "_".join(map(str, path[named[0] :])) if named else ""


def distinct_names(kind: str, wishes: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """Such as both formats allow. ONNX has one set of names for inputs and outputs."""
    used, names = set(taken), []
    folded = str.lower if kind == "input" else str  # TensorFlow ignores the case of an input's name.
    for index, wish in enumerate(wishes):
        name = re.sub(r"\W", "_", wish, flags=re.ASCII) or f"{kind}_{index}"
        while folded(name) in used or not name[0].isalpha():
            name = f"{kind}_{name}"
        used.add(folded(name))
        names.append(name)
    return names


def in_full(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


def _keras_inputs(layer: keras.Layer) -> Any:
    if isinstance(layer, keras.Sequential):
        return next(iter(getattr(layer, "inputs", ())), None)
    return layer.input if isinstance(layer, keras.Function) else None


def _remembered_call(layer: keras.Layer) -> Call:
    if (inputs := _keras_inputs(layer)) is not None:
        return (_plain(inputs, _spec_of_input),), {}
    built = layer.get_build_config() or {}
    shapes = [built["input_shape"]] if built.get("input_shape") else list(built.get("shapes_dict", {}).values())
    if not shapes:
        raise NotExportable(
            "Its inputs are not known, since the step never calls it. Give it a keras.Input, or choose the others "
            "with --models."
        )
    specs = keras.tree.map_shape_structure(lambda shape: tf.TensorSpec(shape, layer.input_dtype), shapes)
    return tuple(specs), {}


def _plain(nest: Any, convert: Callable[[Any], Any]) -> Any:
    """Without the wrappers that Keras and TensorFlow put around a model's lists and dicts."""
    if isinstance(nest, Mapping):
        return {key: _plain(each, convert) for key, each in nest.items()}
    return [_plain(each, convert) for each in nest] if isinstance(nest, list | tuple) else convert(nest)


def _spec_of_input(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if tensor.sparse or tensor.ragged:
        return tf.SparseTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name)


def _own_name(spec: tf.TensorSpec) -> str:
    return "" if spec.name is None or _GIVEN_BY_KERAS.fullmatch(spec.name) else spec.name
