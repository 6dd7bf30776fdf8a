"""Private names to save a `tf.data` iterator, and to tell when its saved form would not be the whole truth."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from stepkit.compat.in_tensorflow.tf_graphs import is_stateful

_IGNORE_EXTERNAL_STATE = 1  # TensorFlow's own check refuses harmless ops, and fills the screen as it does.
_KEEPS_NO_STATE = re.compile(
    "(?!Generator).*Dataset(V\\d)?|Dummy.*|Assert|PrintV2|ReadFile|ReadVariableOp|LookupTable(Find|Size).*"
    "|If|Case|While|StatefulPartitionedCall"
)


def serialized(iterator: Any) -> bytes:
    with tf.device("/cpu:0"):
        state = tf.raw_ops.SerializeIterator(
            resource_handle=iterator._iterator_resource, external_state_policy=_IGNORE_EXTERNAL_STATE
        )
        return tf.io.serialize_tensor(state).numpy()


def deserialize(iterator: Any, state: bytes) -> None:
    with tf.device("/cpu:0"):
        parsed = tf.io.parse_tensor(state, tf.variant)
        tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=parsed)


def ops_with_state(dataset: Any) -> set[str]:
    """Those in the pipeline's functions whose state no iterator holds."""
    graphs = [each.function.graph.as_graph_def() for stage in _stages(dataset) for each in stage._functions()]
    bodies = [body for graph in graphs for body in (graph.node, *(each.node_def for each in graph.library.function))]
    ops = {node.op for body in bodies for node in body}
    return {op for op in ops if is_stateful(op) and not _KEEPS_NO_STATE.fullmatch(op)}


def reads_datasets_out_of_sight(dataset: Any) -> bool:
    """Those that a function has captured, or that are elements from the start. Their stages cannot be looked at."""
    stages = list(_stages(dataset))
    captured = (each for stage in stages for wrapper in stage._functions() for each in wrapper.function.captured_inputs)
    first_specs = tf.nest.flatten([stage.element_spec for stage in stages if not stage._inputs()])
    are_elements = any(isinstance(each, tf.data.DatasetSpec) for each in first_specs)
    return are_elements or any(each.dtype == tf.variant for each in captured)


def caches_to_a_file(dataset: Any) -> bool:
    return any(_kind(stage) == "Cache" and stage._filename != "" for stage in _stages(dataset))


def gives_any_order(dataset: Any) -> bool:
    """Whether it has allowed its parallel stages to change the order."""
    is_asked = any(getattr(stage, "_deterministic", None) == "false" for stage in _stages(dataset))
    return is_asked or dataset.options().deterministic is False


def holds_every_mixture(state: bytes, dataset: Any) -> bool:
    """A stage that has been read to its end is dropped, and with it the count from which its next draws follow."""
    wanted = sum(_kind(stage) == "Random" and bool(stage._rerandomize) for stage in _stages(dataset))
    return not wanted or state.count(b"::Random@@") >= wanted


def repeats(dataset: Any) -> bool:
    return "Repeat" in map(_kind, _stages(dataset))


def shuffles(dataset: Any) -> bool:
    return "Shuffle" in map(_kind, _stages(dataset))


def opens_each_shuffle_once(dataset: Any) -> bool:
    """In a pass, and keeps no order for a later one. Then what a pass gives follows from its number."""
    stages = list(_stages(dataset))
    has_others = any(_kind(stage) == "Random" and stage._rerandomize for stage in stages)
    return not (
        has_others or any(shuffles(each) for each in stages if _kind(each) in ("Repeat", "Concatenate", "Cache"))
    )


def _stages(dataset: Any) -> Iterator[Any]:
    yield dataset
    for each in dataset._inputs():
        yield from _stages(each)


def _kind(stage: Any) -> str:
    return type(stage).__name__.strip("_").removesuffix("Dataset")
