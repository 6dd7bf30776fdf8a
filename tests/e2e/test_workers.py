"""Two real workers on loopback, which share no disk."""

import json
import re
import signal
from pathlib import Path

import pytest
import tensorflow as tf
from on_workers import run_all
from processes import RECIPES, Command
from steps import Line, checkpoints, ending, facts, fit, floats

import stepkit
from stepkit import StepkitError

SMALL = RECIPES / "small.py"


def test_the_update_is_that_of_one_device(cluster):
    workers = cluster.start(
        run_all,
        "nccl_is_asked_for_only_if_all_have_gpus",
        "the_update_is_that_of_one_device",
        "any_dtype_is_predicted",
        "examples_are_gathered_and_draws_differ",
        "an_overflow_on_one_skips_the_step_on_all",
        "each_loads_only_its_own_rows",
        "threads_stay_flat",
        WITH_GPUS="one",
    )
    for worker in workers:
        worker.ends_with(0)


def test_each_compiles_its_own_part(cluster):
    told, _ = (
        each.ends_with(0)
        for each in cluster.start(
            run_all, "compiled_workers_agree_on_a_plan_and_on_the_update", "a_step_with_variants_all_reduces_in_each"
        )
    )
    assert told.count("Trying the plan xla.") == 2 and "Passing over XLA: XLA has no AsString op." in told


def test_they_agree_on_all_that_one_decides(cluster):
    workers = cluster.start(
        run_all,
        "nccl_is_asked_for_only_if_all_have_gpus",
        "a_wait_counts_only_within_one_op",
        "hooks_and_clocks_decide_for_all",
        "state_that_differs_resumes_exactly",
        "a_fault_on_one_is_raised_by_all",
        "a_fault_inside_the_graph_releases_the_other",
        WITH_GPUS="all",
    )
    told, silent = (worker.ends_with(0) for worker in workers)
    assert "The training data differs between workers" in told and "Warning: " not in silent


def test_after_a_signal_and_a_kill_it_ends_as_an_unbroken_run(cluster):
    arguments = ["train", SMALL, "--source", "dataset", "--epochs", 8, "--save-every", 4, "--log-every", 1, "--run-dir"]
    told, silent = (worker.ends_with(0) for worker in cluster.start(*arguments, "unbroken"))
    assert "cpu on each of 2 workers" in told and "epoch" not in silent and not any(Path("elsewhere").iterdir())

    chief, other = cluster.start(*arguments, "run", DAWDLE="0.1")
    chief.wait_until(lambda: checkpoints("run"))
    other.send(signal.SIGTERM)
    other.ends_with(75)
    step = int(re.search(r"Paused by SIGTERM at step (\d+)", chief.ends_with(75))[1])
    assert checkpoints("run")[-1] == step

    chief, other = cluster.start(*arguments, "run", DAWDLE="0.1")
    chief.wait_until(lambda: checkpoints("run")[-1] > step)
    other.send(signal.SIGKILL)
    output = chief.ends_with(1)
    assert "has failed or cannot be reached" in output and "Traceback" not in output
    assert facts("run")["status"] == "failed"

    step = checkpoints("run")[-1]
    told, _ = (worker.ends_with(0) for worker in cluster.start(*arguments, "run", "--keep", 5))
    assert f"Resuming at step {step}," in told and "Warning: " not in told
    assert ending("run") == ending("unbroken")


def test_a_run_moves_from_one_machine_to_two_and_outlives_its_chief(cluster):
    source = "import stepkit, time, os\nfrom steps import Line, floats\n"
    hook = "lambda *_: time.sleep(float(os.environ.get('DAWDLE', 0)))"
    Path("line.py").write_text(f"{source}recipe = stepkit.Recipe(Line, [floats(1, 2, 6)], hooks=[{hook}])")
    arguments = ["train", Path("line.py").absolute(), "--run-dir", "run", "--epochs"]
    Command(*arguments, 1).ends_with(0)
    chief, other = cluster.start(*arguments, 1000, DAWDLE="0.1")
    chief.wait_until(lambda: checkpoints("run")[-1] > 2)
    chief.send(signal.SIGKILL)
    output = other.ends_with(1)
    assert "Worker 0 (127.0.0.1:2001) has failed" in output and "Traceback" not in output
    total = checkpoints("run")[-1] + 2
    assert "devices was cpu on each of 2 workers and is now cpu:3" in Command(
        *arguments, total, "--devices", "cpu:3"
    ).ends_with(0)
    assert stepkit.load("run").w.numpy() == pytest.approx(-3 * total)


@pytest.mark.parametrize("where", ["graph", "hook", "prediction"])
def test_a_stuck_worker_ends_the_other(cluster, where):
    Path("stuck.py").write_text(
        """
import os, time
import tensorflow as tf
import stepkit

def stick(where):
    time.sleep(600 * (os.environ.get("STUCK_IN") == where))
    return 0.0

class Step(stepkit.TrainStep):
    def train(self, x):
        return {"x": x + tf.py_function(lambda: stick("graph"), [], tf.float32)}

    def predict(self, x):
        return x + tf.ensure_shape(tf.py_function(lambda: stick("prediction"), [], tf.float32), [])

def hook(step, epoch):
    return {"slept": stick("hook"), "x": stepkit.predict(step, [tf.ones([2])])}

recipe = stepkit.Recipe(Step, [[1.0, 2.0]], hooks=[hook])
"""
    )
    arguments = ["train", Path("stuck.py").absolute(), "--peer-timeout", "6s"]
    chief, _ = cluster.worker(0, *arguments), cluster.worker(1, *arguments, STUCK_IN=where)
    output = chief.ends_with(1)
    assert "has not answered for 6 s" in output and "Traceback" not in output


@pytest.mark.parametrize("index", [0, 1])
def test_a_worker_that_never_comes_ends_the_other(cluster, index):
    assert "did not all connect" in cluster.worker(index, "train", SMALL, "--peer-timeout", "2s").ends_with(1)


def config(jobs, kind="worker", index=0):
    cluster = {job: [f"127.0.0.1:{port + 1}" for port in range(count)] for job, count in jobs.items()}
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})


@pytest.mark.parametrize(
    ("tf_config", "devices", "message"),
    [
        ("{'cluster': 1}", "auto", "TF_CONFIG cannot be read"),
        ('{"cluster": 1}', "auto", "TF_CONFIG cannot be read"),
        (config({"worker": 2, "ps": 1}), "auto", "the job 'ps'"),
        (config({"worker": 2}, "evaluator"), "auto", "the job 'evaluator'"),
        (config({"worker": 2}, index=2), "auto", "a task that is in its cluster"),
        (config({"chief": 1, "worker": 1}), "auto", "already started without them"),
        (config({"worker": 2}), "cpu:2", "a worker has one CPU device"),
        (config({"worker": 2}), "gpu:0", "There is no gpu:0"),
        (config({"worker": 2}), tf.distribute.OneDeviceStrategy("/cpu:0"), "each would train by itself"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused_with_the_fix(monkeypatch, tf_config, devices, message):
    monkeypatch.setenv("TF_CONFIG", tf_config)
    with pytest.raises(StepkitError, match=message):
        fit(Line, [floats(1)], devices=devices)


def test_a_cluster_of_one_is_one_machine(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", config({"worker": 1}))
    assert fit(Line, [floats(1, 3)]).step.w.numpy() == -2
