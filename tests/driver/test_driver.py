"""Options, hooks, loggers, and how a run ends."""

import dataclasses
import os
import random
import signal
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Line, Recorder, checkpoints, facts, fit, floats, stored_history

import stepkit
from stepkit import Options, Recipe, StepkitError, Stop

DATA = [floats(1, 1)] * 3


@pytest.mark.parametrize(
    ("defaults", "given", "steps"),
    [
        ({}, {}, 3),
        ({"epochs": 2}, {}, 6),
        ({"epochs": 1}, {"steps": 7}, 7),
        ({"steps": 2}, {"epochs": 2}, 6),
        ({}, {"epochs": 2, "steps": 4}, 4),
        ({}, {"epochs": 1, "steps": 9}, 3),
        ({"epochs": 2}, {"epochs": 0}, 0),
        ({"epochs": 2}, {"steps": 0}, 0),
    ],
)
def test_whichever_total_comes_first_ends_the_run(defaults, given, steps):
    run = stepkit.train(Recipe(Line, DATA, options=Options(**defaults)), **given)
    assert (run.step.w.numpy(), len(run.history), run.status) == (-steps, steps // 3, "finished")


def test_with_no_folder_nothing_is_written(tmp_path):
    assert fit(Line, DATA).dir is None
    assert not list(tmp_path.iterdir())


def test_a_run_ended_within_an_epoch_prints_that_part_and_saves(capsys):
    hooked = []
    run = fit(Line, DATA, steps=5, run_dir="run", hooks=[lambda _, epoch: hooked.append(epoch.number)])
    assert (hooked, len(run.history), checkpoints("run")) == ([1], 1, [3, 5])
    assert "part of epoch 2  step 5  loss -3.5" in capsys.readouterr().out


def test_parts_get_the_config_and_are_seeded():
    drawn = []

    def part(result):
        def make(config):
            drawn.append(
                (
                    config,
                    random.random(),
                    np.random.rand(),
                    float(tf.random.uniform([])),
                    float(keras.random.uniform([])),
                )
            )
            return result()

        return make

    class Evaluating(Line):
        evaluate = Line.forward

    fit(part(Evaluating), part(lambda: DATA), eval_data=part(lambda: DATA), config={"a": 1})
    assert drawn[0] == drawn[1] == drawn[2] and drawn[0][0] == {"a": 1}


def test_a_hook_sees_the_epoch_after_evaluation_and_before_its_save(devices):
    epochs = []

    class Evaluating(Line):
        evaluate = Line.forward

    def reset(step, epoch):
        assert epoch.iteration not in checkpoints(epoch.run_dir)
        step.w.assign(10.0)
        return {"doubled": 2 * epoch.metrics["val_loss"], "vector": tf.constant([1, 2])}

    hooks = [reset, lambda _, epoch: epochs.append(epoch)]
    run = fit(Evaluating, DATA, eval_data=DATA, hooks=hooks, epochs=2, devices=devices, run_dir="run")
    assert [(each.number, each.iteration, each.metrics["doubled"]) for each in epochs] == [(1, 3, -6), (2, 6, 14)]
    assert [each.history for each in epochs] == [run.history[:1], run.history]
    assert run.history == stored_history("run") and run.history[0]["vector/1"] == 2
    assert stepkit.load("run", recipe=Recipe(Evaluating, DATA)).w.numpy() == 10
    with pytest.raises(dataclasses.FrozenInstanceError):
        epochs[0].number = 5


def test_a_hook_may_change_the_learning_rate_and_plain_attributes(devices):
    class Scaled(Line):
        factor = 1.0

        def forward(self, x):
            return {"loss": self.factor * self.w * x}

    def change(step, epoch):
        step.optimizer.learning_rate, step.factor = 0.5, 20.0

    assert fit(Scaled, DATA, epochs=2, hooks=[change], devices=devices).step.w.numpy() == -33


def test_a_stopped_run_is_saved_and_stays_stopped(capsys):
    hooks = [lambda _, epoch: Stop("enough [x]") if epoch.number == 2 else None, lambda *_: {"later": 1}]
    run = fit(Line, DATA, epochs=5, hooks=hooks, run_dir="run")
    assert (run.status, facts("run")["status"], checkpoints("run"), run.history[-1]["later"]) == (
        "stopped",
        "stopped",
        [3, 6],
        1,
    )
    again = fit(Line, DATA, epochs=9, run_dir="run")
    assert (again.status, again.step.w.numpy()) == ("stopped", -6)
    assert "enough [x]. It stays stopped" in capsys.readouterr().out


def test_a_hook_that_returns_something_else_is_named(capsys):
    def wants_to_stop(step, epoch):
        return True

    assert len(fit(Line, DATA, epochs=2, hooks=[wants_to_stop]).history) == 2
    assert capsys.readouterr().err.count("wants_to_stop returned a bool") == 1


def test_loggers_get_each_log_point_once():
    logged = []
    fit(Line, DATA, epochs=2, log_every=2, loggers=[lambda values, iteration: logged.append((iteration, values))])
    assert [(iteration, values["loss"]) for iteration, values in logged] == [(2, -0.5), (3, -1), (4, -3), (6, -4)]
    assert logged[0][1] == {"loss": -0.5, "optimizer_lr": 1}


def test_intervals_of_time():
    logged = []
    fit(
        Line,
        DATA,
        log_every="0.000001s",
        save_every="0.000001s",
        run_dir="a",
        loggers=[lambda _, at: logged.append(at)],
    )
    assert logged[0] == checkpoints("a")[0] == 1
    fit(Line, DATA, save_every="1h30m", run_dir="b")
    assert checkpoints("b") == [3]


@pytest.mark.parametrize("faulty", ["logger", "samples"])
def test_a_fault_in_reporting_costs_no_training(faulty):
    def fail(*_):
        raise ConnectionError

    step = type("Sampling", (Line,), {"samples": fail} if faulty == "samples" else {})
    with pytest.raises(ConnectionError):
        fit(step, DATA, epochs=2, run_dir="run", loggers=[fail] if faulty == "logger" else [])
    assert (checkpoints("run"), facts("run")["status"]) == ([3], "failed")


def test_calls_grow_to_many_steps_and_shrink_to_the_time_that_people_wait(monkeypatch):
    from stepkit.distribute.coordinator import Coordinator
    from stepkit.driver import timing

    class Clocked:
        is_cold, traces, now, cost = False, 0, 0.0, 0.001
        task = SimpleNamespace(setup=SimpleNamespace(coordinator=Coordinator()))
        wait, done, waited = dict, 0, 0.0

        def advance(self, n):
            self.now += n * self.cost
            return n

    plan = Clocked()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: plan.now)
    sizer = timing.CallSizer(plan)
    lengths = [sizer.advance() for _ in range(8)]
    assert lengths[0] == 1 and 100 < lengths[-1] <= 1000 and sizer.advance(None, 5) == 5
    plan.cost = 2.0
    assert [sizer.advance(), sizer.advance()][1] == 1


def signal_at(iteration, number):
    return lambda _, at: os.kill(os.getpid(), number) if at == iteration else None


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "paused"), (signal.SIGUSR1, "paused")]
)
def test_a_signal_saves_and_leaves_the_handlers_as_they_were(number, status):
    before = signal.getsignal(number)
    run = fit(Line, DATA, epochs=3, log_every=1, loggers=[signal_at(4, number)], run_dir="run")
    assert (run.status, facts("run")["status"], checkpoints("run")) == (status, status, [3, 4])
    assert signal.getsignal(number) is before
    assert fit(Line, DATA, epochs=3, run_dir="run").history == fit(Line, DATA, epochs=3).history


@pytest.mark.slow(every_version=True)
def test_a_signal_gives_up_a_long_evaluation_which_the_resume_does_again():
    class Evaluating(Line):
        evaluate = Line.forward

    def never_ending(seed):
        for count in range(10**9):
            if count == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.01)
            yield DATA[0]

    run = fit(Evaluating, DATA, eval_data=stepkit.EachPass(never_ending), run_dir="run")
    assert (run.status, run.history, checkpoints("run")) == ("paused", [], [3])
    resumed = fit(Evaluating, DATA, eval_data=DATA, run_dir="run")
    assert resumed.history == fit(Evaluating, DATA, eval_data=DATA).history
    assert os.listdir("run/checkpoints") == ["000000003"]  # noqa: PTH208
    assert fit(Evaluating, DATA, eval_data=DATA, run_dir="run").history == resumed.history


def test_max_time_pauses_but_always_gets_somewhere():
    statuses = [fit(Line, DATA, max_time="0.001s", run_dir="run").status for _ in range(3)]
    assert (statuses, checkpoints("run")) == (["paused", "paused", "finished"], [1, 2, 3])


def test_trains_outside_the_main_thread():
    runs = []
    thread = threading.Thread(target=lambda: runs.append(fit(Line, DATA)))
    thread.start()
    thread.join()
    assert runs[0].status == "finished"


def scores(*values):
    return [lambda _, epoch: {"score": values[epoch.number - 1]}]


def test_keep_rotates_and_spares_the_best():
    hooks = scores(np.nan, 2, 1, np.nan, 1, 3, -np.inf)
    fit(Line, DATA, epochs=4, hooks=hooks, best="min:score", keep=2, run_dir="run")
    fit(Line, DATA, epochs=7, hooks=hooks, best="min:score", keep=2, run_dir="run")
    assert checkpoints("run") == [9, 18, 21]
    assert [stepkit.load("run", which, recipe=Recipe(Line, DATA)).w.numpy() for which in ("best", "last")] == [-9, -21]


def test_patience_counts_across_a_resume():
    options = {"hooks": scores(1, 3, 2, np.nan, 3, 9), "best": "max:score", "patience": 3, "run_dir": "run"}
    assert fit(Line, DATA, steps=10, **options).status == "finished"
    run = fit(Line, DATA, epochs=6, **options)
    assert (run.status, len(run.history)) == ("stopped", 5)


def test_a_mistyped_best_is_found_in_the_first_epoch_which_is_saved():
    with pytest.raises(StepkitError, match=r"'los'.*Did you mean 'loss'"):
        fit(Line, DATA, epochs=3, best="min:los", run_dir="run")
    assert checkpoints("run") == [3]
    assert len(fit(Line, DATA, epochs=3, best="min:loss", run_dir="run").history) == 3


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("options", [{}, {"save_every": 1}, {"steps": 5}])
def test_divergence_is_named_and_never_saved(options):
    data = stepkit.Arrays(floats(1, 1, 1, 1, np.inf, 1), 1, shuffle=False)
    with pytest.raises(StepkitError, match=r"diverged by step [56]: w is not finite"):
        fit(Line, data, steps_per_epoch=3, run_dir="run", **{"epochs": 3, **options})
    assert facts("run")["status"] == "diverged"
    assert stepkit.load("run", recipe=Recipe(Line, data)).w.numpy() == (-4 if "save_every" in options else -3)


def test_a_hook_cannot_get_non_finite_weights_saved():
    with pytest.raises(StepkitError, match="diverged"):
        fit(Line, DATA, hooks=[lambda step, _: step.w.assign(np.nan)], run_dir="run")
    assert checkpoints("run") == []


def test_variables_that_are_meant_to_be_huge_or_infinite_are_no_divergence():
    class Masked(Line):
        def __init__(self):
            super().__init__()
            self.lowest, self.huge = tf.Variable(np.inf), tf.Variable([3e38, 3e38])

    assert fit(Masked, DATA).status == "finished"


@dataclass
class Clashing:
    seed: int = 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Options(epochs=-1), "epochs is -1"),
        (lambda: Options(steps=2.5), "whole number"),
        (lambda: Options(steps_per_epoch=0), "1 or more"),
        (lambda: Options(keep=0), "keep is 0"),
        (lambda: Options(seed=2**32), "below"),
        (lambda: Options(plan="eagre"), "Did you mean 'eager'"),
        (lambda: Options(save_every="often"), "500, or a time"),
        (lambda: Options(log_every=0), "above 0"),
        (lambda: Options(max_time="10 parsecs"), "1h30m"),
        (lambda: Options(best="loss"), "min:val_loss"),
        (lambda: Options(restore="a=b=c"), "encoder=backbone"),
        (lambda: Options(restore="a,,b"), "each once"),
        (lambda: Options(run_dir="hdfs:/host/run"), "lost a slash"),
        (lambda: fit(Recorder, DATA, epoch=1), "Did you mean 'epochs'"),
        (lambda: fit(Recorder, DATA, patience=1), "Set best"),
        (lambda: fit(Recorder, DATA, devices="tpu"), "cpu:2"),
        (lambda: fit(Recorder, DATA, devices="gpu:0"), "no gpu:0"),
        (lambda: fit(Recorder, DATA, devices="cpu:9"), "already started with 3"),
        (lambda: fit(Recorder, DATA, threads=7), "already started with 1"),
        (lambda: stepkit.train(Recorder), "stepkit.Recipe"),
        (lambda: Recipe(Line(), DATA), "Pass the class"),
        (lambda: Recipe(Line, DATA, config=Clashing), "Pass an instance"),
        (lambda: Recipe(Line, DATA, hooks=print), "list of functions"),
        (lambda: Recipe(Line, DATA, hooks=[lambda epoch: None]), r"f\(step, epoch\)"),
        (lambda: Recipe(Line, DATA, options={"epochs": 1}), "stepkit.Options"),
    ],
)
def test_wrong_use_gets_the_cause_and_the_fix(make, message):
    with pytest.raises(StepkitError, match=message):
        make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.distribute.OneDeviceStrategy("/cpu:1"),
        lambda: tf.distribute.MirroredStrategy(["/cpu:1", "/cpu:2"], tf.distribute.ReductionToOneDevice()),
    ],
)
def test_a_strategy_from_python(make):
    run = fit(Line, stepkit.Arrays(floats(1, 2, 6), 3), devices=make(), run_dir="run")
    assert run.step.w.numpy() == -3 and "CPU:1" in run.step.w.device


def test_the_precision_policy_is_left_as_it_was_found():
    def make():
        keras.config.set_dtype_policy("mixed_bfloat16")
        return Line()

    fit(make, DATA)
    assert keras.config.dtype_policy().name == "float32"


def test_a_slip_in_the_flags_of_a_resume_deletes_no_checkpoint():
    fit(Line, DATA, epochs=7, best="max:loss", keep=6, run_dir="run")
    with pytest.raises(StepkitError, match="Did you mean 'loss'"):
        fit(Line, DATA, epochs=8, best="max:los", run_dir="run")
    assert checkpoints("run") == [3, 9, 12, 15, 18, 21, 24]
    fit(Line, DATA, epochs=9, keep=1, run_dir="run")
    assert checkpoints("run") == [3, 27]


def test_an_update_under_a_tensor_branch_gets_the_fix_on_several_devices():
    class Branching(Line):
        def train(self, x):
            if self.iteration < 2:
                stepkit.minimize(self.forward, x, {"loss": (self.w, self.optimizer)})

    assert fit(Branching, DATA).step.w.numpy() == -2
    with pytest.raises(StepkitError, match=r"self\.every\(k\)"):
        fit(Branching, DATA, devices="cpu:2")
