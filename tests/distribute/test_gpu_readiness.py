"""What can be told about a GPU without one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Line, Recurrent, assert_close_weights, fit, floats
from tagger import Tagger, batches_of, sentences
from tensorflow.python.framework import config, kernels

import stepkit
from stepkit import StepkitError
from stepkit.compat.advice import explaining_tensorflow
from stepkit.distribute import cudnn_rnns, devices
from stepkit.distribute.clusters import cluster
from stepkit.plans import loops


class Wide(Tagger):
    """It uses all that stepkit adds to a graph."""

    def train(self, batch):
        self.rng.normal([1])
        gathered = [stepkit.gather(tf.cast(batch[0], dtype)) for dtype in (tf.int32, tf.bool, tf.bfloat16)]
        logs = super().train(batch) if self.every(2) else {}
        return {**logs, "gathered": gathered}

    def forward(self, batch):
        ids, targets = batch
        outputs = tf.cast(self.model(ids), tf.float32)
        return {"loss": [stepkit.Weighted(outputs - targets, ids > 0), outputs]}


@pytest.mark.slow
def test_collectives_have_dtypes_and_ops_have_kernels_that_a_gpu_takes(monkeypatch):
    reduced, graphs, optimise = set(), [], loops.traced

    class Noting(tf.distribute.ReductionToOneDevice):
        def reduce_implementation(self, op, value, *more, **options):
            reduced.add(value.values[0].dtype.name)
            return super().reduce_implementation(op, value, *more, **options)

    monkeypatch.setattr(loops, "traced", lambda *given: graphs.append(optimise(*given)) or graphs[-1])
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"], Noting())
    monkeypatch.setattr(strategy, "reduce", None)  # It copies to the host.
    fit(lambda: Wide(micro_batches=2), batches_of(sentences(8), 4), devices=strategy, precision="mixed_float16")
    assert reduced == {"float32", "float64", "int64"}

    (graph,) = (each.graph.as_graph_def() for each in graphs)
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    assert {node.op for node in nodes} >= {"IsFinite", "UnsortedSegmentMax"}
    assert not any("TensorScatter" in node.op for node in nodes)  # A deterministic GPU leaves it to the host.
    assert {(node.op, str(dict(node.attr).get("T"))) for node in nodes if not has_gpu_kernel(node)} == set()


def has_gpu_kernel(node):
    def fits(constraint):
        given = node.attr[constraint.name]
        return {*given.list.type, given.type} - {0} <= set(constraint.allowed_values.list.type)

    registered = kernels.get_registered_kernels_for_op(node.op).kernel
    return any(each.device_type in ("GPU", "DEFAULT") and all(map(fits, each.constraint)) for each in registered)


def test_a_nan_stays_in_its_own_logged_value(devices):
    class Sometimes(stepkit.TrainStep):
        def train(self, x):
            if self.every(2):
                return {"late": 2 * x, "bad": x * np.nan, "x": x}
            return {"x": x, "early": 3 * x, "huge": x * np.inf}

    row = fit(Sometimes, [floats(1, 3), floats(5, 7)], devices=devices).history[0]
    np.testing.assert_equal([row[name] for name in ("x", "early", "late", "huge", "bad")], [4, 6, 12, np.inf, np.nan])


def test_batch_norm_stays_finite_on_one_value_a_channel_or_none(monkeypatch, plan):
    def as_cudnn(x, *more, **options):
        y, mean, variance = kernel(x, *more, **options)
        return y, mean, tf.where(tf.shape(x)[0] > 1, variance, np.nan)

    class Normed(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.BatchNormalization(momentum=0.5)

        def train(self, x):
            self.norm(x[x > 0][:, None, None, None], training=True)

    kernel = tf.compat.v1.nn.fused_batch_norm
    monkeypatch.setattr(tf.compat.v1.nn, "fused_batch_norm", as_cudnn)
    norm = fit(Normed, [floats(4, 0), floats(0, 0), floats(2, 6)], plan=plan).step.norm
    assert (norm.moving_mean.numpy(), norm.moving_variance.numpy()) == pytest.approx((3, 2.25))


@pytest.mark.slow
def test_cudnns_rnns_never_get_an_empty_share(monkeypatch):
    def as_cudnn(layer, sequences, initial_state, mask, training=False):
        has_a_step = tf.size(sequences) > 0 if mask is None else tf.reduce_any(mask)
        with tf.control_dependencies([tf.Assert(has_a_step, ["cuDNN refuses"])]):
            return keras.layers.RNN.inner_loop(layer, tf.identity(sequences), initial_state, mask, training)

    batches = [np.array([[1, 0]])]
    whole = fit(Recurrent, batches, plan="eager").step.model
    monkeypatch.setattr(cudnn_rnns, "_has_gpu", lambda: True)
    for kind in (keras.layers.LSTM, keras.layers.GRU):
        monkeypatch.setattr(kind, "inner_loop", as_cudnn)
    for plan in ("graph", "eager"):
        assert_close_weights(fit(Recurrent, batches, devices="cpu:2", plan=plan).step.model, whole)


def test_nccl_needs_a_gpu_of_its_own_for_every_replica(monkeypatch):
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(2)]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: gpus)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus[1:])

    def worker(host, visible, parts=None):
        monkeypatch.setattr(cluster.socket, "gethostname", lambda: host)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda gpu: parts)
        return cluster.own_gpus()

    others = [worker("b", ""), worker("a", "1,0"), worker("a", "3,1"), worker("b", "", parts=[1, 2]), []]
    assert [cluster.can_use_nccl([worker("a", ""), each]) for each in others] == [True, True, False, False, False]


def test_a_gpu_that_tensorflow_cannot_use_is_named(monkeypatch, capsys):
    monkeypatch.setattr(devices, "gpu_expected", lambda: True)
    fit(Line, [floats(1)])
    assert "has a GPU that TensorFlow cannot use" in capsys.readouterr().err


def test_determinism_lasts_as_long_as_the_run():
    hook = lambda *_: {"is_on": config.is_op_determinism_enabled()}  # noqa: E731
    assert [fit(Line, [floats(1)], hooks=[hook], deterministic=on).history[0]["is_on"] for on in (True, False)] == [
        1,
        0,
    ]


def test_running_out_of_memory_gets_advice():
    class Greedy(Line):
        def forward(self, x):
            return {"loss": self.w * tf.cumsum(tf.fill([2**26, tf.cast(x[0], tf.int32) * 2**22], x[0]))}

    with pytest.raises(StepkitError, match=r"^Out of memory \(OOM when allocating.*micro_batches.*precision"):
        fit(Greedy, [floats(1)])


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            tf.errors.UnimplementedError(
                None,
                None,
                "Detected at node gradient_tape/ResizeNearestNeighborGrad defined at (most recent call last):\n"
                "A deterministic GPU implementation of ResizeNearestNeighborGrad is not currently available.",
            ),
            "gradient_tape/ResizeNearestNeighborGrad cannot run.*bilinear",
        ),
        (LookupError("No gradient defined for operation 'a' (op type: CudnnRNNBackpropV3)"), "use_cudnn=False"),
    ],
)
def test_errors_that_only_a_gpu_raises_get_the_way_out(error, message):
    with pytest.raises(StepkitError, match=message), explaining_tensorflow():
        raise error


def test_an_error_of_the_user_passes_as_it_is():
    with pytest.raises(KeyError, match="mine"), explaining_tensorflow():
        raise KeyError("mine")


def test_stepkit_makes_no_int32_variable():
    step = fit(Line, [np.ones(2, np.float32)], precision="mixed_float16").step
    own = [step.iteration, step.rng.state, *vars(step.optimizer.loss_scaling).values()]
    assert {each.dtype.name for each in own} == {"int64", "float32"}
