"""Each page of docs/how-to is followed to its end, and what it leaves must be what the page says."""

import dataclasses
import runpy
import shlex
import subprocess
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from guides import DOCS, assert_as_shown, blocks_of, follow, never_run, saved_bits
from processes import Command
from steps import assert_close_weights, fit, same_weights, stored_history

import stepkit

PAGES = DOCS / "how-to"


def start(words, cluster):
    """Python is forked with TensorFlow imported, which saves seconds for each command."""
    program, *arguments = words
    if program.startswith("TF_CONFIG="):
        assert arguments[0] == "stepkit"
        return cluster.worker(0, *arguments[1:], TF_CONFIG=program.partition("=")[2])
    if program == "python":
        return Command(exec, f"import runpy; runpy.run_path({arguments[0]!r}, run_name='__main__')")
    return Command(*arguments) if program == "stepkit" else Command(subprocess.call, words)


def shell(commands, exit_code, cluster=None):
    lines = [shlex.split(line) for line in commands.replace("\\\n", "").splitlines()]
    output, background = "", []
    for words in lines:
        if words[-1] == "&":
            background.append(start(words[:-1], cluster))
        else:
            output += start(words, cluster).ends_with(exit_code if words is lines[-1] else 0)
    for each in background:
        assert "epoch" not in each.ends_with(0)
    return output


def last(run, name):
    return stored_history(run)[-1][name]


def test_gradient_penalty():
    follow(PAGES / "gradient-penalty.md", shell)
    for run, updates in [("runs/ring", (4000, 4000)), ("runs/five", (8000, 1600))]:
        step = stepkit.load(run)
        assert (step.c_optimizer.iterations.numpy(), step.g_optimizer.iterations.numpy()) == updates
        assert last(run, "off_ring") < 0.2 and last(run, "slope") == pytest.approx(1, abs=0.2)
    x, y = np.loadtxt("points.csv", delimiter=",", skiprows=1).T
    assert len(x) == 1000 and np.abs(np.hypot(x, y) - 1).mean() < 0.2
    assert np.histogram(np.arctan2(y, x), 8, (-np.pi, np.pi))[0].min() > 50


def test_averaged_teacher():
    follow(PAGES / "averaged-teacher.md", shell)
    first, *_, final = stored_history("runs/teacher")
    assert first["val_teacher_accuracy"] < first["val_student_accuracy"]
    assert final["val_teacher_accuracy"] > max(0.75, final["val_student_accuracy"] - 0.015)
    assert same_weights(keras.saving.load_model("exported/teacher.keras"), stepkit.load("runs/scheduled").teacher)

    students = []
    hooks = [lambda step, epoch: students.append(step.student.get_weights()[0])]
    recipe = dataclasses.replace(runpy.run_path("teacher.py")["recipe"], eval_data=None, hooks=hooks)
    teacher = stepkit.train(recipe, epochs=3, steps_per_epoch=1, devices="cpu:2").step.teacher
    np.testing.assert_allclose(teacher.get_weights()[0], np.mean(students, axis=0), atol=1e-6)


def test_fine_tuning():
    follow(PAGES / "fine-tuning.md", shell)
    pretrained, tuned = map(keras.saving.load_model, ["backbone.keras", "exported/backbone.keras"])
    assert same_weights(stepkit.load("runs/tune").backbone, pretrained)
    moved = [type(old) for old, new in zip(pretrained.layers, tuned.layers, strict=True) if not same_weights(old, new)]
    assert moved == [keras.layers.Conv2D, keras.layers.Conv2D, keras.layers.Dense]

    best = max(row["val_accuracy"] for row in stored_history("runs/thawed"))
    assert 0.6 < last("runs/tune", "val_accuracy") < 0.85 < best
    images, labels = runpy.run_path("tune.py")["new_kinds"]("val").arrays
    answers = keras.saving.load_model("exported/model.keras")(images)
    assert np.mean(np.argmax(answers, axis=1) == labels) == pytest.approx(best)


def test_paired_images():
    follow(PAGES / "paired-images.md", shell)
    assert last("runs/fill", "val_loss") < 0.135 and last("runs/flipped", "val_loss") < 0.16  # All black gives 0.29.
    assert Path("runs/fill/samples/filled-000000285.png").exists()

    class Watched(runpy.run_path("fill.py")["Filler"]):
        def evaluate(self, batch):
            corners = [images[:, 0, 0, 0] for images in batch]
            return super().evaluate(batch) | {"flipped": corners[0] == 0, "alike": corners[0] == corners[1]}

    marked = np.zeros([200, 28, 28, 1], np.uint8)
    marked[:, 0, 0] = 255
    (row,) = fit(Watched, [(marked, marked)]).history
    assert row["alike"] == 1 and 0.3 < row["flipped"] < 0.7


def test_csv_and_tfrecord():
    follow(PAGES / "csv-and-tfrecord.md", shell)
    assert all(7 < last(f"runs/{name}", "val_error") < 10 for name in ("prices", "streamed", "records"))
    predicted, real = (np.genfromtxt(name, delimiter=",", names=True)["price"] for name in ("predicted.csv", "val.csv"))
    assert np.abs(predicted - real).mean() == pytest.approx(last("runs/prices", "val_error"), rel=1e-3)

    Command("train", "streamed.py", "--run-dir", "unbroken").ends_with(0)
    assert saved_bits("runs/records") == saved_bits("unbroken")
    assert stored_history("runs/records") == stored_history("unbroken")
    assert "replay" not in Path("runs/records/log.txt").read_text().lower()


def test_no_data_set():
    follow(PAGES / "no-data-set.md", shell)
    x = np.linspace(0, 2 * np.pi, 50, dtype="float32")[:, None]
    for run in ("spring", "measured", "shared"):
        np.testing.assert_allclose(stepkit.load(f"runs/{run}").solution(x), np.sin(x), atol=0.021)

    class Counted(runpy.run_path("spring.py")["Spring"]):
        def forward(self, x):
            return {"loss": self.net(x), "points": tf.size(stepkit.gather(x))}

    assert fit(Counted, None, steps_per_epoch=1, devices="cpu:2").history[0]["points"] == 128


def test_cluster(cluster):
    follow(PAGES / "cluster.md", partial(shell, cluster=cluster))
    alone, together = (stepkit.load(f"runs/{name}/checkpoints/000000150").model for name in ("one", "two"))
    assert_close_weights(alone, together, tolerance=1e-4)
    assert 0.75 < last("runs/one", "val_accuracy") < last("runs/two", "val_accuracy")


@pytest.mark.parametrize("page", [DOCS / "tutorial.md", *sorted(PAGES.glob("*.md"))], ids=lambda page: page.stem)
def test_no_page_and_no_block_escapes_these_tests(page):
    assert never_run(blocks_of(page)) == []
    if page.parent == PAGES:
        assert f"test_{page.stem.replace('-', '_')}" in globals()
        assert f"(how-to/{page.name})" in (DOCS / "tutorial.md").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "No file is named:\n\n```python\n1\n```\n\n```sh\npython a.py\n```\n",
        "Save `a.py`:\n\n```python\n1\n```\n\n```sh\npython b.py\n```\n",
        "Save `a.py`:\n\n```py\n1\n```\n\n```sh\npython a.py\n```\n",
        "Save `a.py`:\n\n```python\n1\n```\n\nAgain `a.py`:\n\n```python\n2\n```\n\n```sh\npython a.py\n```\n",
        "1. Save `a.py`:\n\n   ```python\n   1\n   ```\n",
        "No command printed this:\n\n```text\n1\n```\n",
    ],
)
def test_a_block_that_would_not_run_is_noticed(text):
    Path("page.md").write_text(text)
    with pytest.raises(AssertionError):
        follow(Path("page.md"), lambda *_: "")


def test_only_the_figures_of_shown_output_may_differ():
    shown = "epoch 1/2  step 10  loss 0.5  (1.0s, 10 steps/s)\n...\nFinished.\n"
    output = "epoch 1/2  step 10  loss 2e-05  (1m02s, 0.2 steps/s, 9% waiting on input)\nMore.\nFinished.\n"
    assert_as_shown(output, shown)
    for old, new in [("step 10", "step 11"), ("loss", "cost"), ("2e-05", "nan"), ("More", "Warning: More")]:
        with pytest.raises(AssertionError):
            assert_as_shown(output.replace(old, new), shown)
    with pytest.raises(AssertionError):
        assert_as_shown("\n".join(reversed(output.splitlines())), shown)
