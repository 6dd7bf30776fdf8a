"""The formats tflite and onnx, with the real converters and runtimes. Each file is run here on other inputs."""

import logging
import re
from collections import OrderedDict
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import Shrinking, assert_gives, files_in, opened, require_extra, trained
from keras import layers
from processes import ROOT, Command
from steps import assert_same_run, fit, mlp, points, state_of

import stepkit
from stepkit.cli.main import main
from stepkit.distribute.devices import start

pytestmark = [pytest.mark.extras, pytest.mark.slow]

IMAGES = np.random.default_rng(0).uniform(size=(5, 4, 4, 1)).astype(np.float32)
TOKENS = np.random.default_rng(0).integers(1, 9, (5, 7))


@pytest.fixture(params=["tflite", "onnx"])
def format(request):
    require_extra(request.param)
    return request.param


def exported(model, format):
    return stepkit.export(Shrinking({"model": model}), "out", format=format)["model"]


def convnet():
    return keras.Sequential([
        keras.Input([4, 4, 1]),
        layers.RandomFlip(),
        layers.Normalization(mean=0.5, variance=0.1),
        layers.Conv2D(2, 3, padding="same", activation="leaky_relu"),
        layers.BatchNormalization(momentum=0.5),
        layers.Dropout(0.5),
        layers.Conv2DTranspose(1, 4, strides=2, padding="same"),
    ])  # fmt: skip


def test_a_convnet_is_written_for_inference_with_averaged_or_raw_weights(format, devices):
    step = fit(lambda: Shrinking({"model": convnet()}, use_ema=True), [IMAGES], epochs=3, devices=devices).step
    before, model = state_of(step), step.models["model"]
    mean, raw = (stepkit.export(step, f"{each}", format=format, raw=each)["model"] for each in (False, True))
    assert all(np.array_equal(value, before[key]) for key, value in state_of(step).items())
    assert_gives(raw, model(IMAGES, training=False), input_0=IMAGES)
    with stepkit.averaged(step):
        assert_gives(mean, model(IMAGES, training=False), input_0=IMAGES)
    assert np.abs(opened(mean)(input_0=IMAGES)["output_0"] - model(IMAGES, training=False)).max() > 1e-3


def test_inputs_and_outputs_have_their_names(format):
    x, label, idle = keras.Input([3]), keras.Input([], dtype="int64"), keras.Input([1])
    found = layers.Dense(2, "gelu")(x) + layers.Embedding(3, 2)(label)
    found = layers.Lambda(lambda both: both[0])([found, idle])
    outputs = {"Logits": found, "again": found, "label": keras.ops.argmax(found, 1)}
    model = keras.Model({"my x": x, "label": label, "idle": idle}, outputs)
    inputs = {"label": np.arange(4) % 3, "idle": points(4, 1)}
    expected = model({"my x": points(4), **inputs})
    expected["output_label"] = expected.pop("label")
    assert_gives(exported(model, format), expected, my_x=points(4), **inputs)

    a, b = keras.Input([3], name="z"), keras.Input([3])
    model, x = keras.Model([a, b], [layers.Dense(1)(a - b), a * b]), points(4)
    expected = dict(zip(["output_0", "output_1"], model([x, 2 * x]), strict=True))
    assert_gives(exported(model, format), expected, z=x, input_1=2 * x)


def test_inputs_may_differ_only_in_case(format):
    a, b, x = keras.Input([3], name="X"), keras.Input([3], name="x"), points(4)
    assert_gives(exported(keras.Model([a, b], a - b), format), x, X=2 * x, input_x=x)


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.dense = layers.Embedding(9, 3), layers.Dense(2)

    def call(self, tokens, weights, scale=1.0):
        return {"tags": self.dense(self.embedding(tokens)) * weights[..., None] * scale}


class Tagging(Shrinking):
    def __init__(self):
        super().__init__({"model": Tagger()})
        self.traces = 0

    def run(self, model, tokens):
        self.traces += 1
        return model(tokens, weights=tf.ones_like(tokens, tf.float32), scale=3.0)


def assert_tags_as(step, file):
    expected = step.models["model"](TOKENS, points(5, 7), scale=3.0)
    assert_gives(file, expected, input_0=TOKENS, weights=points(5, 7))


def test_a_subclassed_model_takes_what_the_step_gives_it(format, devices):
    step = fit(Tagging, [TOKENS[:, :3], TOKENS[:, :4]], plan="graph", devices=devices).step
    traces, file = step.traces, stepkit.export(step, "out", format=format)["model"]
    assert_tags_as(step, file)
    assert step.traces == traces


def test_a_stored_run_of_the_eager_plan_and_a_bare_layer(format):
    recipe = stepkit.Recipe(lambda: Shrinking({"model": layers.Embedding(9, 2)}), [TOKENS[:2]])
    step = stepkit.train(recipe, plan="eager", run_dir="run").step
    file = stepkit.export("run", "out", format=format, recipe=recipe)["model"]
    assert_gives(file, step.models["model"](TOKENS), input_0=TOKENS)


class Weighing(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, columns):
        return self.dense(columns["width"] - 3 * columns["age"])


def test_the_columns_of_an_ordered_dict_keep_their_names(format):
    model, columns = Weighing(), OrderedDict(width=points(4), age=points(4) + 1)
    model.compile("sgd", "mse")
    stepkit.fit(model, tf.data.Dataset.from_tensors((columns, points(4, 1))), verbose=0, plan="graph")
    assert_gives(stepkit.export(model, "out", format=format)["model"], model(columns), **columns)


def test_a_model_of_fit_with_no_input_takes_ids(format):
    model = keras.Sequential([layers.Embedding(9, 3), layers.GlobalAveragePooling1D(), layers.Dense(1)])
    model.compile("adam", "mse")
    stepkit.fit(model, TOKENS, points(5, 1), batch_size=2, verbose=0, plan="graph")
    assert_gives(stepkit.export(model, "out", format=format)["model"], model(TOKENS), input_0=TOKENS)


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = keras.Sequential([layers.Dense(2), layers.Dropout(0.5)]), layers.Dense(3)

    def call(self, inputs):
        return {"rebuilt": self.decoder(self.encoder(inputs["x"] * tf.cast(inputs["count"], tf.float32)))}


def test_a_subclassed_model_of_fit_and_its_part(format, devices):
    inputs = {"x": points(5), "count": TOKENS[:, :1].astype(np.int32)}
    with start(devices, threads=None).scope():
        model = Autoencoder()
        model.compile("adam", {"rebuilt": "mse"}, metrics={"rebuilt": "mae"})
    stepkit.fit(model, inputs, {"rebuilt": points(5)}, batch_size=2, verbose=0, plan="graph")
    files = stepkit.export(model, "out", format=format)
    assert list(files) == ["model", "encoder"]
    assert_gives(files["model"], model(inputs), **inputs)
    assert_gives(files["encoder"], model.encoder(points(7)), input_0=points(7))


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_is_written_in_float32(format, precision):
    step = trained(lambda: keras.Sequential([layers.Dense(2), layers.Dense(1)]), points(4), precision=precision)
    first, bias, second, last_bias = step.models["model"].get_weights()
    expected = (points(7) @ first + bias) @ second + last_bias
    assert_gives(stepkit.export(step, "out", format=format)["model"], expected, input_0=points(7))
    assert {each.dtype_policy.name for each in step.models["model"].layers} == {precision}


def test_recurrent_layers_keep_an_open_batch_where_they_can(format, caplog):
    def model_for(length, *recurrent):
        return keras.Sequential([keras.Input([length], dtype="int64"), layers.Embedding(9, 2), *recurrent])

    model = model_for(7, layers.Bidirectional(layers.GRU(2)))
    assert_gives(exported(model, format), model(TOKENS), input_0=TOKENS)
    assert caplog.text == ""
    model, rows = model_for(None, layers.LSTM(2)), TOKENS[: 1 if format == "tflite" else None]
    assert_gives(exported(model, format), model(rows), input_0=rows)
    assert ("takes batches of 1 only" in caplog.text) == (format == "tflite")


def test_a_stateful_layer_keeps_its_state_or_is_refused(format):
    model, x = keras.Sequential([keras.Input([4, 4], batch_size=5), layers.SimpleRNN(2, stateful=True)]), IMAGES[..., 0]
    if format == "onnx":
        with pytest.raises(stepkit.StepkitError, match="forgets a stateful layer's state"):
            exported(model, format)
        return
    run = opened(exported(model, format))
    for _ in range(2):
        np.testing.assert_allclose(run(input_0=x)["output_0"], model(x), atol=1e-5)


class Jittery(keras.Model):
    def __init__(self):
        super().__init__()
        self.convolution = keras.Sequential([keras.Input([4, 4, 1]), layers.Conv2D(1, 1)])

    @tf.function(input_signature=[tf.TensorSpec([None, 4, 4, 1])])
    def features(self, images):
        return self.convolution(images) + tf.random.uniform([], 0, 1e-7)

    def call(self, images):
        return self.features(images)


def test_no_trace_from_training_gets_into_the_file(format):
    """That of `features` would draw from a variable of the run's, by ops that neither runtime has."""
    step = trained(Jittery, IMAGES)
    expected = step.models["model"].convolution(IMAGES)
    assert_gives(stepkit.export(step, "out", format=format)["model"], expected, input_0=IMAGES)


def test_only_sizes_and_values_that_the_model_takes_are_tried(format):
    x = keras.Input([None])
    places = layers.Embedding(6, 1)(keras.ops.cumsum(keras.ops.ones_like(x, "int32"), 1))
    model, x = keras.Model(x, places * keras.ops.log(x)[..., None]), np.abs(points(2, 5))
    assert_gives(exported(model, format), model(x), input_0=x)


class Drawing(keras.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.seeds, self.rng = draw, keras.random.SeedGenerator(0), tf.random.Generator.from_seed(0)

    def call(self, x):
        return {"mean": 2 * x, "drawn": 2 * x + self.draw(self, x)}


@pytest.mark.parametrize(
    ("draw", "spread"),
    [
        (lambda layer, x: keras.random.normal(tf.shape(x), stddev=3.0, seed=layer.seeds), 3),
        (lambda layer, x: keras.random.dropout(tf.ones_like(x), 0.2, seed=layer.seeds) - 1, 0.5),
        (lambda layer, x: layer.rng.uniform(tf.shape(x), -3, 3), 3**0.5),
        (lambda layer, x: tf.random.normal(tf.shape(x)), 1),
    ],
)
def test_a_file_draws_as_its_model_does(format, draw, spread):
    x = keras.Input([3])
    run = opened(exported(keras.Model(x, Drawing(draw)(x)), format))
    first, second = (run(input_0=np.ones((4000, 3), np.float32)) for _ in range(2))
    assert (first["mean"] == 2).all() and not np.array_equal(first["drawn"], second["drawn"])
    assert (first["drawn"].mean(), first["drawn"].std()) == pytest.approx((2, spread), rel=0.1)


def test_dropout_may_share_its_mask_over_the_first_axes(format):
    x = keras.Input([64])
    model = keras.Model(x, layers.Lambda(lambda x: keras.random.dropout(x, 0.5, [64]))(x))
    first, second = opened(exported(model, format))(input_0=np.ones((2, 64), np.float32))["output_0"]
    assert np.array_equal(first, second) and set(first) == {0, 2}


class Treacherous(keras.Layer):
    """Does something else in a graph, and so in a file."""

    def __init__(self, eagerly, in_a_graph):
        super().__init__()
        self.eagerly, self.in_a_graph = eagerly, in_a_graph

    def call(self, x):
        return (self.eagerly if tf.executing_eagerly() else self.in_a_graph)(x)


def singular_values(x):
    return tf.linalg.svd(x[:, None], compute_uv=False)


@pytest.mark.parametrize(
    ("eagerly", "in_a_graph", "message"),
    [
        (tf.abs, lambda x: 1.01 * tf.abs(x), "'output_0' is off by"),
        (tf.abs, tf.sqrt, "'output_0' is off by"),
        (tf.abs, lambda x: tf.abs(x)[:, :1], "has the shape"),
        (singular_values, singular_values, "has no counterpart of TensorFlow's Svd. Do without"),
        (lambda x: tf.gather(x, [5], axis=1), tf.abs, "does not run on made-up inputs"),
    ],
)
def test_a_bad_file_is_not_written_and_the_others_are(format, eagerly, in_a_graph, message, capfd):
    bad = keras.Sequential([keras.Input([3]), Treacherous(eagerly, in_a_graph)])
    with pytest.raises(stepkit.StepkitError, match=f"cannot export 'bad': .*{message}"):
        stepkit.export(Shrinking({"bad": bad, "good": mlp(1)}), "out", format=format)
    assert set(files_in("out")) == {f"good.{format}", f".good.{format}.stepkit"}
    assert capfd.readouterr() == ("", "") and logging.root.manager.disable == logging.NOTSET


def test_ids_that_are_given_as_floats_are_checked_beyond_the_first(format):
    ids, embedding = keras.Input([7]), layers.Embedding(9, 1, keras.initializers.Constant(np.arange(9.0)[:, None]))
    assert_gives(exported(keras.Model(ids, embedding(ids)), format), embedding(TOKENS), input_0=TOKENS.astype("f"))
    with pytest.raises(stepkit.StepkitError, match="'output_0' is off by"):
        exported(keras.Model(ids, Treacherous(tf.abs, tf.square)(embedding(ids))), format)


def test_only_a_good_file_replaces_an_earlier_one_and_none_the_users(format):
    exported(mlp(1), format)
    file = exported(model := mlp(1), format)
    assert_gives(file, model(points(2)), input_0=points(2))
    before = files_in("out")
    with pytest.raises(stepkit.StepkitError, match="is still the earlier file"):
        exported(keras.Sequential([keras.Input([3]), Treacherous(tf.abs, tf.square)]), format)
    assert files_in("out") == before
    file.write_text("mine")
    with pytest.raises(stepkit.StepkitError, match="Move it away"):
        exported(model, format)
    assert file.read_text() == "mine"


def test_out_may_be_a_url(format):
    fsspec, model = pytest.importorskip("fsspec"), mlp(1)
    url = f"memory://exports/model.{format}"
    for _ in range(2):
        assert stepkit.export(Shrinking({"model": model}), "memory://exports", format=format) == {"model": url}
    fsspec.filesystem("memory").get_file(url, file := f"model.{format}")
    assert_gives(file, model(points(2)), input_0=points(2))


def test_a_hook_may_export_and_changes_no_bit(format, devices):
    def ship(step, epoch):
        stepkit.export(step, f"epoch{epoch.number}", format=format)

    shipping, plain = (
        fit(Tagging, [TOKENS], hooks=each, epochs=2, plan="graph", devices=devices) for each in ([ship], [])
    )
    assert_same_run(shipping, plain)
    assert_tags_as(plain.step, f"epoch2/model.{format}")


def test_the_command_says_only_what_it_wrote(format):
    np.savez("images.npz", images=np.zeros((6, 4, 4), np.uint8), labels=np.arange(6) % 3)
    flags = "--data images.npz --size 4 --steps 2 --plan graph --threads 1 --devices cpu:2"
    assert main(["train", "cgan", *flags.split()]) == 0
    said = Command("export", "runs/cgan", "--out", "out", "--format", format, "--models", "generator").ends_with(0)
    assert re.fullmatch(
        rf"Wrote out/generator.{format} \(averaged weights\)\n"
        r"  input_0 float32\[batch, 64\], input_1 int64\[batch\] -> output_0\n"
        r"  Checked with (LiteRT|ONNX Runtime): at most \S+ from the Keras model\n",
        said,
    )
    noise, labels = points(5, 64), np.arange(5)
    expected = stepkit.load("runs/cgan", averaged=True).generator([noise, labels])
    assert_gives(f"out/generator.{format}", expected, input_0=noise, input_1=labels)


def test_the_examples_in_the_docs_run():
    require_extra("tflite")
    require_extra("onnx")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL):
        exec(code, names)
    for found in (names["from_litert"], names["from_onnx"]):
        np.testing.assert_allclose(found, [[3], [6]], atol=0.01)
    assert Path("exported/model.onnx").is_file()
