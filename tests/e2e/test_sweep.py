"""`stepkit sweep` over a grid."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import sweeping
from processes import PATIENCE_SECONDS, Command, run
from steps import ending, stored_history
from sweeping import starts, statuses, val_loss

from stepkit.cli.main import main
from stepkit.store.places.processes import is_alive
from stepkit.sweeps.folder import opened
from stepkit.sweeps.running import runner

FOLDER = Path("runs/bowl-sweep")

sweep = sweeping.sweep


def test_a_grid_is_ranked_widened_and_given_more_epochs(sweep):
    first = sweep("--lr 0.1 0.3 1e-1", gpus="8,9")
    assert [(each["name"], each["value"]) for each in first["trials"]] == [
        ("lr=0.3", val_loss(0.3, 2)),
        ("lr=0.1", val_loss(0.1, 2)),
    ]
    assert {each["lr"]: each["CUDA_VISIBLE_DEVICES"] for each in starts()} == {0.1: "8", 0.3: "9"}
    assert (
        os.environ["CUDA_VISIBLE_DEVICES"] == "-1" and "The recipe speaks" in Path(first["best"]["output"]).read_text()
    )
    assert sweep("--lr 0.3 0.1") == first and len(starts()) == 2

    wider = sweep("--seed 0 2 --lr 0.3 0.1 --jobs 2")
    assert list(statuses(wider)) == ["lr=0.3", "lr=0.3,seed=2", "lr=0.1", "lr=0.1,seed=2"] and len(starts()) == 4
    assert (wider["groups"][0]["mean"], wider["groups"][0]["std"]) == (
        val_loss(0.3, 2, 1),
        pytest.approx(0.02 / 2**0.5),
    )

    longer = sweep("--lr 0.3 --epochs 3")
    assert (longer["best"]["name"], longer["best"]["value"]) == ("lr=0.3", val_loss(0.3, 3))
    assert "3 trials with other settings" in sweep.said
    assert sweep("--lr 0.3 0.1") == first and sweep("--lr 0.3 0.1 --best max:loss")["best"]["name"] == "lr=0.3"
    assert len(starts()) == 5

    assert statuses(sweep("--lr 0.3 --batches 2")) == {"batches=2,lr=0.3": "finished"}
    Path("bowl.py").write_text(Path("bowl.py").read_text() + "# Edited.\n")
    assert sweep("--lr 0.3 0.1") == first and "Another version of" in sweep.said


def test_the_last_line_trains_the_best_trial_which_is_an_ordinary_run(sweep):
    note = "it's $HOME; [b]*\n"
    Path("my file.toml").write_text("batches = 2\nepochs = 1")
    printed = sweep(
        "--lr 0.1 0.2 --jobs 2 --run-dir", "my sweep", "--config", "my file.toml", "--note", note, as_json=False
    )
    assert printed.split()[:10] == ["#", "lr", "val_loss", "epoch", "status", "1", "0.2", "0.1296", "1/1", "finished"]
    run("bash", "-c", f'stepkit() {{ {sys.executable} -m stepkit "$@"; }}; {printed.splitlines()[-1]}')
    trial, again = Path("my sweep/lr=0.2"), Path("my sweep/best/lr=0.2")
    assert json.loads((again / "run.json").read_text())["config"]["note"] == note
    assert stored_history(again) == stored_history(trial)
    for command in (["show"], ["eval"], ["export", "--out", "models"]):
        assert main([command[0], str(trial), *command[1:]]) == 0
    words = ["train", "bowl.py", "--lr", 0.2, "--batches", 2, "--note", note, "--run-dir", trial]
    assert "Resuming at step 2" in Command(*words).ends_with(0)


def test_failures_are_rows_and_only_those_that_may_pass_are_tried_again(sweep):
    for name, text in {"a": "lr = 1e30", "b": "fault = 'raise'", "c": "fault = 'kill'", "d": "note = 'odd'"}.items():
        Path(f"{name}.toml").write_text(text)
    line = "--config a.toml b.toml c.toml --jobs 2"
    report = sweep(line, code=1)
    causes = {each["name"]: each["cause"] for each in report["trials"]}
    assert statuses(report) == {"config=a.toml": "diverged", "config=b.toml": "failed", "config=c.toml": "failed"}
    assert "Training diverged" in causes["config=a.toml"] and "SIGKILL" in causes["config=c.toml"]
    assert causes["config=b.toml"] == "ValueError: the bowl has a hole" and report["command"] is None

    Path("mended").touch()
    printed = sweep("--config a.toml b.toml", as_json=False)
    assert len(starts()) == 4 and f"config=a.toml diverged: {causes['config=a.toml']}" in printed
    assert printed.endswith("--config b.toml\n")


def test_values_that_the_config_refuses_together_are_a_row(sweep):
    report = sweep("--note odd even --batches 2 1 --epochs 1 --jobs 2")
    refused = report["trials"][-1]
    assert (refused["values"], refused["status"], refused["run"]) == ({"note": "odd", "batches": 2}, "failed", None)
    assert "odd number of batches" in refused["cause"] and len(starts()) == 3


def test_a_misspelt_metric_ends_the_sweep_at_the_first_epoch_and_loses_nothing(sweep):
    for _ in range(2):
        sweep("--lr 0.1 0.2 --best min:val_los", code=2)
        assert "Did you mean 'val_loss'" in sweep.said and len(starts()) == 1
    assert sweep("--lr 0.1 --best min:val_loss")["best"]["value"] == val_loss(0.1, 2)
    assert "continued  lr=0.1" in sweep.said


def test_input_that_no_trial_can_train_with_ends_the_sweep_after_three(sweep):
    sweep("--lr 0.1 0.2 0.3 --seed 0 1 --devices gpu:9", code=2)
    assert "met the same error, so the sweep ends. There is no gpu:9" in sweep.said
    tried = {each.stem for each in (FOLDER / "output").iterdir()}
    assert tried == {"lr=0.1,seed=0", "lr=0.3,seed=1", "lr=0.2,seed=1"}
    sweep("--lr 0.1 --devices gpu:9", code=2)
    assert "There is no gpu:9" in sweep.said


def test_input_that_only_some_trials_refuse_is_their_rows(sweep):
    for _ in range(2):
        report = sweep("--devices gpu:9 cpu --epochs 1")
        assert statuses(report) == {"devices=cpu": "finished", report["trials"][1]["name"]: "failed"}


def test_more_jobs_than_trials_take_no_cores_from_them(sweep, monkeypatch):
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    sweep("--lr 0.1 --epochs 1 --jobs 8")
    assert "1 at a time" in sweep.said and starts()[0]["TF_NUM_INTRAOP_THREADS"] is None


def test_max_time_also_ends_the_wait_for_a_run_that_is_in_use(sweep, monkeypatch):
    monkeypatch.setattr(runner, "is_in_use", lambda run: True)
    assert statuses(sweep("--lr 0.1 --max-time 0.001s", code=75)) == {"trial": "waiting"} and not starts()


def test_steps_that_end_within_an_epoch_are_ranked_by_that_part(sweep):
    for _ in range(2):
        report = sweep("--batches 4 --steps 1 3 --jobs 2")
        assert [(each["name"], each["value"]) for each in report["trials"]] == [
            ("steps=3", val_loss(0.25, 3)),
            ("steps=1", val_loss(0.25, 1)),
        ]
    assert len(starts()) == 2


def test_max_time_pauses_the_whole_sweep_and_fresh_begins_it_anew(sweep):
    report = sweep("--lr 0.1 0.2 --max-time 0.001s", code=75)
    assert (report["status"], statuses(report)) == ("paused", {"lr=0.1": "paused", "lr=0.2": "waiting"})
    assert statuses(sweep("--lr 0.3 --fresh")) == {"trial": "finished"}
    assert Path("runs/bowl-sweep.old1/lr=0.1/run.json").is_file() and not (FOLDER / "lr=0.1").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lrr 1 2", "Did you mean '--lr'"),
        ("--lr 1 2 --job 2", "Did you mean '--jobs'"),
        ("--lr 1 2 --jobs 2 4", "--jobs takes one value, so remove '4'"),
        ("--lr 1 2 --no-prune 3", "--no-prune takes no value"),
        ("--lr 1 2 --jobs 0", "jobs is 0"),
        ("--lr 1 2 --best val_loss", "Give a direction"),
        ("--lr 1 2 --run-dir memory://a/b", "a sweep needs a disk"),
        ("--lr 1 2 --run-dir bowl.py", "is a file"),
        ("--lr 1 2 --run-dir . --fresh", "is not a stepkit sweep"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(sweep, line, message):
    sweep(line, code=2)
    assert message in sweep.said and [each.name for each in Path().iterdir()] == ["bowl.py"]


def test_another_tool_s_folder_is_not_moved_and_a_damaged_index_is_named(sweep):
    FOLDER.mkdir(parents=True)
    (FOLDER / "sweep.json").write_text("{}")
    sweep("--lr 1 2 --fresh", code=2)
    assert "is not a stepkit sweep" in sweep.said
    (FOLDER / ".lock").touch()
    sweep("--lr 1 2", code=2)
    assert "sweep.json cannot be read" in sweep.said


def test_a_folder_has_one_sweep_at_a_time(sweep):
    with opened(FOLDER, [], fresh=False):
        for fresh in ("", "--fresh"):
            sweep(f"--lr 1 2 {fresh}", code=2)
            assert "in use by another process" in sweep.said and not starts()


def in_a_group_of_its_own(*arguments):
    os.setsid()
    return main(list(arguments))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_however_it_is_ended_nothing_trains_on_and_it_continues_exactly(sweep):
    """Only here are the trials started as they are for users."""
    line, second = "--noise 1 --epochs 20 --lr 0.1 0.2", FOLDER / "lr=0.2"
    sweep("--noise 1 --epochs 20 --lr 0.2 --run-dir unbroken")
    sweep("--noise 1 --epochs 20 --lr 0.1")
    Path("dawdle").touch()

    def epochs():
        return (second / "metrics.jsonl").read_text().count("\n") if (second / "metrics.jsonl").exists() else 0

    for send, number, code, status in [
        (os.kill, signal.SIGKILL, -signal.SIGKILL, "paused"),
        (os.killpg, signal.SIGKILL, -signal.SIGKILL, "running"),
        (os.killpg, signal.SIGINT, 130, "interrupted paused"),
        (os.kill, signal.SIGTERM, 75, "paused"),
    ]:
        before, command = epochs(), Command(in_a_group_of_its_own, "sweep", "bowl.py", *line.split())
        command.wait_until(lambda: epochs() > before)  # noqa: B023
        send(command._process.pid, number)
        said = command.ends_with(code)
        if code > 0:
            assert not is_alive(starts()[-1]["pid"]) and "The same command continues it." in said
        wait_until(lambda: not is_alive(starts()[-1]["pid"]))
        assert json.loads((second / "run.json").read_text())["status"] in status.split() and epochs() < 20

    Path("dawdle").unlink()
    assert statuses(sweep(line)) == {"trial": "finished", "lr=0.2": "finished"}
    assert [each["lr"] for each in starts()].count(0.1) == 1
    assert ending(second) == ending("unbroken/trial")


def test_a_trial_that_is_still_starting_leaves_at_once_without_its_sweep(sweep):
    gone = subprocess.Popen(["true"])
    gone.wait()
    Command("train", "bowl.py", "--run-dir", "run", STEPKIT_SWEEP=f"{gone.pid}:{Path('run').absolute()}").ends_with(75)
    assert not Path("run").exists()


def test_a_run_that_another_process_has_is_waited_for(sweep):
    sweep("--lr 0.1 --epochs 1")
    Path("dawdle").touch()
    other = Command("train", "bowl.py", "--lr", 0.1, "--epochs", 8, "--run-dir", FOLDER / "trial")
    other.wait_until(lambda: "epoch 2" in other.output)
    assert sweep("--lr 0.1 --epochs 8")["best"]["value"] == val_loss(0.1, 8)
    assert "Waiting for that one to end" in sweep.said and len(starts()) == 2
    other.ends_with(0)
    shutil.rmtree(FOLDER / "trial")
    assert statuses(sweep("--lr 0.1 --epochs 1")) == {"trial": "finished"} and len(starts()) == 3
