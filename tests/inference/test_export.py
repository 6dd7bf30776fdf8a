"""`stepkit.export` and `--models`: what is written, from what, and what is refused before anything is."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import Shrinking, files_in, trained
from keras import layers
from steps import fit, mlp, points, same_weights

import stepkit
from stepkit.cli.main import main

RECIPE = """
import keras, numpy as np, stepkit

class Pair(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.block = keras.layers.Dense(1, None, False, "ones")
        self.generator, self.critic = (keras.Sequential([keras.Input([1]), self.block]) for _ in range(2))
        self.optimizer = keras.optimizers.SGD(1.0)

    def train(self, x):
        return stepkit.minimize(self.evaluate, x, {"loss": (self.generator, self.optimizer)})

    def evaluate(self, x):
        return {"loss": self.generator(x)[:, 0]}

data = [np.ones((2, 1), np.float32)]
options = stepkit.Options(epochs=3, plan="graph", best="max:val_loss", run_dir="run")
recipe = stepkit.Recipe(Pair, data, eval_data=data, options=options)
"""


@pytest.fixture
def recipe():
    Path("r.py").write_text(RECIPE)
    exec(RECIPE, names := {"__name__": __name__})
    return names["recipe"]


def weight_in(path):
    return keras.saving.load_model(path).get_weights()[0].item()


def test_it_takes_a_step_a_run_or_a_stored_run(recipe):
    run = stepkit.train(recipe)
    for index, (given, how, weight) in enumerate([
        (run.step, {}, -2),
        (run, {}, -2),
        ("run", {"recipe": recipe}, -2),
        (Path("run"), {"recipe": "r.py", "which": "best"}, 0),
    ]):  # fmt: skip
        files = stepkit.export(given, f"out{index}", **how)
        assert files == {name: Path(f"out{index}/{name}.keras") for name in ("block", "generator", "critic")}
        assert weight_in(files["generator"]) == weight


def test_models_picks_what_is_written():
    step = trained(lambda: {"a": mlp(1), "b": mlp(1), "a,b": mlp(1), "c": mlp(1)}, points(2))
    choices = [("b", ["b"]), (["c", "a", "c"], ["c", "a"]), ("a, c", ["a", "c"]), (("a,b",), ["a,b"])]
    for index, (models, names) in enumerate(choices):
        assert list(stepkit.export(step, f"out{index}", models=models)) == names
        assert set(files_in(f"out{index}")) == {f"{name}.keras" for name in names}


@pytest.mark.slow
def test_the_flag_picks_what_is_written(recipe, capsys):
    stepkit.train(recipe)
    for flags, names in [
        ("--models generator", {"generator"}),
        ("--models generator critic", {"generator", "critic"}),
        ("--models block,critic --models generator", {"block", "generator", "critic"}),
    ]:
        assert main(["export", "run", "--recipe", "r.py", "--out", f"with {flags}", *flags.split()]) == 0
        assert set(files_in(f"with {flags}")) == {f"{name}.keras" for name in names}
    assert main(["export", "run", "--recipe", "r.py", "--out", "out", "--models", "critic", "generater"]) == 2
    assert "Did you mean 'generator'? It has: block, critic, generator." in capsys.readouterr().err
    assert main(["export", "run", "--out", "out", "--models"]) == 2
    assert "--models needs the name of a model" in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": ["model", "modle"]}, "no model named 'modle'. Did you mean 'model'. It has: model, unbuilt"),
        ({"models": "unbuilt"}, "'unbuilt' is no Keras model that has been built"),
        ({"models": []}, "needs the name of a model"),
        ({"models": ","}, "needs the name of a model"),
        ({"models": [1]}, "needs the name of a model"),
        ({"format": "pickle"}, "format is 'pickle'. Give keras, saved_model, tflite or onnx"),
        ({"format": None}, "format is None"),
        ({"out": None}, "out is None"),
        ({"which": "best"}, "Give the folder of the run"),
        ({"step": Shrinking}, "no trained step"),
        ({"step": "absent"}, "absent does not exist"),
    ],
)
def test_bad_input_writes_nothing(arguments, message):
    step = Shrinking({"model": mlp(1), "unbuilt": layers.Dense(1)})
    with pytest.raises(stepkit.StepkitError, match=message):
        stepkit.export(**{"step": step, "out": "out", **arguments})
    assert not Path("out").exists()


@pytest.mark.parametrize(("out", "cause"), [("a\tb", "holds a control character"), ("a" * 400, "is too long")])
def test_an_out_that_is_no_path_is_refused_before_the_run_is_opened(out, cause, capsys):
    assert main(["export", "absent", "--out", out]) == 2 and cause in capsys.readouterr().err


def test_it_writes_averaged_or_raw_weights_and_leaves_the_step_as_it_was():
    step = fit(lambda: Shrinking({"model": mlp(1)}, use_ema=True), [points(2)], epochs=3, plan="graph").step
    raw, mean = (keras.saving.load_model(stepkit.export(step, f"{each}", raw=each)["model"]) for each in (True, False))
    assert same_weights(raw, step.models["model"]) and not same_weights(mean, raw)
    with stepkit.averaged(step):
        assert same_weights(mean, step.models["model"])


def test_a_compiled_model_is_written_whole():
    model = mlp(2, 1)
    model.compile("sgd", "mse")
    stepkit.fit(model, points(4), points(4, 1), verbose=0, plan="graph")
    files = stepkit.export(model, "out", format="saved_model")
    assert files == {"model": Path("out/model")}
    loaded = tf.saved_model.load(files["model"])
    np.testing.assert_allclose(loaded.serve(points(2)), model(points(2)), atol=1e-6)


class Augmenting(keras.Model):
    def __init__(self):
        super().__init__()
        self.flip = layers.RandomFlip()

    def call(self, x):
        return self.flip(x)


@pytest.mark.parametrize(
    ("make", "name"),
    [(lambda: keras.Sequential([keras.Input([2, 2, 1], name="x"), layers.RandomFlip()]), "x"), (Augmenting, "args_0")],
)
def test_a_saved_model_does_not_augment(make, name):
    model, images = make(), np.arange(128, dtype=np.float32).reshape(32, 2, 2, 1)
    assert not np.array_equal(model(images, training=True), images)
    loaded = tf.saved_model.load(stepkit.export(Shrinking({"model": model}), "out", format="saved_model")["model"])
    np.testing.assert_array_equal(loaded.serve(images), images)
    np.testing.assert_array_equal(loaded.signatures["serving_default"](**{name: images})["output_0"], images)
    assert not np.array_equal(model.__call__(images, training=True), images)


class OnlyEager(keras.Model):
    def call(self, x):
        return 2 * x.numpy()

    def get_config(self):
        return {"width": self.settings["width"]}


@pytest.mark.parametrize(("format", "cause"), [("saved_model", "'numpy'"), ("keras", "'settings'")])
def test_any_error_of_a_model_holds_up_no_other(format, cause):
    (bad := OnlyEager())(points(2))
    with pytest.raises(stepkit.StepkitError, match=f"cannot export 'bad': .*no attribute {cause}.*try --format"):
        stepkit.export(Shrinking({"bad": bad, "good": mlp(1)}), "out", format=format)
    assert [each.stem for each in Path("out").iterdir()] == ["good"]


def test_a_layer_that_cannot_stand_alone_fails_only_if_it_would_be_missed(caplog):
    attention, x = layers.MultiHeadAttention(1, 2), keras.Input([2, 2])
    models = {"attention": attention, "model": keras.Model(x, attention(x, x))}
    assert list(stepkit.export(Shrinking(models), "out")) == ["model"]
    assert "'attention', a layer that is part of a model, is left out" in caplog.text
    for step, names in [(Shrinking(models), "attention"), (Shrinking({"attention": attention}), None)]:
        with pytest.raises(stepkit.StepkitError, match=r"cannot export 'attention'.*Put it in a keras.Model"):
            stepkit.export(step, "out", models=names)


@pytest.mark.parametrize(("format", "module"), [("tflite", "ai_edge_litert.interpreter"), ("onnx", "onnxruntime")])
def test_a_missing_extra_is_named_before_the_run_is_loaded(format, module, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["export", "absent", "--out", "out", "--format", format]) == 2
    assert f'"stepkit[{format}]"' in capsys.readouterr().err


def test_a_keras_without_the_litert_exporter_is_named(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.14.1")
    with pytest.raises(stepkit.StepkitError, match=r'and this is 3.14.1. Run: pip install "keras>=3.15"'):
        stepkit.export(Shrinking({"model": mlp(1)}), "out", format="tflite")


def test_a_wrong_format_is_refused_without_tensorflow():
    code = "from stepkit.cli.main import main; import sys; main(sys.argv[1:]); print('tensorflow' in sys.modules)"
    command = [sys.executable, "-c", code, "export", "run", "--out", "out", "--format", "h5"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "False\n" and "--format is 'h5'" in done.stderr
