"""Private names to save a `tf.data` iterator, and to tell when its saved form would not be the whole truth."""

import re
from typing import Any

import tensorflow as tf

from stepkit.compat.in_tensorflow.tf_data import stages, stages_of_kind
from stepkit.compat.in_tensorflow.tf_graphs import is_stateful, nodes_in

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
    graphs = (each.function.graph for stage in stages(dataset) for each in stage._functions())
    ops = {node.op for graph in graphs for node in nodes_in(graph)}
    return {op for op in ops if is_stateful(op) and not _KEEPS_NO_STATE.fullmatch(op)}


def reads_datasets_out_of_sight(dataset: Any) -> bool:
    """Those that a function has captured, or that are elements from the start. Their stages cannot be looked at."""
    wrappers = (wrapper for stage in stages(dataset) for wrapper in stage._functions())
    captured = (each for wrapper in wrappers for each in wrapper.function.captured_inputs)
    first_specs = tf.nest.flatten([stage.element_spec for stage in stages(dataset) if not stage._inputs()])
    are_elements = any(isinstance(each, tf.data.DatasetSpec) for each in first_specs)
    return are_elements or any(each.dtype == tf.variant for each in captured)


def caches_to_a_file(dataset: Any) -> bool:
    return any(stage._filename != "" for stage in stages_of_kind(dataset, "Cache"))


def gives_any_order(dataset: Any) -> bool:
    """Whether it has allowed its parallel stages to change the order."""
    is_asked = any(getattr(stage, "_deterministic", None) == "false" for stage in stages(dataset))
    return is_asked or dataset.options().deterministic is False


def holds_every_mixture(state: bytes, dataset: Any) -> bool:
    """A stage that has been read to its end is dropped, and with it the count from which its next draws follow."""
    wanted = _rerandomized(dataset)
    return not wanted or state.count(b"::Random@@") >= wanted


def repeats(dataset: Any) -> bool:
    return bool(stages_of_kind(dataset, "Repeat"))


def shuffles(dataset: Any) -> bool:
    return bool(stages_of_kind(dataset, "Shuffle"))


def opens_each_shuffle_once(dataset: Any) -> bool:
    """In a pass, and keeps no order for a later one. Then what a pass gives follows from its number."""
    return not (_rerandomized(dataset) or any(map(shuffles, stages_of_kind(dataset, "Repeat", "Concatenate", "Cache"))))


def _rerandomized(dataset: Any) -> int:
    return sum(bool(each._rerandomize) for each in stages_of_kind(dataset, "Random"))
