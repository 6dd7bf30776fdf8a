"""Private TensorFlow and Keras names that stepkit uses. tests/test_upstream.py fails when one changes."""

import functools
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from tensorflow.compiler.xla.tsl.protobuf.coordination_config_pb2 import CoordinatedJob
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context
from tensorflow.python.framework import config, op_callbacks, op_def_registry
from tensorflow.python.ops import handle_data_util

from stepkit.base.borrowing import borrowing
from stepkit.base.errors import StepkitError

# Otherwise AutoGraph puts a stack trace in front of the message.
StepkitError.ag_pass_through = True  # type: ignore[attr-defined]


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `function` use `if` and `for` on tensors, without converting stepkit's own code around it."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, conversion_ctx=enabled)(function)


def is_xla_compiled(function: Any) -> bool:
    return bool(function._jit_compile)


def is_stateful(op_type: str) -> bool:
    return bool(getattr(op_def_registry.get(op_type), "is_stateful", False))  # The name of a function has no entry.


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def runtime_has_started() -> bool:
    return context.context()._context_handle is not None


@contextmanager
def op_determinism() -> Iterator[None]:
    def switch(on: bool) -> None:
        config.enable_op_determinism() if on else config.disable_op_determinism()

    with borrowing("op determinism", config.is_op_determinism_enabled, switch):
        switch(True)
        yield


@contextmanager
def watching_ops(watch: Callable[[str, Any, Any, bool], Any]) -> Iterator[None]:
    """Calls `watch(type, inputs, outputs, is_traced)` after each op. In a trace it may return other outputs."""

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> Any:
        return watch(tf.compat.as_str(op_type), inputs, outputs or (), graph is not None)

    with _calling_back(callback):
        yield


@contextmanager
def watching_traced_ops(op_types: Container[str], watch: Callable[[tf.Operation], None]) -> Iterator[None]:
    """Calls `watch` on each such op that this thread adds to a graph, in branches and loops too."""

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is not None and tf.compat.as_str(op_type) in op_types:
            watch(outputs[0].op if outputs else graph.get_operations()[-1])

    with _calling_back(callback):
        yield


@contextmanager
def _calling_back(callback: Callable[..., Any]) -> Iterator[None]:
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def called_functions(graph: Any) -> list[tuple[Any, bool]]:
    """The graphs that the ops of this one call, each with whether it is a branch or a loop, not a `tf.function`."""
    names = {
        function.name: not op.type.endswith("PartitionedCall")
        for op in graph.get_operations()
        if op.type.endswith(("PartitionedCall", "If", "While", "Case")) and not must_compile(op.node_def)
        for value in op.node_def.attr.values()
        for function in (value.func, *value.list.func)
    }
    return [(graph._get_function(name).graph, is_inner) for name, is_inner in names.items() if name]


def shape_behind(handle: tf.Tensor) -> tf.TensorShape:
    """Of a variable."""
    data = handle_data_util.get_resource_handle_data(handle)
    return tf.TensorShape(data.shape_and_type[0].shape if data.is_set and data.shape_and_type else None)


def enclosing_function(graph: Any) -> Any:
    """The graph of the `tf.function` that holds this branch or loop."""
    while graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph


def must_compile(node: Any) -> bool:
    """Whether this node of a graph calls a function with `jit_compile=True`."""
    return "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b


def limit_wait_for_cluster(cluster: tf.train.ClusterSpec, seconds: float) -> None:
    """Before the strategy is made. Left to that, a worker waits an hour for one that never starts."""
    jobs = [job for job in ("chief", "worker") if job in cluster.jobs]
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{jobs[0]}/replica:0/task:0",
        cluster_register_timeout_in_ms=int(seconds * 1000),
        coordinated_jobs=[CoordinatedJob(name=job, num_tasks=cluster.num_tasks(job)) for job in jobs],
    )


def post(key: str, text: str) -> None:
    """To the store of keys and values that the chief keeps for all workers."""
    context.context().set_config_key_value(key, text)


def fetch(key: str, seconds: float) -> str | None:
    try:
        return context.context().get_config_key_value(key, int(seconds * 1000))
    except tf.errors.DeadlineExceededError:
        return None


def withdraw(key: str) -> None:
    context.context().delete_config_key_value(key)


def failed_workers(cluster: tf.train.ClusterSpec) -> list[int]:
    """Those whose heartbeat has stopped, or that have aborted. The chief counts as 0."""
    jobs = [(job, cluster.num_tasks(job)) for job in ("chief", "worker") if job in cluster.jobs]
    return [index for index, error in enumerate(context.context().get_task_states(jobs)) if error is not None]


def abort_cluster(message: str) -> None:
    """Ends every collective op that any worker is waiting in."""
    context.context().report_error_to_cluster(tf.errors.ABORTED, message)


def swap_global_randomness(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """Exchanges TensorFlow's global seed, the source of its op seeds and Keras's global generator."""
    before = (*global_tensorflow_seed(), swap_keras_generator(state[2]))
    put_back_tensorflow_seed(state[:2])
    return before


def global_tensorflow_seed() -> tuple[Any, Any]:
    runtime = context.context()
    return runtime._seed, getattr(runtime, "_rng", None)


def put_back_tensorflow_seed(state: tuple[Any, Any]) -> None:
    """`tf.random.set_seed` would also drop every cached kernel, restarting the random ops of traced graphs."""
    runtime = context.context()
    runtime._seed, runtime._rng = state


def swap_keras_generator(generator: Any) -> Any:
    """Exchanges what `keras.random.*(seed=None)` draws from, in this thread."""
    before = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, generator)
    return before


def sublayers(layer: Any) -> list[Any]:
    """The layer and all layers inside it."""
    return layer._flatten_layers()


def own_variables(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def thawable_variables(layer: Any) -> list[Any]:
    """The variables that train once no layer is frozen."""
    return [variable for each in sublayers(layer) for variable in each._trainable_variables]


def is_layer_graph(layer: Any) -> bool:
    """Whether this is a Sequential or functional model, whose layers are no attributes."""
    return isinstance(layer, keras.Sequential | keras.Function)


@functools.cache
def bookkeeping_attributes() -> frozenset[str]:
    """The private attributes that Keras gives any model, as opposed to those that its author does."""
    source = keras.Input([1], name="probe")
    probes = (keras.Model(name="probe"), keras.Model(source, source, name="probe"))
    return frozenset(name for probe in probes for name in vars(probe) if name.startswith("_")) | {"_functional"}


def knows_variable(optimizer: Any, variable: Any) -> bool:
    return optimizer._var_key(variable) in optimizer._trainable_variables_indices


def learning_rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function that gives the learning rate."""
    return optimizer._learning_rate


def trained_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def slots_of(optimizer: Any, variable: Any) -> list[tf.Variable]:
    """Adam's two moments, or SGD's momentum."""
    is_sgd = isinstance(optimizer, keras.optimizers.SGD)
    slots = [optimizer.momentums] if is_sgd else [optimizer._momentums, optimizer._velocities]
    return [each[optimizer._get_variable_index(variable)].value for each in slots]


def moving_averages(optimizer: Any) -> list[tuple[Any, Any]]:
    """Each variable that a built optimizer with `use_ema` updates, with its average."""
    pairs = zip(trained_variables(optimizer), optimizer._model_variables_moving_average, strict=True)
    return [(variable, average) for variable, average in pairs if average is not None]


def dataset_is_endless(dataset: Any) -> bool:
    """Also sees through `filter`, `unbatch` and the like, after which the cardinality is unknown."""
    cardinality = dataset.cardinality()
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        return bool(cardinality == tf.data.INFINITE_CARDINALITY)
    inputs = dataset._inputs()
    can_cut = type(dataset).__name__ in ("_TakeDataset", "_TakeWhileDataset")
    return bool(inputs) and not can_cut and all(map(dataset_is_endless, inputs))


def cuts_after_a_shuffle(dataset: Any, *, is_rebuilt: bool, cuts: frozenset[str] = frozenset()) -> set[str]:
    """Which of "take" and "skip" the pipeline applies to an order that changes from pass to pass."""
    kind = type(dataset).__name__.strip("_").removesuffix("Dataset").lower()
    if kind == "shuffle" and (is_rebuilt or dataset._reshuffle_each_iteration) and cuts:
        return set(cuts)
    cuts = frozenset() if kind == "cache" and not is_rebuilt else cuts | ({kind} & {"take", "skip"})
    return {cut for each in dataset._inputs() for cut in cuts_after_a_shuffle(each, is_rebuilt=is_rebuilt, cuts=cuts)}
