"""`stepkit.fit` takes what `Model.fit` takes, and means the same by it."""

import inspect
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras_models import X, Y, assert_alike, assert_as_fit, classifier, keras_fit, trained_by
from steps import assert_same_state

import stepkit
from stepkit import StepkitError


def test_its_arguments_are_those_of_fit():
    def arguments(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()][1:]

    assert arguments(stepkit.fit)[:-1] == arguments(keras.Model.fit)


def dataset():
    return tf.data.Dataset.from_tensor_slices((X.astype("f"), Y)).batch(5)


def generator():
    while True:
        yield from ((X[at : at + 4], Y[at : at + 4]) for at in range(0, 20, 4))


class Drifting(keras.utils.PyDataset):
    shift = 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return [X[index::3][:7] + self.shift, Y[index::3][:7]]

    def on_epoch_end(self):
        self.shift += 0.5


ARGUMENTS = {
    "split": lambda: {"x": X, "y": Y, "batch_size": 4, "validation_split": 0.3, "class_weight": {0: 3.0}},
    "weights": lambda: {
        **{"x": X, "y": Y, "sample_weight": np.arange(22.0), "validation_data": (X, Y, np.ones(22)), "epochs": 5},
        **{"validation_batch_size": 3, "validation_steps": 2, "validation_freq": 2, "initial_epoch": 1},
    },
    "steps": lambda: {"x": tf.constant(X), "y": Y, "batch_size": 4, "steps_per_epoch": 4, "epochs": 3},
    "dataset": lambda: {"x": dataset(), "validation_data": dataset(), "class_weight": {1: 2}, "validation_freq": [2]},
    "endless": lambda: {"x": dataset().repeat(), "steps_per_epoch": 3},
    "generator": lambda: {"x": generator(), "steps_per_epoch": 3},
    "py_dataset": lambda: {"x": Drifting(), "class_weight": {0: 2.0}},
}


@pytest.mark.slow(every_version=True)
@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("case", ARGUMENTS)
def test_data_and_arguments(case):
    assert_as_fit(lambda: (classifier(weighted_metrics=["accuracy"]), {"shuffle": False, **ARGUMENTS[case]()}))


def several_heads():
    ids, extra = keras.Input([3], dtype="int64", name="ids"), keras.Input([3], name="extra")
    tokens = layers.Embedding(4, 2, mask_zero=True)(ids)
    pooled = layers.Concatenate()([layers.GlobalAveragePooling1D()(tokens), extra])
    outputs = {
        "tag": layers.Dense(1, name="tag")(tokens),
        "kind": layers.Dense(2, "softmax", kernel_regularizer="l2", name="kind")(pooled),
    }
    model = keras.Model({"ids": ids, "extra": extra}, outputs)
    losses, metrics = (
        {"tag": "mse", "kind": "categorical_crossentropy"},
        {"kind": [keras.metrics.F1Score()], "tag": ["mae"]},
    )
    model.compile(keras.optimizers.Adam(0.01, use_ema=True), losses, {"tag": 0.5, "kind": 2.0}, metrics)
    x, y = {"ids": np.arange(66).reshape(22, 3) % 4, "extra": X}, {"tag": X[..., None], "kind": np.eye(2)[Y]}
    return model, {"x": x, "y": y, "batch_size": 8, "shuffle": False, "validation_data": (x, y)}


@pytest.mark.slow(every_version=True)
def test_several_inputs_and_outputs_masks_vector_metrics_and_averages():
    assert_as_fit(several_heads)


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("stride", [1, 2])
def test_each_outputs_loss_over_a_dataset_with_a_short_batch(stride):
    def make():
        x = keras.Input([3])
        model = keras.Model(x, [layers.Dense(1, name=name)(x) for name in "ab"])
        model.compile("sgd", ["mse", "mae"], steps_per_execution=stride)
        return model, {"x": dataset().map(lambda x, y: (x, (y, 1 - y))), "shuffle": False}

    assert_as_fit(make)


class Lazy(keras.Model):
    def build(self, shape):
        self.w = self.add_weight(shape=(3, 2), initializer="glorot_uniform")

    def call(self, x):
        return keras.ops.softmax(x @ self.w)


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("compiling", [{"run_eagerly": True}, {"jit_compile": True}])
def test_a_model_that_is_built_by_its_first_step(compiling):
    def make():
        model = Lazy()
        model.compile("sgd", "sparse_categorical_crossentropy", **compiling)
        return model, {"x": X[:8], "y": Y[:8], "batch_size": 4, "shuffle": False}

    assert_as_fit(make)


@pytest.mark.slow(every_version=True)
def test_afterwards_it_is_an_ordinary_model_and_a_second_call_goes_on():
    def twice(first, second):
        def fit(model, **arguments):
            first(model, **arguments)
            return second(model, **arguments)

        return trained_by(fit, lambda: (classifier("adam"), {"x": X, "y": Y, "shuffle": False}))

    right = twice(keras_fit, keras_fit)
    assert_alike(twice(stepkit.fit, keras_fit), right)
    assert_alike(ours := twice(stepkit.fit, stepkit.fit), right)
    ours[0].save("model.keras")
    for model in (ours[0], keras.saving.load_model("model.keras")):
        assert model.evaluate(X, Y, verbose=0) == pytest.approx(right[0].evaluate(X, Y, verbose=0), abs=1e-5)
        np.testing.assert_allclose(model.predict(X, verbose=0), right[0](X), atol=1e-5)


def test_a_second_call_has_another_order():
    class Noting(keras.Model):
        def train_step(self, x):
            self.optimizer.apply([tf.zeros([])], [self.w])
            return {"first": x[0]}

    model = Noting()
    model.w = keras.Variable(0.0)
    model.compile("sgd")
    assert len({stepkit.fit(model, np.arange(99.0), batch_size=99).history["first"][0] for _ in range(3)}) == 3


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("is_inside", [False, True])
def test_on_the_devices_of_its_strategy_with_uneven_and_empty_shares(is_inside):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"], tf.distribute.ReductionToOneDevice())
    arguments = {"x": X, "y": Y, "batch_size": 7, "shuffle": False, "validation_data": (X, Y)}

    def make():
        with strategy.scope():
            return classifier(keras.optimizers.SGD(0.5, clipnorm=0.1)), arguments

    def fit(model, **given):
        with strategy.scope() if is_inside else tf.name_scope("outside"):
            return stepkit.fit(model, **given, run_dir="run")

    right = trained_by(keras_fit, lambda: (classifier(keras.optimizers.SGD(0.5, clipnorm=0.1)), arguments))
    assert_alike(trained_by(fit, make), right)
    assert "devices: cpu:2" in Path("run/log.txt").read_text()


@pytest.mark.slow(every_version=True)
def test_verbose_0_is_silent(capsys):
    stepkit.fit(classifier(), X, Y, verbose=0)
    assert capsys.readouterr() == ("", "")
    assert len(stepkit.fit(classifier(), X, Y, steps=2).epoch) == 2 and "accuracy" in capsys.readouterr().out


Keras2 = type("Sequential", (), {"__module__": "tf_keras.src.engine.sequential", "fit": None})


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda: keras.Sequential([layers.Dense(1)]), {}, r"is not compiled\. Call model\.compile"),
        (Keras2, {}, "tf_keras .* `import keras`"),
        (dict, {}, "given a dict"),
        (classifier, {"devices": "cpu:2"}, r"inside `with tf\.distribute\.MirroredStrategy\(\)\.scope\(\):`"),
        (classifier, {"precision": "mixed_float16"}, "set_dtype_policy"),
        (classifier, {"run_folder": "a"}, "Did you mean 'run_dir'"),
        (classifier, {"y": Y[:3]}, "cardinality"),
        (classifier, {"epochs": 1.5}, "epochs is 1.5"),
        (classifier, {"validation_freq": 0}, "validation_freq is 0"),
        (classifier, {"callbacks": [print]}, "keras.callbacks.Callback"),
    ],
)
def test_bad_input_gets_the_cause_and_the_fix(make, arguments, message):
    with pytest.raises(StepkitError, match=message):
        stepkit.fit(make(), **{"x": X, "y": Y, **arguments})


def test_another_backend_is_refused(monkeypatch):
    model = classifier()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(StepkitError, match=r"Keras runs on jax.*KERAS_BACKEND=tensorflow"):
        stepkit.fit(model, X, Y)


@pytest.mark.slow
def test_stages_that_share_a_shuffled_dataset_resume_exactly(capsys):
    def script(folder, last):
        keras.utils.set_random_seed(0)
        model, data = classifier(), tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(22).batch(8)
        stepkit.fit(model, data, epochs=2, verbose=0, run_dir=f"{folder}/a")
        stepkit.fit(model, data, steps=last, verbose=0, run_dir=f"{folder}/b")
        return model

    script("run", 2)
    assert_same_state(script("run", 5), script("unbroken", 5))
    assert capsys.readouterr().err == ""


def test_a_shuffle_with_no_seed_is_named(capsys):
    tf.random.set_seed(None)
    stepkit.fit(classifier(), tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(22).batch(22), run_dir="run")
    assert "shuffles without a seed" in capsys.readouterr().err
