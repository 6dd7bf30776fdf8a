"""Small compiled models, and the comparison of `stepkit.fit` with `Model.fit`."""

import keras
import numpy as np
from keras import layers

import stepkit

X = np.random.default_rng(0).normal(size=(22, 3))
Y = (X.sum(1) > 0).astype("int64")


def classifier(optimizer="sgd", dropout=0.0, **compiling):
    hidden = [layers.Dropout(dropout)] if dropout else []
    model = keras.Sequential([keras.Input([3]), *hidden, layers.Dense(2, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", **{"metrics": ["accuracy"], **compiling})
    return model


def trained_by(fit, make):
    """`make` gives a model and the arguments of `fit`."""
    keras.utils.set_random_seed(0)
    model, arguments = make()
    return model, fit(model, **{"epochs": 2, "verbose": 0, **arguments})


def keras_fit(model, **arguments):
    return model.fit(**arguments)


def assert_alike(ours, theirs, tolerance=1e-5):
    (model, history), (right_model, right_history) = ours, theirs
    assert (list(history.history), history.epoch) == (list(right_history.history), right_history.epoch)
    for name, values in history.history.items():
        np.testing.assert_allclose(values, right_history.history[name], tolerance, tolerance, err_msg=name)
    for weights, right in zip(model.get_weights(), right_model.get_weights(), strict=True):
        np.testing.assert_allclose(weights, right, 0, tolerance)


def assert_as_fit(make, **options):
    ours, theirs = (
        trained_by(lambda model, **given: stepkit.fit(model, **given, **options), make),
        trained_by(keras_fit, make),
    )
    assert_alike(ours, theirs)
    assert ours[1] is ours[0].history and ours[1].params == theirs[1].params
    return ours, theirs
