"""The extractors that go by a name. Each takes grey or colour images of any size in [0, 1], and works in float32."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError, readable, suggestion
from stepkit.base.extras import how_to_install
from stepkit.compat.global_rng import IsolatedRng

Network = Callable[[tf.Tensor], tf.Tensor]

CHOICES = "random, inception, inception:WEIGHTS_FILE, hf://owner/name, a folder with a hub's model, a .keras file"

_HUB_SIDE = 224  # For a model that does not say how its images were prepared, with ImageNet's mean and deviation.
_IMAGENET_MEAN, _IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def network_named(name: str) -> Network:
    kind, _, rest = name.partition(":")
    path = Path(name).expanduser()
    if name == "random":
        return _random_convolutions()
    if kind == "inception":
        return _inception(rest)
    if path.suffix == ".keras":
        return _saved_model(path)
    if rest.startswith("//") or (name and path.is_dir()):
        return _from_hub(name if rest.startswith("//") else str(path))
    near = suggestion(name, ["random", "inception"])
    raise StepkitError(f"There is no extractor named '{name}'.{near} Give one of: {CHOICES}.")


def _random_convolutions() -> Network:
    """Three untrained layers, averaged over each quarter of the image: 256 features."""
    draws, widths = np.random.RandomState(0), (3, 16, 32, 64)  # NumPy promises never to change this stream.
    filters = [draws.normal(0, (2 / 16 / a) ** 0.5, (4, 4, a, b)) for a, b in itertools.pairwise(widths)]

    def network(pixels: tf.Tensor) -> tf.Tensor:
        x = 2 * _fitted(pixels, (32, 32)) - 1
        for each in filters:
            x = tf.nn.relu(tf.nn.conv2d(x, each.astype(np.float32), 2, "SAME"))
        return tf.nn.avg_pool2d(x, 2, 2, "VALID")

    return network


def _inception(weights: str) -> Network:
    fix = "Give inception:FILE with Keras's weights for InceptionV3 without its top, or random, which needs none."
    with _loading(f"The weights of InceptionV3 cannot be {f'read from {weights}' if weights else 'downloaded'}", fix):
        source = str(Path(weights).expanduser()) if weights else "imagenet"
        model = keras.applications.InceptionV3(include_top=False, weights=source, pooling="avg")
    return lambda pixels: model(2 * _fitted(pixels, (299, 299)) - 1, training=False)


def _saved_model(path: Path) -> Network:
    """Such as an export of a classifier. It takes pixels from 0 to 255, as Keras's own models do."""
    with _loading(f"{path} cannot be loaded", "Give a model from one batch of images to their features."):
        model = keras.saving.load_model(path, compile=False)
        _, height, width, channels = model.input_shape
    size = (height, width) if height and width else None
    return lambda pixels: _pooled(model(255 * _fitted(pixels, size, channels), training=False))


def _from_hub(name: str) -> Network:
    with _loading("KerasHub cannot be imported", how_to_install("stepkit[hub]")):
        import keras_hub
    with _loading(f"KerasHub cannot load {name}", "Give a model of images, as hf://owner/name or a folder."):
        size, scale, offset = _preparation(keras_hub, name)
        backbone = keras_hub.models.Backbone.from_preset(name, image_shape=(*size, 3))
        (_,) = backbone.inputs

    def network(pixels: tf.Tensor) -> tf.Tensor:
        images = _fitted(pixels, size) * scale + offset
        return _pooled(backbone(keras.tree.map_structure(lambda _: images, backbone.input), training=False))

    return network


def _preparation(keras_hub: Any, name: str) -> tuple[Any, Any, Any]:
    """The size of the model's images, and the scale and the offset of their pixels."""
    try:
        converter = keras_hub.layers.ImageConverter.from_preset(name)
    except (FileNotFoundError, ValueError):
        converter = None
    size = tuple(getattr(converter, "image_size", None) or (_HUB_SIDE, _HUB_SIDE))
    if converter is None:
        return size, 1 / _IMAGENET_STD, -_IMAGENET_MEAN / _IMAGENET_STD
    return size, 255 * np.float32(converter.scale or 1), np.float32(converter.offset or 0)


@contextmanager
def _loading(cause: str, fix: str) -> Iterator[None]:
    """In float32, and with no draw from the generators that give the step's own models their first weights."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        with IsolatedRng("extractor"):
            yield
    except Exception as error:  # Keras raises a bare one for a failed download.
        raise StepkitError(f"{cause}: {readable(str(error)).strip().rstrip('.')}. {fix}") from error
    finally:
        keras.config.set_dtype_policy(policy)


def _fitted(pixels: tf.Tensor, size: tuple[int, ...] | None, channels: int = 3) -> tf.Tensor:
    pixels = pixels if size is None else tf.image.resize(pixels, size, antialias=True)
    if channels == 1:
        return tf.reduce_mean(pixels, -1, keepdims=True)
    return pixels * tf.ones([channels])


def _pooled(output: Any) -> tf.Tensor:
    """The mean of a convnet's map, or a transformer's class token."""
    output = output["sequence_output"] if isinstance(output, dict) else output
    return tf.reduce_mean(output, [1, 2]) if output.ndim == 4 else output[:, 0] if output.ndim == 3 else output
