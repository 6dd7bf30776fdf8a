"""What a `Writer` is told, and that no other logger is."""

import json
import math
import re
import shutil
import signal
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from processes import ROOT
from steps import Line, checkpoints, facts, fit, floats

import stepkit
from stepkit import StepkitError
from stepkit.base.typed.trackers import parse_log
from stepkit.cli.flags import parse_flags
from stepkit.report.loggers.writer import Writer

DATA = [floats(1, 1)] * 3


@dataclass
class Config:
    width: int = 1


class Painting(Line):
    def __init__(self, config=None):
        super().__init__()

    def samples(self):
        return {"dot": np.zeros((1, 2, 2))}


class Ear(Writer):
    def __init__(self):
        self.heard = []

    def on_start(self, run):
        self.run, self.earlier = run, list(run.earlier())
        self.heard.append("start")

    def __call__(self, values, iteration):
        self.heard.append((iteration, values["loss"]))

    def on_samples(self, samples, iteration):
        self.samples = samples
        self.heard.append((iteration, *samples))

    def on_end(self, status):
        self.heard.append(status)


def listen(step=Painting, config=None, loggers=(), **options):
    fit(step, DATA, config=config, loggers=[ear := Ear(), *loggers], **options)
    return ear


def fail(*_):
    raise ValueError("broken")


@pytest.mark.parametrize("run_dir", [None, "runs/a"])
def test_it_hears_the_whole_run_in_order(run_dir):
    ear = listen(config=Config(3), steps=4, log_every=2, seed=7, run_dir=run_dir)
    assert ear.heard == ["start", (2, -0.5), (3, "dot"), (3, -1), (4, "dot"), (4, -3), "finished"]
    assert ear.samples["dot"].startswith(b"\x89PNG")
    run = ear.run
    assert (run.config, run.iteration, ear.earlier) == ({"width": 3}, 0, [])
    assert (run.name, run.dir) == (("a", Path(run_dir)) if run_dir else ("Painting", None))
    assert (run.options["seed"], run.options["plan"], run.options["devices"]) == (7, "graph", "cpu")


def test_samples_are_not_drawn_for_a_writer_that_takes_none():
    assert fit(type("Faulty", (Line,), {"samples": fail}), DATA, loggers=[Writer()]).status == "finished"


def test_a_logger_with_members_of_the_same_names_is_only_called():
    class Old:
        on_start, on_samples, on_end = fail, [], fail

        def __call__(self, values, iteration):
            called.append(iteration)

    called, anything = [], mock.Mock(spec=["on_start", "on_samples", "on_end"])
    fit(Painting, DATA, loggers=[Old(), anything], run_dir="run")
    assert called == [3] and anything.call_count == 1 and anything.method_calls == []
    assert "id" not in facts("run")


@pytest.mark.parametrize(
    ("status", "arguments", "error"),
    [
        ("stopped", {"hooks": [lambda *_: stepkit.Stop()]}, None),
        ("paused", {"hooks": [lambda *_: signal.raise_signal(signal.SIGTERM)]}, None),
        ("interrupted", {"hooks": [lambda *_: signal.raise_signal(signal.SIGINT)]}, None),
        ("diverged", {"hooks": [lambda step, _: step.w.assign(math.nan)]}, stepkit.Diverged),
        ("failed", {"hooks": [fail]}, ValueError),
    ],
)
def test_the_end_comes_once_and_after_the_last_save(status, arguments, error):
    class Checking(Writer):
        def on_end(self, status):
            ends.append((status, facts("run")["status"], checkpoints("run")))

    ends = []
    with pytest.raises(error) if error else nullcontext():
        fit(Line, DATA, epochs=2, loggers=[Checking()], run_dir="run", **arguments)
    assert ends == [(status, status, [] if status == "diverged" else [3])]


def test_a_start_with_nothing_to_train_tells_of_the_run_as_it_is():
    fit(Line, DATA, epochs=3, hooks=[lambda *_: signal.raise_signal(signal.SIGTERM)], run_dir="run")
    first, again = listen(Line, epochs=1, run_dir="run"), listen(Line, epochs=1, run_dir="run")
    assert first.heard == ["start", "paused"] and first.run.options["epochs"] == 3
    assert first.run.id == again.run.id and [step for step, _, _ in first.earlier] == [3]


def test_a_faulty_writer_costs_the_others_nothing_and_hides_no_error(capsys):
    faulty, ear = type("Faulty", (Writer,), {"on_end": lambda *_: 1 / 0})(), Ear()
    with pytest.raises(ZeroDivisionError):
        fit(Line, DATA, loggers=[faulty, ear], run_dir="run")
    assert ear.heard[-1] == facts("run")["status"] == "finished"
    with pytest.raises(ValueError, match="broken"):
        fit(Line, DATA, loggers=[faulty, ear], hooks=[fail])
    assert ear.heard[-1] == "failed" and "on_end has failed too, with ZeroDivisionError" in capsys.readouterr().err


def test_only_those_that_have_started_are_ended():
    before, faulty, after = Ear(), type("Faulty", (Ear,), {"on_start": fail})(), Ear()
    with pytest.raises(ValueError, match="broken"):
        fit(Line, DATA, loggers=[before, faulty, after])
    assert (before.heard, faulty.heard, after.heard) == (["start", "failed"], [], [])


def test_the_values_arrive_although_the_samples_fail():
    with pytest.raises(ValueError, match="broken"):
        fit(type("Faulty", (Line,), {"samples": fail}), DATA, loggers=[ear := Ear()])
    assert ear.heard == ["start", (3, -1), "failed"]


@pytest.mark.slow(every_version=True)
def test_the_id_follows_the_run():
    first = listen(config=Config(), run_dir="run").run.id
    fit(Painting, DATA, config=Config(), epochs=2, run_dir="run")
    shutil.move("run", "moved")
    assert listen(config=Config(2), epochs=3, allow_changes=True, run_dir="moved").run.id == first
    others = [listen(init_from="moved", run_dir="tuned"), listen(fresh=True, run_dir="moved"), listen(), listen()]
    assert len({first, *(each.run.id for each in others)}) == 5


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(("change", "is_kept"), [({}, True), ({"config": Config(2)}, False), ({"seed": 1}, False)])
def test_before_the_first_checkpoint_only_the_same_start_is_the_same_run(change, is_kept):
    class Exploding(Painting):
        def forward(self, x):
            return {"loss": self.w * x * math.inf}

    with pytest.raises(stepkit.Diverged):
        fit(Exploding, DATA, config=Config(), loggers=[first := Ear()], run_dir="run")
    arguments = {"config": Config(), "run_dir": "run"} | change
    fit(Painting, DATA, **arguments)
    assert (listen(**arguments).run.id == first.run.id) == is_kept


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("run_dir", ["run", "memory:/{}/run"])
def test_earlier_has_what_the_checkpoint_has_seen(run_dir, tmp_path):
    options = {"log_every": 2, "hooks": [lambda *_: {"third": 1 / 3, "far": math.inf}]}
    options["run_dir"] = run_dir.format(tmp_path)
    first = listen(epochs=2, **options)
    ear = listen(epochs=3, **options)
    assert (ear.run.id, ear.run.name, ear.run.iteration) == (first.run.id, "run", 6)
    assert [(step, values["loss"], samples) for step, values, samples in ear.earlier] == [
        (2, -0.5, {}),
        (3, -1, ear.samples),
        (4, -3, {}),
        (6, -4, ear.samples),
    ]
    assert ear.earlier[1][1] == {"loss": -1, "optimizer_lr": 1, "third": 1 / 3, "far": math.inf}


def test_earlier_leaves_out_repeated_steps_and_damaged_pictures():
    fit(Painting, DATA, epochs=3, run_dir="run")
    shutil.rmtree("run/checkpoints/000000009")
    damaged = Path("run/samples/dot-000000003.png")
    damaged.write_bytes(damaged.read_bytes()[:-20])
    ear = listen(epochs=3, run_dir="run")
    assert [(step, list(samples)) for step, _, samples in ear.earlier] == [(3, []), (6, ["dot"])]


def test_the_journal_in_the_docs_keeps_each_step_once():
    names = {}
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trackers.md").read_text(), re.DOTALL)
    exec(example, names)
    for epochs in (1, 2):
        fit(Painting, DATA, config=Config(), loggers=[names["Journal"]()], epochs=epochs, run_dir="run")
    (folder,) = Path("journal").iterdir()
    assert (folder / "loss.csv").read_text() == "3,-1.0\n6,-4.0\n" and (folder / "status.txt").read_text() == "finished"
    assert json.loads((folder / "config.json").read_text()) == {"width": 1} and (folder / "dot.png").exists()


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--log mlflow", ["mlflow"]),
        ("--log wandb,MLflow", ["mlflow", "wandb"]),
        ("--log mlflow wandb", ["mlflow", "wandb"]),
        ("--log mlflow --epochs 2 --log wandb", ["mlflow", "wandb"]),
        ("--log=mlflow --log=wandb", ["mlflow", "wandb"]),
        ("--log none", []),
        ("--log mlflow --log none", []),
        ("--log-every 2", ["wandb"]),
    ],
)
def test_the_flag(flags, names):
    changes, _ = parse_flags(flags.split(), stepkit.Options(log="wandb"), None, prog="train", description="")
    assert parse_log(changes.get("log", "wandb")) == names


@pytest.mark.parametrize(
    ("log", "said"),
    [
        ("mlfow", "Did you mean 'mlflow'"),
        ("wandb,", "no tracker named ''"),
        ("tensorboard", "every run with a folder"),
        (True, "log is True"),
        ([print], "mlflow, wandb"),
    ],
)
def test_a_wrong_tracker_is_refused(log, said):
    with pytest.raises(StepkitError, match=said):
        stepkit.Options(log=log)


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_missing_extra_is_an_error_before_anything_is_built(name, monkeypatch):
    Path(name).mkdir()
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "path", [str(Path.cwd())])
    with pytest.raises(StepkitError, match=re.escape(f'pip install "stepkit[{name}]"')):
        fit(fail, DATA, log=name, run_dir="run")
    assert not Path("run").exists()
