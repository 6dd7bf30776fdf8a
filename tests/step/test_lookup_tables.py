"""Tables and tokenizers in the step or in the data, on batches of strings."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from steps import Line, assert_same_run, fit, floats

import stepkit

WORDS = np.array(["a", "é", "b", "a", "c", "zz", "é", "a"])


def static(words):
    return tf.lookup.KeyValueTensorInitializer(words, tf.range(len(words), dtype=tf.int64))


def content(table):
    keys, values = (each.numpy().reshape(-1).tolist() for each in table.export())
    return {key.decode(): value for key, value in zip(keys, values, strict=True) if key not in (b"", b"-")}


class Reader(stepkit.TrainStep):
    """Has each kind of table. Its two counts weigh the loss, and grow in evaluation too."""

    def __init__(self, words=("a", "b", "é")):
        super().__init__()
        lines = tf.lookup.TextFileIndex
        from_file = tf.lookup.TextFileInitializer("words.txt", tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER)
        self.fixed = [
            tf.lookup.StaticHashTable(static(list(words)), 3),
            tf.lookup.StaticVocabularyTable(static(list(words)), 2),
            tf.lookup.StaticVocabularyTable(from_file, 2),
        ]
        self.counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
        self.dense = tf.lookup.experimental.DenseHashTable(tf.string, tf.float32, 0.0, "", "-", initial_num_buckets=16)
        self.lookup, self.tokens = layers.StringLookup(vocabulary=list(words)), layers.TextVectorization()
        self.tokens.adapt(list(words))
        self.embedding, self.optimizer = layers.Embedding(5, 1), keras.optimizers.Adam(0.1)

    def train(self, words):
        return stepkit.minimize(self.evaluate, words, {"loss": (self.embedding, self.optimizer)})

    def evaluate(self, words):
        ids = [*(table.lookup(words) for table in self.fixed), self.lookup(words), self.tokens(words)[:, 0]]
        for table in (self.counts, self.dense):
            table.insert(words, table.lookup(words) + 1)
        weight = self.counts.lookup(words) + self.dense.lookup(words)
        return {"loss": weight * tf.square(tf.add_n([self.embedding(each)[:, 0] for each in ids]) - 1)}


@pytest.fixture(autouse=True)
def vocabulary_file(in_scratch_folder):
    Path("words.txt").write_text("c\né\n", encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"devices": "cpu:2"}, {"plan": "eager"}])
def test_tables_in_the_step_resume_and_evaluation_leaves_no_trace(options, capsys):
    data = stepkit.Arrays(WORDS, 2, shuffle=False)
    options = {"epochs": 2, "eval_data": data, **options}
    unbroken = fit(Reader, data, run_dir="run", save_every=3, keep=4, **options)
    assert content(unbroken.step.counts) == content(unbroken.step.dense) == {"a": 6, "é": 4, "b": 2, "c": 2, "zz": 2}

    shutil.rmtree("run/checkpoints/000000008")
    resumed = fit(lambda: Reader(("é", "a", "b")), data, run_dir="run", **options)  # As a set may order them.
    assert_same_run(resumed, unbroken)
    assert content(resumed.step.counts) == content(resumed.step.dense) == content(unbroken.step.counts)
    assert "Resuming at step 6," in (said := capsys.readouterr()).out and "table" not in said.err


@pytest.mark.slow(every_version=True)
def test_a_table_in_the_data_resumes(devices):
    def data():
        table = tf.lookup.StaticVocabularyTable(static(["a", "b", "é"]), 2)
        words = tf.data.Dataset.from_tensor_slices(WORDS).shuffle(8).batch(2)
        return words.map(lambda words: tf.cast(table.lookup(words), tf.float32))

    fit(Line, data, steps=5, run_dir="run", devices=devices)
    assert_same_run(fit(Line, data, steps=8, run_dir="run", devices=devices), fit(Line, data, steps=8, devices=devices))


class Remembering(Line):
    def __init__(self, dtype=tf.float32):
        super().__init__()
        self.seen = tf.lookup.experimental.MutableHashTable(tf.int64, dtype, 0)

    def train(self, x):
        self.seen.insert(self.iteration, tf.cast(x[0], self.seen.value_dtype))

    def start_epoch(self, number):
        self.seen.remove(tf.constant([number - 3], tf.int64))


def test_what_start_epoch_does_to_a_table_stands_after_a_resume():
    fit(Remembering, [floats(1)], epochs=2, run_dir="run")
    assert sorted(fit(Remembering, [floats(1)], epochs=3, run_dir="run").step.seen.export()[0].numpy()) == [1, 2]


def test_a_table_of_another_type_is_refused_and_one_that_was_not_saved_stays_as_it_is():
    fit(Remembering, [floats(1)], run_dir="run")
    with pytest.raises(stepkit.StepkitError, match="The table seen has other keys or values"):
        fit(lambda: Remembering(tf.int64), [floats(1)], epochs=2, run_dir="run")
    fit(Line, [floats(1)], run_dir="without")
    assert fit(Remembering, [floats(1)], epochs=2, run_dir="without").step.seen.size() == 1
