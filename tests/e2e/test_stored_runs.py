"""The commands that work on a stored run."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from made_runs import make_grid
from PIL import Image
from processes import Command, run
from steps import Line, facts, fit, floats, stored_history

from stepkit.cli.main import main


def test_a_classifier_from_a_folder_to_its_export():
    for index in range(20):
        for folder in (f"pets/{'dark' if index % 2 else 'light'}", "unsorted"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.new("L", (5, 6), 0 if index % 2 else 255).save(f"{folder}/{index:02}.png")
    Path("small.toml").write_text("data = 'pets'\nsize = 4\nbatch-size = 9\nepochs = 20\nbest = 'min:val_loss'")
    assert "Found 20 images in pets, in 2 classes: dark, light." in Command(
        "train", "classifier", "--config", "small.toml", "--patience", 20
    ).ends_with(0)
    best = min(stored_history("runs/classifier"), key=lambda row: row["val_loss"])
    evaluating = Command("eval", "runs/classifier", "--best", "--json")
    predicting = Command("predict", "runs/classifier", "--data", "unsorted", "--out", "out/found.npz")
    assert json.loads(evaluating.ends_with(0).splitlines()[-1])["loss"] == pytest.approx(best["val_loss"])
    predicting.ends_with(0)
    with np.load("out/found.npz") as found:
        assert found["label"].tolist() == [1, 0] * 10 and found["files"][3] == "03.png"
        right = found["probabilities"][0]

    shutil.copytree("pets/light", "some/light")
    assert "accuracy 1" in Command("eval", "runs/classifier", "--data", "some").ends_with(0)
    Path("some/light").rename("some/lite")
    assert "Did you mean 'light'" in Command("eval", "runs/classifier", "--data", "some").ends_with(2)

    for exporting in [
        Command("export", "runs/classifier", "--out", "out", "--format", each) for each in ("keras", "saved_model")
    ]:
        exporting.ends_with(0)
    check = (
        "import sys; sys.modules['stepkit'] = None; import keras, tensorflow as tf; x = tf.fill([1, 4, 4, 1], 255.0); "
        "held = tf.saved_model.load('out/model'); models = keras.saving.load_model('out/model.keras'), held.serve; "
        "print([tf.nn.softmax(each(x))[0].numpy().tolist() for each in models])"
    )
    np.testing.assert_allclose(json.loads(run(sys.executable, "-c", check).stdout), [right] * 2, atol=1e-6)


def test_a_step_with_only_samples_predicts_pictures():
    Path("drawing.py").write_text("from steps import gan_recipe\nrecipe = gan_recipe()")
    Command("train", "drawing.py").ends_with(0)
    predicting, evaluating = Command("predict", "runs/drawing", "--out", "pictures"), Command("eval", "runs/drawing")
    assert "has no eval_data" in evaluating.ends_with(2) and "Wrote pictures/fake.png" in predicting.ends_with(0)
    assert Path("pictures/fake.png").read_bytes() == Path("runs/drawing/samples/fake-000000005.png").read_bytes()


def test_show_tells_of_a_live_run_a_dead_one_and_their_differences(capsys):
    def shown(*arguments):
        capsys.readouterr()
        assert main(["show", *arguments]) == 0
        return capsys.readouterr().out

    live = []

    def hook(step, epoch):
        live.append(json.loads(shown("a", "--json"))["runs"][0]["status"])
        return {"[red]odd": np.nan if epoch.number == 2 else epoch.number}

    fit(Line, [floats(1)], epochs=3, run_dir="a", best="min:loss", keep=2, hooks=[hook])
    fit(Line, [floats(1)], epochs=2, run_dir="b", seed=7)
    Path("b/run.json").write_text(json.dumps({**facts("b"), "status": "running"}))
    one, both = shown("a"), json.loads(shown("a", "b", "--json"))
    assert live == ["running"] * 3 and [each["status"] for each in both["runs"]] == ["finished", "killed"]
    assert "loss -2 in epoch 3" in one and "█▅▁" in one and "[red]odd" in one and "▁ █" in one
    assert both["runs"][0]["checkpoints"] == [2, 3] and both["differences"].keys() == {"epochs", "seed", "keep", "best"}
    assert "seed" in shown("a", "b") and "batch_norm" not in shown("a", "b")
    assert main(["show", "."]) == 2 and "These inside it are: a, b." in capsys.readouterr().err
    lines = "show a", "show a b --sort loss", "show a b --html report.html"
    check = f"assert not any(m.main(each.split()) for each in {lines}) and 'numpy' not in sys.modules"
    run(sys.executable, "-c", f"import sys, stepkit.cli.main as m; {check}")


def test_show_fits_the_terminal_that_it_is_in():
    make_grid("runs", 10)
    reader, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 60))
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"} | {"TERM": "dumb"}
    command = [sys.executable, "-m", "stepkit", "show", "runs/*"]
    with subprocess.Popen(command, stdout=terminal, env=environment), os.fdopen(reader, "rb", buffering=0) as screen:
        os.close(terminal)
        lines = list(itertools.takewhile(lambda line: "10 runs" not in line, map(bytes.decode, screen)))
    assert 50 < max(len(line.rstrip()) for line in lines) <= 60 and "-6,701,935" in "".join(lines)
