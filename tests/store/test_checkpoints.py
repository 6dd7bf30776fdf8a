"""Checkpoints and run folders that cannot hurt."""

import json
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import tensorflow as tf
from steps import Line, assert_same_run, checkpoints, facts, fit, floats, stored_history

import stepkit
from stepkit import StepkitError
from stepkit.store import manager
from stepkit.store.checkpoint import Damaged, read_checkpoint
from stepkit.store.commits import FILES

DATA = [floats(1, 1)] * 3
NEWEST = Path("run/checkpoints/000000006")


def flip(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 0x10
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_tensorflow_alone_reads_a_checkpoint_by_its_manifest():
    fit(Line, DATA, epochs=2, run_dir="run")
    entry = next(
        each for each in json.loads((NEWEST / "manifest.json").read_text())["variables"] if each["owner"] == "w"
    )
    assert (entry["shape"], entry["dtype"]) == ([], "float32")
    assert tf.train.load_checkpoint(str(NEWEST / "state")).get_tensor(entry["tensors"][0]) == -6


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_a_damaged_checkpoint_is_moved_aside_and_the_one_before_is_used(name, damage, capsys):
    fit(Line, DATA, epochs=2, run_dir="run")
    damage(NEWEST / name)
    run = fit(Line, DATA, epochs=3, run_dir="run")
    out, err = capsys.readouterr()
    assert "000000006 is damaged" in err and "Resuming at step 3," in out
    assert NEWEST.with_suffix(".damaged").is_dir()
    assert run.step.w.numpy() == -9 and [row["loss"] for row in stored_history("run")] == [-1, -4, -7]


@pytest.mark.slow(every_version=True)
def test_no_flipped_byte_goes_unseen_and_changes_a_value():
    fit(Line, DATA, epochs=2, run_dir="run")

    def content():
        checkpoint = read_checkpoint(NEWEST)
        return checkpoint.progress, {key: parts[0].numpy().tolist() for key, parts in checkpoint.values.items()}

    intact = content()
    for path in (NEWEST / name for name in FILES):
        for at in range(0, path.stat().st_size, 3):
            flip(path, at)
            with suppress(Damaged):
                assert content() == intact
            flip(path, at)


def test_with_no_readable_checkpoint_a_run_never_starts_over():
    fit(Line, DATA, epochs=2, run_dir="run")
    for folder in Path("run/checkpoints").iterdir():
        cut(folder / "state.index")
    for _ in range(2):
        with pytest.raises(StepkitError, match=r"Every checkpoint.*--fresh"):
            fit(Line, DATA, epochs=3, run_dir="run")
    shutil.rmtree("run/checkpoints")
    with pytest.raises(StepkitError, match="lost its checkpoints"):
        fit(Line, DATA, epochs=3, run_dir="run")
    assert len(stored_history("run")) == 2


def test_what_a_killed_save_left_is_cleared_or_put_back():
    fit(Line, DATA, epochs=2, run_dir="run")
    shutil.copytree(NEWEST, NEWEST.with_suffix(".partial"))
    (NEWEST.with_suffix(".partial") / "state.index.tempstate123").touch()
    NEWEST.rename(NEWEST.with_suffix(".replaced"))
    assert fit(Line, DATA, epochs=2, run_dir="run").step.w.numpy() == -6
    assert sorted(each.name for each in NEWEST.parent.iterdir()) == ["000000003", "000000006"]


def test_files_of_the_users_are_never_deleted():
    fit(Line, DATA, run_dir="run")
    names = [
        "notes.txt",
        "checkpoints/000000003/notes.txt",
        "checkpoints/mine/state.index",
        "checkpoints/7/a",
        "checkpoints/000000099/a",
    ]
    for path in (Path("run", name) for name in names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for epochs in (3, 4):
        fit(Line, DATA, epochs=epochs, keep=1, run_dir="run")
    assert all(Path("run", name).read_text() == "mine" for name in names)
    assert [each.parent.name for each in Path("run").rglob("manifest.json")] == ["000000012"]


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
@pytest.mark.parametrize("fresh", [False, True])
def test_a_folder_that_is_not_a_run_is_refused_untouched(name, fresh):
    Path("run").mkdir()
    Path("run", name).write_text("{}")
    with pytest.raises(StepkitError, match="not a stepkit run"):
        fit(Line, DATA, run_dir="run", fresh=fresh)
    assert [each.name for each in Path("run").iterdir()] == [name]
    with pytest.raises(StepkitError, match="is a file"):
        fit(Line, DATA, run_dir=Path("run", name))


def test_a_damaged_run_json_is_named():
    fit(Line, DATA, run_dir="run")
    cut(Path("run/run.json"))
    with pytest.raises(StepkitError, match=r"run\.json cannot be read"):
        fit(Line, DATA, run_dir="run")
    assert fit(Line, DATA, epochs=0, init_from="run/checkpoints").step.w.numpy() == -3


def test_fresh_moves_the_old_run_aside():
    for epochs in (3, 2, 1):
        run = fit(Line, DATA, epochs=epochs, run_dir="run", fresh=True)
    assert [checkpoints(name) for name in ("run.old1", "run.old2", "run")] == [[3, 6, 9], [3, 6], [3]]
    assert_same_run(run, fit(Line, DATA))


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("fresh", [False, True])
def test_a_run_that_is_in_use_is_refused(fresh):
    def intrude(step, epoch):
        with pytest.raises(StepkitError, match="in use by another process"):
            fit(Line, DATA, run_dir="run", fresh=fresh)
        return {"refused": 1}

    assert fit(Line, DATA, run_dir="run", hooks=[intrude]).history[0]["refused"] == 1


def test_a_save_that_fails_in_the_background_is_reported():
    def block_the_last_save(step, epoch):
        if epoch.number == 2:
            NEWEST.with_suffix(".partial").joinpath("manifest.json").mkdir(parents=True)

    fit(Line, DATA, run_dir="run", keep=1)
    with pytest.raises(StepkitError, match="Could not write to run/checkpoints"):
        fit(Line, DATA, epochs=2, run_dir="run", keep=1, hooks=[block_the_last_save])
    assert (checkpoints("run"), facts("run")["status"]) == ([3], "failed")


def test_training_goes_on_during_a_write_without_changing_what_is_written(devices, monkeypatch):
    class Large(Line):
        def __init__(self):
            super().__init__()
            self.w = tf.Variable(tf.zeros([300, 400]))

        def forward(self, x):
            return {"loss": x * tf.reduce_sum(self.w)}

    write = manager.write_checkpoint
    has_moved_on = threading.Event()

    def write_late(checkpoint, folder):
        assert has_moved_on.wait(60)
        write(checkpoint, folder)

    monkeypatch.setattr(manager, "write_checkpoint", write_late)
    loggers = [lambda _, iteration: iteration == 5 and has_moved_on.set()]
    fit(Large, DATA, epochs=3, log_every=1, loggers=loggers, devices=devices, run_dir="run")
    for iteration in (3, 6, 9):
        step = stepkit.load(f"run/checkpoints/{iteration:09d}", recipe=stepkit.Recipe(Large, DATA))
        assert (step.w.numpy() == -iteration).all()
