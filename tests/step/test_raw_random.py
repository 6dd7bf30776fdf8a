"""Raw `tf.random.*` draws are a function of the seed, the iteration and the replica."""

import numpy as np
import pytest
import tensorflow as tf
from steps import Line, Recorder, assert_same_run, fit, floats

import stepkit


@tf.function
def outside():
    return tf.random.uniform([])


class Drawing(Line):
    def train(self, x):
        return {
            "normal": tf.random.normal([999], 3, 2),
            "truncated": tf.abs(tf.random.truncated_normal([999])) <= 2,
            "uniform": tf.random.uniform([999], 2, 4),
            "integers": tf.random.uniform([999], 0, 5, tf.int64),
            "shuffled": tf.random.shuffle(tf.range(999))[:500] / 999,
            "categorical": tf.random.categorical(tf.math.log([[0.2, 0.8]]), 999),
            "gamma": tf.random.gamma([999], [2.0, 4.0], 2.0),
            "poisson": tf.random.poisson([999], [2.0]),
            "dropout": tf.nn.dropout(tf.ones([999]), 0.25) > 0,
            "outside": outside(),
        }


@pytest.mark.slow(every_version=True)
def test_each_kind_has_its_distribution_and_resumes_exactly(devices, plan, capsys):
    options = {"data": [floats(1, 2)] * 2, "devices": devices, "plan": plan, "silence": "idle-optimizer"}
    unbroken = fit(Drawing, epochs=2, **options)
    right = {"normal": 3, "truncated": 1, "uniform": 3, "integers": 2, "shuffled": 0.5, "categorical": 0.8}
    right |= {"gamma": 1.5, "poisson": 2, "dropout": 0.75}
    assert {name: unbroken.history[0][name] for name in right} == pytest.approx(right, rel=0.07)
    assert [name for name in [*right, "outside"] if len({row[name] for row in unbroken.history}) == 1] == ["truncated"]
    fit(Drawing, steps=3, run_dir="run", **options)
    assert_same_run(fit(Drawing, epochs=2, run_dir="run", **options), unbroken)
    assert capsys.readouterr().err == ""


def drawn(draw, **options):
    return fit(type("Noting", (Recorder,), {"view": lambda *_: draw()}), [floats(1)] * 2, **options).step.seen


@pytest.mark.slow(every_version=True)
def test_ops_steps_loops_and_seeds_differ_but_ops_with_one_seed_agree():
    def draw():
        def in_a_loop(seed):
            return tf.map_fn(lambda _: tf.random.normal([], seed=seed), tf.zeros([2]))

        plain = [tf.random.normal([2], seed=seed) for seed in (None, None, 2, 1, 1)]
        return [*plain, in_a_loop(None), in_a_loop(3), in_a_loop(3)]

    seen = np.reshape([drawn(draw), drawn(draw, seed=1)], [4, 8, 2])
    assert (seen[:, [3, 6]] == seen[:, [4, 7]]).all() and len(np.unique(seen)) == 4 * 6 * 2


def test_replicas_differ():
    gap = type(
        "Gap", (Line,), {"train": lambda self, x: {"gap": tf.math.reduce_std(stepkit.gather(tf.random.normal([1])))}}
    )
    assert fit(gap, [floats(1, 2)], devices="cpu:2").history[0]["gap"] > 0


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("plan", ["xla", "fused"])
def test_it_compiles_and_a_recomputed_pass_repeats_it(plan):
    class Step(Line):
        def forward(self, x):
            return {"loss": tf.recompute_grad(lambda x: (1 + self.w) * tf.nn.dropout(x, 0.5))(x)}

    run = fit(Step, stepkit.Arrays(np.arange(64, dtype="f"), 64), plan=plan)
    assert -run.step.w.numpy() == pytest.approx(run.history[0]["loss"])
