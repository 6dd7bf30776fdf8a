"""`stepkit.sample`: what draws the samples, and the files that they become."""

import random
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin
from steps import Line, fit, floats, mlp, state_of

import stepkit
from stepkit import StepkitError

DATA = [floats(1, 1, 1)]


def step_with(**methods):
    return fit(type("Step", (Line,), methods), DATA, plan="eager").step


def pictures(self):
    return {"fake": self.rng.uniform([3, 4, 5])}


def rows(self, batch):
    return {"rows": self.rng.normal([tf.shape(batch)[0], 2])}


def pixels_in(folder):
    return np.array([np.asarray(Image.open(each)) for each in sorted(Path(folder).glob("*.png"))])


def files():
    return {each: each.read_bytes() for each in Path().rglob("*") if each.is_file()}


def uniform_in_a_graph():
    function = tf.function(lambda: tf.random.uniform([3, 1]))
    function()
    return lambda self: function()


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda self: self.rng.uniform([3, 1]),
        lambda: lambda self: tf.random.uniform([3, 1]),
        lambda: lambda self: keras.random.uniform([3, 1]),
        lambda: lambda self: keras.random.uniform([3, 1], seed=self.of_keras),
        lambda: lambda self: self.of_tensorflow.uniform([3, 1]),
        lambda: lambda self: self.of_numpy.random([3, 1]),
        lambda: lambda self: self.of_old_numpy.rand(3, 1),
        lambda: lambda self: [[self.of_python.random()] for _ in range(3)],
        lambda: lambda self: np.random.rand(3, 1),
        uniform_in_a_graph,
    ],
)
def test_a_sample_depends_on_its_seed_and_its_number_alone(make):
    draw = make()
    step = type("Step", (Line,), {"samples": lambda self: {"x": draw(self)}})()
    step.of_keras, step.of_tensorflow = keras.random.SeedGenerator(1), tf.random.Generator.from_seed(1)
    step.of_numpy, step.of_old_numpy, step.of_python = (
        np.random.default_rng(1),
        np.random.RandomState(1),
        random.Random(1),
    )
    before = state_of(step)
    many, few, other = (stepkit.sample(step, n, seed=seed)["x"][:, 0].tolist() for n, seed in [(8, 1), (4, 1), (8, 2)])
    assert few == many[:4] and len({*many, *other}) == 16
    np.testing.assert_equal(state_of(step), before)
    assert step.of_python.random() == random.Random(1).random()


def test_the_weights_are_averaged_and_the_devices_do_not_matter(devices):
    class Averaging(Line):
        def __init__(self):
            super().__init__()
            self.optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)

        def predict(self, batch):
            return {"w": self.w + tf.zeros_like(batch), "noise": self.rng.normal(tf.shape(batch))}

    run = fit(Averaging, DATA, epochs=2, devices=devices, plan="graph", run_dir="run")
    found = stepkit.sample(run, 7)
    assert found["w"].tolist() == [-1.5] * 7 and run.step.w.numpy() == -2
    np.testing.assert_equal(stepkit.sample("run", 7, seed=0, recipe=stepkit.Recipe(Averaging, [])), found)


def encodes(self, x):
    return {"code": 2 * x}


def reconstructs(self, x):
    return {"again": x + self.rng.normal(tf.shape(x))}


def fixed(self):
    return {"same": tf.ones([3, 2, 2])}


@pytest.mark.parametrize(
    ("methods", "asked", "names"),
    [
        ({"predict": rows, "samples": pictures}, {}, ["rows"]),
        ({"predict": rows, "samples": pictures}, {"draw_with": "samples"}, ["fake"]),
        ({"predict": encodes, "samples": pictures}, {}, ["fake"]),
        ({"predict": reconstructs, "samples": pictures}, {}, ["fake"]),
        ({"predict": lambda self, batch: batch["absent"], "samples": pictures}, {}, ["fake"]),
        ({"predict": lambda self: 1, "samples": pictures}, {}, ["fake"]),
        ({"predict": reconstructs, "samples": pictures}, {"data": DATA}, ["again"]),
        ({"predict": lambda self, x: self.rng.normal([2])}, {}, ["samples"]),
        ({"samples": lambda self: fixed(self) | pictures(self)}, {}, ["fake"]),
    ],
)
def test_the_method_that_draws_is_found(methods, asked, names):
    step = step_with()
    step.__class__ = type("Step", (Line,), methods)
    found = stepkit.sample(step, 5, **asked)
    assert {name: len(each) for name, each in found.items()} == dict.fromkeys(names, 5)


def test_labels_come_in_order_pass_after_pass_with_new_noise():
    step = step_with(predict=lambda self, x: {"label": x, "text": tf.strings.as_string(x), **rows(self, x)})
    found = stepkit.sample(step, 7, data=stepkit.Arrays(np.array([1, 2, 30]), 2))
    assert found["label"].tolist() == [1, 2, 30] * 2 + [1] and len(np.unique(found["rows"])) == 14
    stepkit.sample(step, 7, data=stepkit.Arrays(np.array([1, 2, 30]), 2), out="table")
    np.testing.assert_equal(dict(np.load("table/samples.npz")), found)
    assert found["text"][2] == "30"


@pytest.mark.parametrize(
    ("methods", "asked", "message"),
    [
        ({}, {}, "has no samples or predict method"),
        ({"samples": pictures}, {"draw_with": "predict"}, "has no predict method"),
        ({"predict": reconstructs}, {}, "Pass data="),
        ({"samples": fixed}, {"count": 4}, "returns the same 3 each time"),
        ({"predict": lambda self, x: self.rng.normal([])}, {}, "one row a sample"),
        ({"predict": lambda self, x: self.rng.normal([0])}, {}, "at least one row"),
        ({"predict": lambda self, x: np.ones([1, random.randrange(1, 99)])}, {"data": DATA}, "Pad or cast"),
        ({"samples": pictures}, {"count": 0}, "count is 0"),
        ({"samples": pictures}, {"count": 2.5}, "count is 2.5"),
        ({"samples": pictures}, {"seed": -1}, "seed is -1"),
        ({"samples": pictures}, {"pixel_range": (1, 1)}, "a larger one of white"),
        ({"samples": pictures}, {"config": {"label": 3}}, "Give the folder of the run"),
        ({"samples": pictures}, {"out": "one.png"}, "as one .png file"),
        ({"samples": pictures}, {"out": "table.csv"}, "fits no table"),
    ],
)
def test_what_cannot_be_drawn_is_refused(methods, asked, message):
    with pytest.raises(StepkitError, match=message):
        stepkit.sample(step_with(**methods), **asked)
    assert files() == {}


def test_pictures_that_never_change_are_given_once():
    assert len(stepkit.sample(step_with(samples=fixed))["same"]) == 3


@pytest.mark.parametrize(
    ("low", "high", "asked", "black", "white"),
    [
        (0.2, 0.6, None, 0, 1),
        (-0.1, 1.1, None, 0, 1),
        (-1, 0.5, None, -1, 1),
        (-0.1, 0.1, None, -1, 1),
        (0, 200, None, 0, 255),
        (0.2, 0.6, (-1, 1), -1, 1),
    ],
)
def test_all_pictures_share_one_scale(low, high, asked, black, white):
    step = step_with(predict=lambda self, x: self.rng.uniform([3, 4, 5, 3], low, high))
    stepkit.sample(step, 5, out="out", pixel_range=asked)
    shares = (stepkit.sample(step, 5)["samples"] - black) / (white - black)
    np.testing.assert_array_equal(pixels_in("out"), np.round(shares.clip(0, 1) * 255))


def test_pictures_of_several_names_and_other_rows_each_get_their_place(caplog):
    def predict(self, x):
        series, grey, wild = self.rng.normal([3, 6, 2]), self.rng.uniform([3, 4, 4]), 9 * self.rng.normal([3, 1, 1, 1])
        return {"a/b": grey, "wild": wild / 2, "series": series}

    stepkit.sample(step_with(predict=predict), 2, out="out")
    names = ["a%2Fb/000000.png", "a%2Fb/000001.png", "samples.npz", "wild/000000.png", "wild/000001.png"]
    assert sorted(map(str, files())) == [f"out/{each}" for each in names]
    assert np.load("out/samples.npz")["series"].shape == (2, 6, 2) and "'wild' lie far outside" in caplog.text


def test_a_draw_replaces_earlier_samples_and_nothing_else(caplog):
    step = step_with(samples=pictures)
    stepkit.sample(step, 8, seed=1, out="out")
    earlier = files()
    with Image.open("out/000006.png") as image:
        image.putpixel((0, 0), 255 - image.getpixel((0, 0)))
        text = PngImagePlugin.PngInfo()
        text.add_text("stepkit", image.info["stepkit"])
        image.save("out/000006.png", pnginfo=text)
    Path("out/notes.txt").write_text("mine")
    painted = files()
    with pytest.raises(StepkitError, match=r"000006\.png exists"):
        stepkit.sample(step, 7, seed=2, out="out")
    assert files() == painted
    stepkit.sample(step, 2, seed=1, out="out")
    assert sorted(each.name for each in files()) == ["000000.png", "000001.png", "000006.png", "notes.txt"]
    assert files()[Path("out/000001.png")] == earlier[Path("out/000001.png")] and "000006.png on" in caplog.text


def test_a_draw_that_fails_leaves_the_earlier_one_whole():
    def failing_later():
        yield from DATA * 2
        raise OSError("the data's own")

    step = step_with(predict=lambda self, x: pictures(self))
    stepkit.sample(step, 4, out="out", pixel_range=(0, 1))
    before = files()
    with pytest.raises(OSError, match="the data's own"):
        stepkit.sample(
            step, 99, seed=1, out="out", pixel_range=(0, 1), data=stepkit.EachPass(lambda _: failing_later())
        )
    assert files() == before and len(list(Path("out").iterdir())) == 4


def test_a_folder_may_be_a_url():
    fsspec = pytest.importorskip("fsspec")
    step, url = step_with(samples=pictures), f"memory://{Path.cwd().name}/out"
    for count in (3, 2):
        stepkit.sample(step, count, out=url)
    stepkit.sample(step, 2, out="out")
    assert dict(fsspec.get_mapper(url)) == {each.name: content for each, content in files().items()}


@dataclass(frozen=True)
class Config:
    label: int = 0
    width: int = 2
    note: str = ""
    refines: bool = False


class Labelled(Line):
    def __init__(self, config):
        super().__init__()
        self.model = mlp(config.width)
        if config.refines:
            self.refiner = mlp(1)

    predict, samples = reconstructs, pictures


def test_a_stored_run_takes_another_config(caplog):
    recipe = stepkit.Recipe(Labelled, lambda config: [floats(1, 1) * 100 * config.label], Config())
    stepkit.train(recipe, run_dir="run", plan="eager")

    def drawn(**config):
        return stepkit.sample("run", 4, recipe=recipe, config=config)

    assert "fake" in drawn(note="not the data") and drawn(label=3)["again"] == pytest.approx([300] * 4, abs=5)
    with pytest.raises(StepkitError, match=r"width changed from 2 to 3: 'model' does not fit") as refusal:
        drawn(width=3)
    with pytest.raises(StepkitError, match="Did you mean 'label'"):
        drawn(lable=3)
    drawn(refines=True)
    assert "--restore" not in str(refusal.value) and "holds nothing for refiner" in caplog.text


NOISE = np.random.default_rng(0)


def test_a_generator_that_the_seed_cannot_reach_is_told_of(caplog):
    of_tensorflow = tf.random.Generator.from_seed(0)
    for name, draw in {
        "NOISE": lambda: NOISE.random((4, 2)),
        "of_tensorflow": lambda: of_tensorflow.normal([4]),
    }.items():
        stepkit.sample(step_with(samples=lambda self, draw=draw: {"x": tf.reshape(draw(), [1, 2, -1])}), 2, seed=1)
        assert f"the generator {name}, which the step does not hold" in caplog.text
    caplog.clear()
    stepkit.sample(step_with(samples=pictures, unused=lambda self: NOISE.random()), 2, seed=1)
    assert "does not hold" not in caplog.text


@pytest.mark.parametrize("method", ["samples", "predict"])
def test_a_collapsed_generator_still_gives_its_samples(method, caplog):
    saturated = {
        "samples": lambda self: {"fake": tf.sigmoid(self.rng.normal([8, 4, 4, 1]) + 50)},
        "predict": lambda self, batch: {"fake": tf.sigmoid(rows(self, batch)["rows"] + 50)},
    }
    assert len(stepkit.sample(step_with(**{method: saturated[method]}), 100)["fake"]) == 100
    assert "collapsed" in caplog.text
