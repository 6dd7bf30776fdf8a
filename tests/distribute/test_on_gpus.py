"""For whoever has a GPU: `uv run --extra cuda pytest -m gpu -n 0`. Those for two GPUs are skipped on one."""

import numpy as np
import pytest
import tensorflow as tf
from steps import Half, Pair, Recurrent, assert_close_weights, assert_same_run, fit, floats, gan_recipe, points
from tagger import Tagger, assert_matches, batches_of, by_hand, sentences

import stepkit

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["gpu:0", "gpu:0,1"])
def devices(request):
    if len(tf.config.get_visible_devices("GPU")) < len(request.param.split(",")):
        pytest.skip(f"needs {request.param}")
    return request.param


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_update_is_that_of_a_hand_written_loop(devices, micro_batches):
    batches, normalises = batches_of(sentences(11), 5), micro_batches == 1
    run = fit(lambda: Tagger(normalises, micro_batches), batches, epochs=3, devices=devices)
    assert "GPU" in run.step.model.weights[0].value.device
    assert_matches(run, by_hand(batches, 3, normalises))


@pytest.mark.parametrize("plan", ["xla", "fused"])
@pytest.mark.parametrize("devices", ["gpu:0"], indirect=True)
def test_a_compiled_plan_trains_as_graph_does(devices, plan):
    compiled, plain = (fit(Pair, stepkit.Arrays(points(), 8), epochs=2, plan=each) for each in (plan, "graph"))
    assert_close_weights(compiled.step.encoder, plain.step.encoder)


def test_cudnns_rnns_take_a_single_and_an_empty_share(devices):
    found, right = (fit(lambda: Recurrent(False), [np.array([[1, 0]])], devices=each) for each in (devices, "gpu:0"))
    assert_close_weights(found.step.model, right.step.model)


def test_a_deterministic_run_resumes_exactly(devices):
    options = {"devices": devices, "deterministic": True}
    stepkit.train(gan_recipe(), steps=7, run_dir="run", **options)
    resumed, unbroken = (stepkit.train(gan_recipe(), epochs=3, run_dir=each, **options) for each in ("run", None))
    assert_same_run(resumed, unbroken)


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_trains_as_float32_does(devices, precision):
    data = stepkit.Arrays(points(8) / 4, 4)
    mixed, plain = (fit(Pair, data, epochs=2, devices=devices, precision=each) for each in (precision, None))
    assert_close_weights(mixed.step.encoder, plain.step.encoder, tolerance=0.01)


def test_an_overflow_on_one_skips_the_step_on_all(devices):
    run = fit(Half, [floats(0.5, 1000), floats(0.25, 0.75)], devices=devices, precision="mixed_float16")
    assert (run.step.w.numpy(), run.history[0]["optimizer_skipped_steps"]) == (-0.5, 1)


def test_a_checkpoint_moves_between_the_cpu_and_gpus(devices):
    data = stepkit.Arrays(points(), 4)
    for epochs, each in enumerate(["cpu", devices, "cpu"], 1):
        run = fit(Pair, data, epochs=epochs, devices=each, run_dir="run")
    assert_close_weights(run.step.encoder, fit(Pair, data, epochs=3, devices="cpu").step.encoder)


def test_running_out_of_memory_gets_advice(devices):
    class Greedy(Half):
        def forward(self, x):
            return {"loss": self.w * tf.cumsum(tf.fill([2**20, tf.cast(x[0], tf.int32) * 2**20], x[0]))}

    with pytest.raises(stepkit.StepkitError, match="micro_batches"):
        fit(Greedy, [np.ones(2, np.float32)], devices=devices)
