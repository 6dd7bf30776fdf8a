"""`evaluate`, `predict`, and the commands that work on a stored run."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from processes import RECIPES, Command, run
from steps import Line, assert_same_run, facts, fit, floats, gan_recipe, points, stored_history

import stepkit
from stepkit import StepkitError
from stepkit.base.recipe_files import import_recipe
from stepkit.cli.flags import parse_flags
from stepkit.cli.main import main
from stepkit.store.config import as_json


class Judged(Line):
    def evaluate(self, x):
        return {"loss": self.w * x, "noise": self.rng.normal(tf.shape(x))}

    def predict(self, x):
        return {"scaled": self.w * x, "pair": (x, tf.strings.as_string(x))}


def test_they_count_each_example_once_and_keep_the_order(devices, plan):
    x = np.arange(7, dtype=np.float32)
    data = stepkit.Arrays(x, 3)
    result = fit(Judged, [floats(1, 3)], eval_data=data, devices=devices, plan=plan, seed=5)
    row = result.history[0]
    assert stepkit.evaluate(result.step, data) == {"loss": -6, "noise": row["val_noise"]}
    found = stepkit.predict(result.step, data)
    assert found["scaled"].tolist() == (-2 * x).tolist() and len(found["pair"][1]) == 7
    endless = tf.data.Dataset.from_tensor_slices(x).repeat().batch(2)
    assert stepkit.evaluate(result.step, endless, steps=2)["loss"] == -3
    assert stepkit.predict(result.step, endless, steps=2)["pair"][0].tolist() == [0, 1, 2, 3]


def test_inside_a_hook_they_see_averaged_weights_and_change_nothing():
    data = stepkit.Arrays(points(4), 4)
    seen = []
    recipe = gan_recipe(eval_data=data, hooks=[lambda step, epoch: seen.append(stepkit.evaluate(step, data))])
    watched = stepkit.train(recipe, epochs=2)
    assert_same_run(watched, stepkit.train(gan_recipe(eval_data=data), epochs=2))
    for values, row in zip(seen, watched.history, strict=True):
        assert {f"val_{name}": value for name, value in values.items()}.items() < row.items() and len(values) == 3


@pytest.mark.parametrize(
    ("predict", "data", "message"),
    [
        (None, [floats(1)], "has no predict method"),
        (lambda self, x: tf.reduce_sum(x), [floats(1)], "one row an example"),
        (lambda self, x: x, [np.ones((1, 2)), np.ones((1, 3))], r"shape \(2,\) for one batch and \(3,\)"),
        (lambda self, x: x, tf.data.Dataset.range(2).batch(1).repeat(), "endless. Set steps"),
        (lambda self, x: x, floats(1, 2), "Wrap it"),
    ],
)
def test_what_cannot_be_predicted_is_refused(predict, data, message):
    with pytest.raises(StepkitError, match=message):
        stepkit.predict(type("Step", (Line,), {"predict": predict})(), data)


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
    run(
        sys.executable,
        "-c",
        "import sys, stepkit.cli.main as m; m.main(['show', 'a']); assert 'numpy' not in sys.modules",
    )


def from_file(content, *flags):
    Path("a.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    recipe = import_recipe(RECIPES / "small.py")
    options, config = parse_flags(
        ["--config", "a.toml", *flags], recipe.options, recipe.config, prog="", description=""
    )
    return options, as_json(config)


def test_a_config_file_sets_config_and_options_and_flags_win():
    content = "widths = [3, 2]\nlearning-rate = 1\nepochs = 4\n[config]\nsource = 'dataset'\nnote = 'é'\n"
    content += "[options]\nkeep = 2\n"
    options, config = from_file(content)
    assert options == {"epochs": 4, "keep": 2}
    assert config == {"widths": [3, 2], "learning_rate": 1.0, "source": "dataset", "ballast": 1, "note": "é"}
    assert from_file(("\ufeff" + content).replace("\n", "\r\n")) == (options, config)
    assert from_file(content, "--steps", "9", "--widths", "5") == ({"steps": 9, "keep": 2}, {**config, "widths": [5]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("learning_rte = 1", "unknown key 'learning_rte'. Did you mean 'learning_rate'"),
        ("[option]\nkeep = 1", "unknown key 'option'"),
        ("epochs = '3'", "'epochs' is '3'. Give a whole number"),
        ("ballast = 2.5", "'ballast' is 2.5. Give a whole number"),
        ("fresh = 'false'", "Give true or false"),
        ("widths = 3", "'widths' is 3. Give a list"),
        ("source = 'datset'", "Did you mean 'dataset'"),
        ("note = photos", r"not valid TOML.*line 1"),
        ("keep = 1".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_wrong_config_file_names_the_key(content, message):
    with pytest.raises(StepkitError, match=message):
        from_file(content)
