"""`--log` with the real clients: MLflow with SQLite and with a server on loopback, and W&B offline."""

import importlib.util
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from processes import PATIENCE_SECONDS, RECIPES, Command
from steps import Line, checkpoints, ending, facts, fit, floats
from tracked import Mlflow, MlflowServer, private_environment, wandb_runs

import stepkit
from stepkit.report.grids import grids_of
from stepkit.report.loggers.writer import RunInfo
from stepkit.report.trackers.messages import Opening, Point
from stepkit.report.trackers.mlflow_client import MlflowClient
from stepkit.report.trackers.trackers import Trackers
from stepkit.report.trackers.wandb_client import WandbClient

ABSENT = [name for name in ("mlflow", "wandb") if importlib.util.find_spec(name) is None]
pytestmark = [pytest.mark.extras, pytest.mark.skipif(bool(ABSENT), reason=f"needs the extras {ABSENT}")]

SMALL = RECIPES / "small.py"
DATA = [floats(1, 1)] * 3
CURVE = [(3, -1), (6, -4), (9, -7)]
BOTH = "mlflow,wandb"
DOT = grids_of({"dot": np.ones((1, 2, 2))})["dot"].png


@dataclass
class Config:
    width: int = 1
    data: str = "s3://key:a-secret@bucket/data"


class Painting(Line):
    def __init__(self, config=None):
        super().__init__()

    def samples(self):
        return {"dot": np.ones((1, 2, 2))}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One database for all the tests, since making its tables takes seconds."""
    return tmp_path_factory.mktemp("store")


@pytest.fixture(autouse=True)
def environment(store, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    chosen = private_environment(tmp_path) | {
        "MLFLOW_TRACKING_URI": f"sqlite:///{store}/mlflow.db",
        "MLFLOW_EXPERIMENT_NAME": tmp_path.name,
        "STEPKIT_TRACKER_SECONDS": str(3 * PATIENCE_SECONDS),
    }
    for name, value in chosen.items():
        monkeypatch.setenv(name, value)
    return chosen


@pytest.fixture
def mlflow(environment):
    return Mlflow(environment["MLFLOW_TRACKING_URI"], environment["MLFLOW_EXPERIMENT_NAME"])


@pytest.fixture
def server(mlflow, store, monkeypatch):
    """It serves the same database, and keeps the pictures itself."""
    monkeypatch.setenv("_MLFLOW_SERVER_FILE_STORE", os.environ["MLFLOW_TRACKING_URI"])
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", "mlflow-artifacts:/")
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_DESTINATION", str(store / "artifacts"))
    monkeypatch.setenv("_MLFLOW_SERVER_SERVE_ARTIFACTS", "true")
    made = MlflowServer()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", made.uri)
    yield made
    made.close()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def point(iteration, samples=(), **values):
    return Point(iteration, values, dict.fromkeys(samples, DOT), time.time())


def test_both_follow_a_run_through_its_starts(mlflow, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_PROJECT", "lines")
    options = {"config": Config(), "run_dir": "runs/line"}
    fit(Painting, DATA, epochs=3, hooks=[lambda *_: signal.raise_signal(signal.SIGTERM)], log=BOTH, **options)
    run, (paused,) = mlflow.only_run(), wandb_runs()
    assert (run.info.status, run.data.tags["stepkit.status"]) == ("KILLED", "paused")
    assert (paused.exit_code, paused.is_preempting, paused.summary["stepkit_status"]) == (1, True, "paused")

    fit(Painting, DATA, epochs=2, **options)
    fit(Painting, DATA, epochs=3, allow_changes=True, log=["wandb", "mlflow"], **options | {"config": Config(2)})
    run, (_, whole) = mlflow.only_run(), wandb_runs()
    assert mlflow.curve() == whole.curve() == CURVE
    assert (run.info.run_name, run.info.status, run.data.tags["stepkit.status"]) == ("line", "FINISHED", "finished")
    assert {"width": "1", "options.epochs": "3", "data": "s3://***@bucket/data"}.items() <= run.data.params.items()
    assert {name: tag for name, tag in run.data.tags.items() if "changed" in name} == {"changed.width": "2"}
    assert [each.split("+")[:3] for each in mlflow.pictures()] == [["images/samples~dot", "step", n] for n in "369"]
    assert (whole.id, whole.name, whole.project, whole.exit_code) == (paused.id, "line", "lines", 0)
    assert (whole.config["width"], whole.config["options"]["epochs"]) == (2, 3) and "secret" not in str(whole.config)
    pictures = whole.curve("samples/dot.path")
    assert [step for step, _ in pictures] == [3, 6, 9]
    assert np.asarray(Image.open(whole.folder / "files" / pictures[-1][1])).tolist() == [[255, 255]] * 2
    said = capsys.readouterr()
    assert f"MLflow: run {run.info.run_id} in sqlite:" in said.out and "Warning" not in said.err


def test_a_kill_before_the_first_checkpoint_continues_the_same_run_with_the_same_bits(mlflow, environment):
    train = ("train", SMALL, "--log-every", 1, "--plan", "graph", "--run-dir")
    killed = Command(*train, "run", "--log", BOTH, DAWDLE="1000", **environment)
    killed.wait_until(lambda: mlflow.runs() and mlflow.curve(), every=0.2)
    killed.send(signal.SIGKILL)
    killed.ends_with(-signal.SIGKILL)
    wait_until(lambda: mlflow.only_run().info.status == "KILLED")
    assert checkpoints("run") == [] and [step for step, _ in mlflow.curve()] == [1]

    assert "Warning" not in Command(*train, "run", "--log", BOTH, **environment).ends_with(0)
    Command(*train, "untracked").ends_with(0)
    assert ending("run") == ending("untracked")
    first, second = wandb_runs()
    assert (first.id, first.summary["stepkit_status"]) == (second.id, "killed")
    assert mlflow.curve() == second.curve() and mlflow.only_run().info.status == "FINISHED"
    assert [(step, np.float32(value)) for step, value in mlflow.curve()] == ending("run")["board"]


def test_fit_leaves_the_users_own_runs_and_the_process_alone(mlflow, environment):
    Command(fit_within_runs_of_its_own, **environment).ends_with(0)
    (own, tracked), (theirs, ours) = mlflow.runs(), sorted(wandb_runs(), key=lambda run: run.id != "own")
    assert (own.data.metrics, own.data.params, own.info.status) == ({"after": 1}, {}, "FINISHED")
    assert (theirs.curve("after"), theirs.curve(), theirs.exit_code) == ([(0, 1)], [], 0)
    assert mlflow.curve(run=tracked) == ours.curve() and len(ours.curve()) == 2 and ours.project == "stepkit"


def fit_within_runs_of_its_own():
    import mlflow
    import wandb

    def shared():
        return dict(os.environ), signal.getsignal(signal.SIGINT), sys.stdout, sys.excepthook, wandb.run

    os.environ["WANDB_RUN_ID"] = "own"
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with mlflow.start_run() as own, wandb.init():
        before, draws = shared(), []
        for log in (None, BOTH):
            random.seed(0)
            drawing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: draws.append(random.random()))
            stepkit.fit(model, np.ones([4, 1]), np.ones([4, 1]), epochs=2, seed=0, callbacks=[drawing], log=log)
        assert shared() == before and mlflow.active_run() is own and draws[:2] == draws[2:]
        mlflow.log_metric("after", 1)
        wandb.log({"after": 1})


def test_a_server_that_goes_down_and_comes_back_gets_all(mlflow, server, capsys):
    def outage(step, epoch):
        if epoch.number == 2:
            wait_until(lambda: mlflow.runs() and "stepkit.samples_through" in mlflow.only_run().data.tags)
            server.state = "down"
        if epoch.number == 3:
            wait_until(lambda: server.refusals > 2)
            server.state = "up"
        return {"odd": [math.nan, math.inf, 1][epoch.number - 1]}

    assert fit(Painting, DATA, epochs=3, hooks=[outage], log="mlflow").status == "finished"
    said = capsys.readouterr()
    assert said.err.count("Warning: Logging to MLflow is held up") == 1 and "503" in said.err
    assert "MLflow is getting this run again" in said.out and f"{server.uri}/#/experiments/" in said.out
    assert mlflow.curve() == CURVE and mlflow.only_run().info.status == "FINISHED"
    assert len(Mlflow(server.uri, os.environ["MLFLOW_EXPERIMENT_NAME"]).pictures()) == 3
    assert math.isnan(mlflow.curve("odd")[0][1])


def test_what_a_hanging_server_has_missed_is_sent_by_the_next_start(mlflow, server, tmp_path, monkeypatch, capsys):
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    options = {"epochs": 3, "log": "mlflow", "run_dir": f"memory:/{tmp_path}/run"}
    server.state = "hanging"
    with monkeypatch.context() as impatient:
        impatient.setenv("STEPKIT_TRACKER_SECONDS", "0.2")
        run = fit(Painting, DATA, hooks=[lambda *_: wait_until(lambda: server.refusals)], **options)
    said = capsys.readouterr()
    assert run.status == "finished" and said.err.count("Warning") == 1 and "has not answered" in said.err
    assert "The same command sends the rest" in said.out and mlflow.runs() == []
    server.state = "up"
    fit(Painting, DATA, **options)
    assert mlflow.curve() == CURVE and mlflow.only_run().data.tags["stepkit.samples_through"] == "9"


def test_pictures_that_are_refused_hold_up_neither_the_values_nor_the_end(mlflow, server, capsys):
    server.state = "pictures"
    with pytest.raises(stepkit.Diverged):
        fit(
            Painting,
            DATA,
            epochs=3,
            hooks=[lambda step, epoch: step.w.assign(math.nan) if epoch.number == 3 else None],
            log="mlflow",
        )
    assert mlflow.curve() == CURVE[:2] and capsys.readouterr().err.count("Warning") == 1
    assert (mlflow.only_run().info.status, mlflow.only_run().data.tags["stepkit.status"]) == ("FAILED", "diverged")


def test_a_tracker_that_refuses_the_run_says_why_and_the_run_goes_on(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_PROJECT", "no/such?name")
    assert fit(Line, DATA, log="wandb", run_dir="run").status == "finished"
    said = capsys.readouterr().err
    assert said.count("Warning") == 1 and "Logging to W&B is held up" in said and "no/such?name" in said


@pytest.mark.parametrize(
    ("python", "why"), [(shutil.which("false"), "has ended with code 1"), ("/absent", "could not be started")]
)
def test_a_process_that_dies_does_not_end_the_run(python, why, monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", python)
    assert fit(Line, DATA, epochs=2, log="mlflow").status == "finished"
    said = capsys.readouterr().err
    assert said.count("Warning") == 1 and why in said


def test_runs_that_start_together_share_a_new_database(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/new.db")
    trials = {name: Trackers(["mlflow"]) for name in "abc"}
    for name, trial in trials.items():
        trial.on_start(RunInfo(name * 32, name, None, None, {}, 0, lambda: iter(())))
    for trial in trials.values():
        trial.on_end("finished")
    runs = Mlflow(uri, tmp_path.name).runs()
    assert {run.info.run_name: run.info.status for run in runs} == dict.fromkeys("abc", "FINISHED")
    assert "held up" not in caplog.text


def test_only_the_chief_logs(cluster, environment):
    for worker in cluster.start("train", SMALL, "--log", "wandb", "--run-dir", "run", **environment):
        worker.ends_with(0)
    (run,) = wandb_runs()
    assert (run.id, [step for step, _ in run.curve()], run.exit_code) == (facts("run")["id"], [6, 12], 0)


def test_check_and_bench_log_nothing(environment):
    Path("sound.py").write_text(f"{(RECIPES / 'planted.py').read_text()}\nrecipe = recipe_for('sound')\n")
    bench = ("bench", "sound.py", "--plan", "graph", "--rounds", 1, "--seconds", 0.05)
    for command in (("check", "sound.py"), bench):
        Command(*command, "--log", "wandb", **environment).ends_with(0)
    assert not Path("wandb").exists()


ODD_NAMES = ["acc@1", "acc#1", "acc_1", "../up", "a//b/.", "", "_step", "step", "é\n\ud800", "long" * 100]


def test_mlflow_takes_any_name_and_value(mlflow):
    settings = {"a=b": "x" * 9000, "nested": {"list": [1, "é"], "empty": {}}} | dict.fromkeys(map(str, range(150)))
    values = {name: float(index) for index, name in enumerate(ODD_NAMES)}
    values |= {"nan": math.nan, "inf": -math.inf, "zero": -0.0, "third": 1 / 3}
    for third in (1 / 3, float(np.float32(1 / 3))):  # The second start has it from the events.
        client = MlflowClient(Opening("a" * 32, "odd", settings))
        client.send([point(1, ODD_NAMES, **values | {"third": third})])
    data = mlflow.only_run().data
    assert [len(mlflow.curve(name)) for name in data.metrics] == [1] * len(values)
    assert (data.metrics["acc_1"], data.metrics["third"]) == (2, 1 / 3) and len(mlflow.pictures()) == len(ODD_NAMES)
    assert (len(data.params), len(data.params["a_b"]), data.params["nested.list"]) == (153, 6000, '[1, "é"]')
    assert not [name for name in data.tags if "changed" in name]


def test_mlflow_keeps_a_repeated_step_only_if_it_differs(mlflow):
    for width, second in ((1, 2.0), (5, 3.0), (1, 3.0)):
        client = MlflowClient(Opening("a" * 32, "run", {"width": width}))
        assert mlflow.only_run().info.status == "RUNNING"
        client.send([point(1, loss=1.0), point(2, loss=second)])
        client.end("stopped")
    run = mlflow.only_run()
    assert mlflow.curve() == [(1, 1), (2, 2), (2, 3)] and run.data.metrics["loss"] == 3
    assert (run.data.tags["changed.width"], run.info.status) == ("1", "FINISHED")
    mlflow.client.delete_run(run.info.run_id)
    MlflowClient(Opening("a" * 32, "run", {})).send([point(1, loss=1.0)])
    assert mlflow.curve() == [(1, 1)]


def test_wandb_takes_any_name_and_value_and_no_step_twice():
    client = WandbClient(Opening("a" * 32, "odd", {"long": "x" * 90_000, "big": 10**30}))
    values = {name: float(index) for index, name in enumerate(ODD_NAMES)}
    client.send([point(5, ODD_NAMES, **values), point(6, loss=math.nan), point(7, loss=math.inf)])
    client.send([point(7, loss=2.0)])
    client.end("failed")
    (run,) = wandb_runs()
    numbers = [value for name, value in run.rows[0].items() if not name.startswith(("_", "samples/"))]
    assert sorted(numbers) == list(values.values()) and run.rows[0]["_step"] == 5
    assert len([name for name in run.rows[0] if name.endswith(".path")]) == len(ODD_NAMES)
    assert str(run.curve()) == "[(6, nan), (7, inf)]" and (run.summary["loss"], run.exit_code) == (2, 1)
    assert (len(run.config["long"]), run.config["big"]) == (90_000, 10**30)
