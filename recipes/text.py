"""A small transformer that learns the bytes of a text, line by line. It is evaluated every 250 steps."""

import random
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import stepkit

PAD, START, SYMBOLS = 0, 1, 258  # A byte is its value plus 2.


@dataclass(frozen=True)
class Config:
    data: str | None = None  # A UTF-8 text file. Default: the language reference that comes with Python.
    batch_size: int = 32  # Lines per step, over all devices.
    length: int = 80  # Longer lines are cut into pieces of this many bytes.
    width: int = 64  # Of the transformer, a multiple of 4.
    blocks: int = 2  # Its depth.
    lr: float = 5e-3  # The highest learning rate.


def make_model(config: Config) -> keras.Model:
    tokens = keras.Input([None], dtype="int64")
    places = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1)
    x = layers.Embedding(SYMBOLS, config.width)(tokens) + layers.Embedding(config.length + 1, config.width)(places)
    for _ in range(config.blocks):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, config.width // 4)(normed, normed, use_causal_mask=True)
        x += layers.Dense(config.width)(layers.Dense(4 * config.width, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(SYMBOLS, dtype="float32")(layers.LayerNormalization()(x)))


class LanguageModel(stepkit.TrainStep):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.model = make_model(config)
        self.optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(config.lr, self.total_steps))

    def train(self, tokens: tf.Tensor) -> dict[str, stepkit.Weighted]:
        return stepkit.minimize(self.evaluate, tokens, {"loss": (self.model, self.optimizer)})

    def evaluate(self, tokens: tf.Tensor) -> dict[str, stepkit.Weighted]:
        logits, targets = self.model(tokens[:, :-1]), tokens[:, 1:]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
        is_real = targets != PAD  # Each byte counts once, however the lines are batched or split over devices.
        hits = tf.argmax(logits, axis=-1) == targets
        return {"loss": stepkit.Weighted(losses, is_real), "accuracy": stepkit.Weighted(hits, is_real)}


def read_lines(config: Config) -> list[bytes]:
    try:
        text = Path(config.data).expanduser().read_text("utf-8-sig") if config.data else "".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        raise stepkit.StepkitError(
            f"{config.data} cannot be read ({error}). Give a text file saved as UTF-8."
        ) from None
    if "\0" in text:
        raise stepkit.StepkitError(f"{config.data} holds NUL bytes, as UTF-16 does. Give a text file saved as UTF-8.")
    lines = [line.encode() + b"\n" for line in map(str.strip, text.splitlines()) if line]
    pieces = [line[at : at + config.length] for line in lines for at in range(0, len(line), config.length)]
    if len(pieces) < 2:
        raise stepkit.StepkitError(f"{config.data} has too little text. It needs two lines at least.")
    return pieces


def padded(lines: list[bytes]) -> np.ndarray:
    tokens = [[START, *(byte + 2 for byte in line)] for line in lines]
    return keras.utils.pad_sequences(tokens, dtype="int64", padding="post", value=PAD)


def load_text(config: Config, for_training: bool = True) -> stepkit.EachPass:
    """The last twentieth is held out. Lines of like length share a batch, which saves padding."""
    lines = read_lines(config)
    held = max(1, len(lines) // 20)
    lines = lines[:-held] if for_training else lines[-held:]

    def one_pass(seed: int) -> list[np.ndarray]:
        rng = random.Random(seed)
        ordered = sorted(lines, key=lambda line: (len(line) // 16, rng.random()))
        batches = [padded(ordered[at : at + config.batch_size]) for at in range(0, len(ordered), config.batch_size)]
        return rng.sample(batches, len(batches))

    return stepkit.EachPass(one_pass)


recipe = stepkit.Recipe(
    step=LanguageModel,
    data=load_text,
    eval_data=lambda config: load_text(config, for_training=False),
    config=Config(),
    options=stepkit.Options(steps=1500, steps_per_epoch=250, best="min:val_loss"),
)
