"""`stepkit bench`, and the peers that benchmarks/race.py compares with."""

import json
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import Command
from racers import in_stepkit, in_tensorflow
from racers.workloads import Workload
from steps import assert_close_weights, facts, fit
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from stepkit.benchmarking import rounds
from stepkit.benchmarking.report import BenchReport

RECIPE = """
import os, signal
from dataclasses import dataclass
import numpy as np, stepkit
from steps import Line

@dataclass(frozen=True)
class Config:
    batch_size: int = 2
    size: int = 8

def data(config):
    if config.batch_size == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return stepkit.Arrays(np.ones(config.size, np.float32), config.batch_size)

recipe = stepkit.Recipe(lambda _: Line(), data, Config(), options=stepkit.Options(run_dir="run"))
"""
MODEL = """
from dataclasses import dataclass
import keras, numpy as np, stepkit

@dataclass(frozen=True)
class Config:
    batch_size: int = 4

class Model(keras.Sequential):
    def fit(self, *, batch_size, **others):
        assert batch_size != 3, "no threes"
        return super().fit(batch_size=batch_size, **others)

def make(config):
    model = Model([keras.Input([3]), keras.layers.Dense(5)])
    model.compile("sgd", "mse")
    return model

arrays = np.ones([6, 3], "float32"), np.ones([6, 5], "float32")
recipe = stepkit.Recipe(make, lambda config: stepkit.Arrays(arrays, config.batch_size), Config())
"""
QUICK = ["--rounds", 2, "--seconds", 0.02]


def test_it_measures_each_setting_and_its_flags_can_be_pasted():
    Path("line.py").write_text(RECIPE)
    settings = ["--plan", "graph", "fused", "--devices", "cpu,cpu:2", "--batch-size", 4, 7, "--size", 12]
    report = json.loads(Command("bench", "line.py", *settings, *QUICK, "--json", "--profile", "trace").ends_with(0))
    assert not Path("run").exists() and not Path("runs").exists()
    assert report["versions"]["tensorflow"] == tf.__version__ and report["hardware"]["cores"] >= 1
    rows = {(each["plan"], each["devices"], each["batch_size"]): each for each in report["results"]}
    assert len(rows) == 8 and "Out of memory" in rows["graph", "cpu", 7]["error"]
    one, two, fused, _ = sound = [rows[plan, devices, 4] for plan in ("graph", "fused") for devices in ("cpu", "cpu:2")]
    for each in sound:
        assert each["examples_per_second"] == 4 * each["steps_per_second"] and len(each["rounds"]) == 2
        assert min(each[name] for name in ("compile_seconds", "peak_host_bytes", "cached_steps_per_second")) > 0
        assert sum(each["time_shares"].values()) == pytest.approx(1) and each["flops_per_step"] == 0
    assert one["time_shares"]["all_reduce"] == 0 and report["model_fit"] == []
    assert two["scaling_efficiency"] == pytest.approx(np.median(np.divide(two["rounds"], one["rounds"])) / 2)
    assert one["scaling_efficiency"] is fused["scaling_efficiency"] is None

    (trace,) = Path("trace").glob("plugins/profile/*/*.xplane.pb")
    planes = xplane_pb2.XSpace.FromString(trace.read_bytes()).planes
    assert "train" in {event.name for plane in planes for event in plane.event_metadata.values()}

    *table, last = repr(BenchReport(report)).splitlines()
    assert "examples/s" in "".join(table) and "graph, cpu, 7 failed: " in "".join(table)
    Command(*shlex.split(last.removeprefix("Fastest: stepkit"))).ends_with(0)
    fastest = max(sound, key=lambda each: each["examples_per_second"])
    assert (facts("run")["plan"], facts("run")["config"]) == (fastest["plan"], {"batch_size": 4, "size": 12})


def test_a_compiled_model_is_held_against_fit_and_the_peak():
    Path("model.py").write_text(MODEL)
    flags = ["--plan", "graph", "--batch-size", 4, 3, *QUICK, "--json"]
    report = json.loads(Command("bench", "model.py", *flags).ends_with(0))
    (ours, _), (fitted, failed), (peak,) = report["results"], report["model_fit"], report["peaks"]
    for each in (ours, fitted):
        assert (each["flops_per_step"], each["examples_per_step"]) == (4 * 2 * (2 * 3 * 5), 3)
        assert each["flops_per_second"] == pytest.approx(each["examples_per_second"] * 2 * (2 * 3 * 5))
        assert each["share_of_peak"] == each["flops_per_second"] / peak["flops_per_second"]
    assert fitted["gain"] == pytest.approx(np.median(np.divide(ours["rounds"], fitted["rounds"])))
    assert (fitted["against"], fitted["threads"]) == (0, report["hardware"]["cores"])
    assert "no threes" in failed["error"] and report["flags"].startswith("--plan graph")
    shown = repr(BenchReport(report))
    assert "Model.fit, 3 failed: AssertionError: no threes" in shown and "times as fast as Model.fit" in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plan", "fussed"], "Did you mean 'fused'"),
        (["--threads", "x"], "whole numbers"),
        (["--rounds", 0], "above 0"),
    ],
)
def test_wrong_flags_are_refused(flags, message):
    Path("line.py").write_text(RECIPE)
    assert message in Command("bench", "line.py", *flags).ends_with(2)


def test_settings_that_crowd_each_other_out_are_measured_apart(monkeypatch):
    alive = []

    class Child:
        def __init__(self, work, size, seconds):
            alive.append(self)
            self.size = size

        def turn(self):
            if sum(each.size for each in alive) > 10:
                self.close()
                raise rounds.ChildFailed("Out of memory (a GPU's)")
            return "fine"

        def close(self):
            alive[:] = [each for each in alive if each is not self]

    monkeypatch.setattr(rounds, "Child", Child)
    measured = rounds.measure([6, 6, 3, 11], rounds=2, seconds=1, tell=print)
    assert [(each.group, len(each.timings)) for each in measured] == [(1, 2), (2, 2), (1, 2), (3, 0)]


def test_the_tensorflow_peers_do_the_same_mathematics_as_stepkit():
    class Still:
        def normal(self, shape):
            return tf.reshape(tf.sin(tf.range(shape[0] * shape[1], dtype=tf.float32)), shape)

    def trainer(*more):
        keras.utils.set_random_seed(0)
        made = in_tensorflow.Trainer(workload, *more)
        made.rng = Still()
        return made

    class Step(in_stepkit.Step):
        def train(self, batch):
            real, self.rng = self.rng, Still()
            super().train(batch)
            self.rng = real

    workload = Workload("tiny", 4, 3, (2,), noise=2, width=3)
    (examples,) = workload.examples()
    ours = fit(lambda: Step(workload), list(zip(examples.reshape(3, 4, 2)))).step
    fitted, by_hand = trainer(), trainer(in_tensorflow.KernelAdam)
    model = in_tensorflow.Fitted(fitted)
    model.compile(steps_per_execution=3)
    model.fit(examples, batch_size=4, shuffle=False, verbose=0)
    in_tensorflow.epoch_by_hand(by_hand, workload, "loop")((examples,), tf.reshape(tf.range(12), [3, 4]))
    for peer in (fitted, by_hand):
        for name, model in ours.models.items():
            assert_close_weights(model, peer.models[name], tolerance=1e-6)
