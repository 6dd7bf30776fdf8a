"""Fine-tunes a pretrained KerasHub model on images or texts: first a new head alone, then all of it, or LoRA."""

import csv
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import stepkit

IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Config:
    model: str = "hf://timm/resnet18.a1_in1k"  # A hub name or a local folder.
    data: str = "sample"  # Images, as for classifier; or a .csv file with the columns text and label (0, 1, ...).
    size: int = 56  # The side of an image in pixels, or the length of a text in tokens.
    holdout: float = 0.1  # The share of a .csv file that validates. Give 1 to eval or predict all of another file.
    batch_size: int = 32  # Examples per step, over all devices.
    classes: int = 10  # At least as many as the data has.
    frozen_epochs: int = 1  # In these, only the head learns.
    lora: int = 0  # After them, train LoRA weights of this rank. With 0, train the whole backbone.
    lr: float = 1e-3  # Base rate. It is scaled by 5 for the head alone, 1/4 for a convnet, 1/30 for a transformer.
    pretrained: bool = True  # Without, the same architecture trains from scratch, with no frozen stage.


def from_hub(kind: str, config: Config, **arguments: Any) -> Any:
    try:
        import keras_hub
    except ImportError as error:  # Beside Keras 3.16 too.
        raise stepkit.StepkitError(f'KerasHub cannot be imported: {error}. Run: pip install "stepkit[hub]"') from None
    try:
        return (vars(keras_hub.layers) | vars(keras_hub.models))[kind].from_preset(config.model, **arguments)
    except Exception as error:
        fix = "Give --model as hf://owner/name or a folder, with a --size and the kind of --data that it takes."
        raise stepkit.StepkitError(f"KerasHub cannot load a {kind} from {config.model}: {error}\n{fix}") from None


def make_model(config: Config, backbone: Any) -> keras.Model:
    if has_texts(config):
        inputs = x = {name: keras.Input([None], dtype="int32", name=name) for name in backbone.input}
    elif any(each.name == "token_ids" for each in backbone.inputs):
        raise stepkit.StepkitError(f"{config.model} reads texts. Give --data a .csv file with the columns text, label.")
    else:
        scale, offset = (1 / 255 / IMAGENET_STD).tolist(), (-IMAGENET_MEAN / IMAGENET_STD).tolist()
        with suppress(stepkit.StepkitError, AttributeError):  # Not every model says how its pixels were scaled.
            converter = from_hub("ImageConverter", config)
            scale, offset = converter.scale or 1.0, converter.offset or 0.0
        inputs = keras.Input([config.size, config.size, 3])
        x = keras.tree.map_structure(lambda _: layers.Rescaling(scale, offset)(inputs), backbone.input)
    x = x["sequence_output"] if isinstance(x := backbone(x), dict) else x
    features = layers.GlobalAveragePooling2D()(x) if x.ndim == 4 else x[:, 0]  # A transformer's class token.
    return keras.Model(inputs, layers.Dense(config.classes, dtype="float32")(features))


class FineTuner(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        shape = {} if has_texts(config) else {"image_shape": (config.size, config.size, 3)}
        backbone = from_hub("Backbone", config, load_weights=config.pretrained, **shape)
        norms = [each for each in backbone.layers if isinstance(each, layers.BatchNormalization)]
        for norm in norms:
            norm.trainable = not config.pretrained  # It keeps the statistics that the pretrained weights rely on.
        self.damping = 1 if config.lora or not config.pretrained else 1 / 4 if norms else 1 / 30
        if config.lora > 0:
            backbone.enable_lora(config.lora)
            if not backbone.trainable_variables:
                raise stepkit.StepkitError(f"{config.model} has no attention layers for LoRA. Leave out --lora.")
        self.config, self.model, self.tuned = config, make_model(config, backbone), backbone.trainable_variables
        self.optimizer = keras.optimizers.Adam(config.lr)

    def start_epoch(self, number: int) -> None:
        config = self.config
        is_frozen = config.pretrained and number <= config.frozen_epochs
        for weight in self.tuned:
            weight.trainable = not is_frozen
        self.optimizer.learning_rate = config.lr * (5 if is_frozen else self.damping)

    def train(self, batch: Any) -> dict[str, tf.Tensor]:
        updates = {"loss": (self.model, self.optimizer)}
        return stepkit.minimize(lambda batch: self.evaluate(batch, training=True), batch, updates)

    def evaluate(self, batch: Any, training: bool = False) -> dict[str, tf.Tensor]:
        logits, labels = self.model(batch[0], training=training), batch[1]
        loss = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        return {"loss": loss, "accuracy": tf.argmax(logits, axis=1) == labels}

    def predict(self, batch: Any) -> dict[str, tf.Tensor]:
        logits = self.model(batch[0] if isinstance(batch, tuple) else batch)
        return {"label": tf.argmax(logits, axis=1), "probabilities": tf.nn.softmax(logits)}


def has_texts(config: Config) -> bool:
    return config.data.lower().endswith(".csv")


def load_data(config: Config, split: Any = "train") -> Any:
    if not has_texts(config):
        form: dict[str, Any] = {"size": config.size, "channels": 3, "labels": True, "classes": config.classes}
        return stepkit.images(config.data, config.batch_size, split=split, holdout=0.1, **form)
    try:
        with Path(config.data).expanduser().open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file, restval=""))
        is_held_out = np.random.default_rng(0).permutation(len(rows)) < config.holdout * len(rows)
        rows = [row for row, held in zip(rows, is_held_out, strict=True) if held == (split == "val")]
        texts, has_labels = tf.constant([row["text"] for row in rows]), "label" in rows[0] or split == "train"
        labels = np.array([range(config.classes).index(int(row["label"])) for row in rows if has_labels])
    except (OSError, LookupError, ValueError, csv.Error) as error:
        fix = "Give two rows or more in UTF-8, with the columns text and label. Labels go from 0 to below --classes."
        raise stepkit.StepkitError(f"{config.data} cannot be read: {error!r}. {fix}") from None
    tokenize = from_hub("TextClassifierPreprocessor", config, sequence_length=config.size)
    tokens = {name: np.asarray(each, np.int32) for name, each in tokenize(texts).items()}
    return stepkit.Arrays((tokens, labels) if has_labels else tokens, config.batch_size, shuffle=split == "train")


recipe = stepkit.Recipe(
    step=FineTuner,
    data=load_data,
    eval_data=lambda config: load_data(config, "val"),
    config=Config(),
    options=stepkit.Options(epochs=3, best="max:val_accuracy", plan="graph"),  # Trying XLA takes a quarter more memory.
)
