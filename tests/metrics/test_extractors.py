"""Each kind of extractor, and what it must leave alone."""

import sys
from pathlib import Path

import by_definition
import keras
import numpy as np
import pytest
import tensorflow as tf
from by_definition import sets
from keras import layers
from presets import hub, write_distilbert, write_resnet
from processes import run
from steps import Line, fit, floats, mlp, same_weights

import stepkit
from stepkit import StepkitError
from stepkit.metrics import FID, KID
from stepkit.store.manager import find_checkpoint


def clothes(count, split="test"):
    return stepkit.images("sample", 8, split=split).arrays[:count]


def write_model(path):
    model = keras.Sequential([keras.Input([4, 4, 1]), layers.Conv2D(5, 2), layers.Dropout(0.5)])
    model.save(path)
    return model


@pytest.mark.slow
def test_it_is_imported_only_when_asked_for():
    code = "import stepkit, sys; assert 'keras' not in sys.modules; print(stepkit.metrics.FID.__name__)"
    assert run(sys.executable, "-c", code).stdout == "FID\n"


@pytest.mark.slow(every_version=True)
def test_random_features_rank_real_images_before_blurred_ones_and_those_before_noise():
    real, others = clothes(300), clothes(300, "train")
    blurred = tf.nn.avg_pool2d(others / np.float32(255), 5, 1, "SAME")
    metric, figures = FID("random", real=real), []
    for generated in (others, blurred, np.random.default_rng(0).random(others.shape)):
        figures.append(float(metric(generated=generated)))
        metric.reset_state()
    assert 3 * figures[0] < figures[1] < figures[2] / 3


def test_a_named_extractor_sees_one_image_in_every_form_and_under_any_precision():
    images, extract = clothes(2), FID("random").extractor
    for form in (images / 255, images[..., 0], np.repeat(images, 3, -1), tf.constant(images / 255, tf.float16)):
        np.testing.assert_allclose(extract(form), extract(images), atol=2e-3)
    assert extract(images[:0]).shape == (0, 256) and np.isnan(FID("random")(images, images * np.nan))


def test_a_keras_file_takes_pixels_up_to_255_at_its_own_size():
    model, images = write_model("model.keras"), clothes(3)[:, 12:16, 12:16]
    extract = FID(Path("model.keras")).extractor
    np.testing.assert_allclose(extract(images), np.mean(model(images), (1, 2)), atol=1e-3)
    assert extract(np.ones([2, 9, 7, 3])).shape == (2, 5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "devices"), [("model.keras", "cpu:2"), ("a model", "cpu"), ("a function", "cpu:2")])
def test_its_weights_are_not_saved_and_change_no_bit_of_training(name, devices, capsys):
    outside = write_model("model.keras")

    class Step(Line):
        def __init__(self, extractor):
            super().__init__()
            self.fid = extractor and FID(extractor)
            self.model = mlp(2)

        def evaluate(self, images):
            self.fid.update_state(images, images / 2)

    extractor = {"a model": outside, "a function": lambda x: outside(x)}.get(name, name)
    images = stepkit.Arrays(np.random.default_rng(0).random([101, 4, 4, 1], np.float32), 50)
    judged = fit(lambda: Step(extractor), [floats(1, 2)], eval_data=images, run_dir="run", devices=devices)
    assert judged.history[0]["val_fid"] > 0 and "does not hold" not in capsys.readouterr().err
    assert same_weights(judged.step.model, fit(lambda: Step(None), [floats(1, 2)], devices=devices).step.model)
    saved = find_checkpoint(Path("run"))[1].values
    assert sum(int(tf.size(parts[0])) for key, parts in saved.items() if key.owner.name == "fid") == 3
    assert list(judged.step.models) == ["model"]


@pytest.mark.parametrize("extractor", [lambda x: np.asarray(x)[:, :2], lambda x: x.numpy()[:, :2]])
def test_one_in_numpy_works_in_a_graph(extractor):
    metric = FID(extractor)
    tf.function(metric.update_state)(*sets())
    assert float(metric.result()) == pytest.approx(by_definition.fid(*(each[:, :2] for each in sets())))


@pytest.mark.slow
def test_inception_takes_its_weights_from_a_file_and_works_in_float32():
    model = keras.applications.InceptionV3(include_top=False, weights=None, pooling="avg")
    model.save_weights("inception.weights.h5")
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        extract = KID("inception:inception.weights.h5").extractor
    finally:
        keras.config.set_dtype_policy("float32")
    image = np.random.default_rng(0).integers(0, 256, [1, 299, 299, 3], np.uint8)
    expected = model(keras.applications.inception_v3.preprocess_input(image.astype(np.float32))).numpy()
    np.testing.assert_allclose(extract(image), expected, atol=1e-4 * expected.max())


def test_a_failed_download_names_the_ways_out(monkeypatch):
    def offline(**_):
        raise Exception("URL fetch failure")  # As Keras does.

    monkeypatch.setattr(keras.applications, "InceptionV3", offline)
    with pytest.raises(StepkitError, match=r"cannot be downloaded: URL fetch failure\. Give inception:FILE.*random"):
        FID("inception")


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: FID("incepton"), "Did you mean 'inception'"),
        (lambda: FID(None), "Give a function"),
        (lambda: FID("inception:nowhere.h5"), "cannot be read from nowhere.h5"),
        (lambda: FID("nowhere.keras"), "cannot be loaded"),
        (lambda: FID("random").update_state(*sets()), "give a function"),
        (lambda: FID("random").update_state(clothes(2) / 127.5 - 1, None), r"not in \[0, 1\]"),
        (lambda: FID("random").update_state(np.float32(clothes(2)), None), r"not in \[0, 1\]"),
        (lambda: FID(lambda x: x.mean(0)).update_state(*sets()), "a row for each sample"),
        (lambda: FID(lambda x: {"x": x}).update_state(*sets()), "one tensor of features"),
        (lambda: FID(lambda x: x).update_state({"x": sets()[0]}), "Give one tensor"),
    ],
)
def test_bad_input_is_named(use, cause):
    with pytest.raises(StepkitError, match=cause):
        use()


@pytest.mark.hub
def test_a_folder_with_a_model_of_images_loads_and_one_of_texts_is_refused():
    write_resnet("resnet")
    write_distilbert("distilbert")
    assert FID("resnet").extractor(clothes(2)).shape == (2, 64)
    with pytest.raises(StepkitError, match="Give a model of images"):
        FID("distilbert")


@pytest.mark.hub
@pytest.mark.slow
def test_dinov2_by_its_hub_name_puts_like_clothes_together():
    hub()
    images, labels = stepkit.images("sample", 8, split="test", labels=True).arrays
    trousers_and_boots = np.concatenate([images[labels == each][:2] for each in (1, 9)])
    features = tf.function(FID("hf://facebook/dinov2-small").extractor)(trousers_and_boots).numpy()
    distances = np.linalg.norm(features[:, None] - features, axis=2)
    assert features.shape == (4, 384) and distances.argsort(1)[:, 1].tolist() == [1, 0, 3, 2]
