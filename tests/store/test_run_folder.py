"""A run's folder that moves, goes or holds links, and writes that fail."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from steps import Line, checkpoints, facts, fit, floats, stored_history

from stepkit import StepkitError
from stepkit.store import manager
from stepkit.store.files import replace_file, writing_to
from stepkit.store.lock import is_in_use

DATA = [floats(1, 1)] * 3


class Painting(Line):
    def samples(self):
        return {"dot": np.zeros((1, 2, 2))}


def at(step, action):
    return [lambda _, iteration: action() if iteration == step else None]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_continues(run_dir):
    assert fit(Painting, DATA, epochs=3, run_dir=run_dir).step.w.numpy() == -9
    assert [row["loss"] for row in stored_history(run_dir)] == [-1, -4, -7]


def test_a_relative_folder_survives_a_change_of_directory(tmp_path):
    Path("away").mkdir()
    seen = []

    def data():
        os.chdir("away")
        return DATA

    hooks, loggers = [lambda _, epoch: seen.append(epoch.run_dir)], at(4, lambda: os.chdir(tmp_path))
    run = fit(Painting, data, epochs=2, log_every=1, hooks=hooks, loggers=loggers, run_dir="run")
    assert (seen, run.dir) == ([tmp_path / "run", Path("run")], Path("run"))
    assert checkpoints("run") == [3, 6] and not any(Path("away").iterdir())
    assert_continues("run")


def replace_by_another_run():
    Path("runs/a").rename("runs/b")
    Path("runs/a").mkdir()


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize(
    ("step", "action", "kept_in", "left"),
    [
        (4, lambda: Path("runs/a").rename("runs/b"), "runs/b", ["runs/b"]),
        (6, lambda: Path("runs").rename("old"), "old/a", []),
        (4, replace_by_another_run, "runs/b", ["runs/a", "runs/b"]),
        (5, lambda: shutil.rmtree("runs/a"), "runs/a.rescued1", ["runs/a.rescued1"]),
        (6, lambda: shutil.rmtree("runs"), "a.rescued1", []),
    ],
)
def test_a_folder_that_goes_ends_the_run_and_loses_no_work(step, action, kept_in, left, tmp_path):
    def act():
        while not facts("runs/a").get("has_saved"):
            pass
        action()

    with pytest.raises(StepkitError, match=f"runs/a.* was re(nam|mov)ed.*{tmp_path / kept_in}"):
        fit(Painting, DATA, epochs=3, log_every=1, loggers=at(step, act), run_dir="runs/a")
    assert sorted(map(str, Path("runs").glob("*"))) == left and not contents("runs/a")
    assert checkpoints(kept_in)[-1] == step and not is_in_use(Path(kept_in))
    assert_continues(kept_in)


def test_a_folder_that_is_renamed_during_the_last_save(monkeypatch, tmp_path, capsys):
    write = manager.write_checkpoint

    def write_after_a_rename(checkpoint, folder):
        if Path("run").exists():
            Path("run").rename("moved")
        assert is_in_use(Path("moved"))
        write(checkpoint, folder)

    monkeypatch.setattr(manager, "write_checkpoint", write_after_a_rename)
    run = fit(Line, DATA, run_dir="run")
    assert (run.dir, checkpoints("moved"), facts("moved")["status"]) == (tmp_path / "moved", [3], "finished")
    assert "run was renamed to" in capsys.readouterr().err and not Path("run").exists()


def test_nothing_is_deleted_or_overwritten_through_a_link():
    fit(Painting, DATA, epochs=2, log_every=1, run_dir="first")
    before, first = contents("first"), Path("first").absolute()
    shutil.copytree(first, "run", copy_function=os.symlink, ignore=shutil.ignore_patterns(".lock", "00000000?"))
    links = {
        "checkpoints/000000003": "checkpoints/000000003",
        "checkpoints/000000004.replaced": "checkpoints/000000003/absent",
        "checkpoints/000000005.partial": "checkpoints/000000006",
        "checkpoints/000000003.replaced": "checkpoints/000000006",
        "run.json.partial": "log.txt",
        "metrics.jsonl.partial": "log.txt",
        "samples/dot-000000009.png.partial": "log.txt",
    }
    for name, target in links.items():
        Path("run", name).symlink_to(first / target)
    late = at(4, lambda: Path("run/checkpoints/000000006.partial").symlink_to(first / "checkpoints/000000003"))
    run = fit(Painting, DATA, epochs=3, keep=1, save_every=2, log_every=1, loggers=late, run_dir="run")
    assert contents("first") == before
    assert (run.step.w.numpy(), checkpoints("run")) == (-9, [3, 9])
    Path("run.old1").symlink_to("nowhere")
    fit(Line, DATA, fresh=True, run_dir="run")
    assert checkpoints("run.old2") == [3, 9] and contents("first") == before


def test_checkpoints_may_lie_on_another_disk():
    fit(Line, DATA, run_dir="run")
    Path("run/checkpoints").symlink_to(Path("run/checkpoints").rename("scratch").absolute())
    fit(Line, DATA, epochs=3, keep=2, run_dir="run")
    assert sorted(each.name for each in Path("scratch").iterdir()) == ["000000006", "000000009"]


def fail_with(number):
    raise OSError(number, os.strerror(number))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: Path("/dev/full").write_text("x"), "No space left on device. Make room on the disk"),
        (lambda: fail_with(errno.EDQUOT), "quota exceeded. Make room on the disk"),
        (lambda: fail_with(errno.EACCES), "Permission denied. Mend the permissions"),
        (lambda: fail_with(errno.EROFS), "Read-only file system. Mount"),
        (lambda: fail_with(errno.EIO), "Input/output error. Check that the disk"),
        (lambda: replace_file(Path("folder"), b""), r"Is a directory \(folder\). A folder stands where a file"),
        (lambda: replace_file(Path("file/a"), b""), "Not a directory. A file stands where a folder"),
        (lambda: replace_file(Path("absent/a"), b""), "No such file or directory. A folder on that path is missing"),
        (lambda: replace_file(Path("a" * 300), b""), "too long. Choose a shorter name"),
        (lambda: tf.io.TFRecordWriter("folder"), "Is a directory. A folder stands"),
    ],
)
def test_a_failed_write_gets_its_own_cause_and_fix(write, message):
    Path("folder").mkdir()
    Path("file").touch()
    with pytest.raises(StepkitError, match=message) as raised, writing_to(Path("out")):
        write()
    assert ("Make room" in str(raised.value)) == ("Make room" in message) and "checkpoints" not in str(raised.value)
    assert sorted(each.name for each in Path().iterdir()) == ["file", "folder"]
