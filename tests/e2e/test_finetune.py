"""What only the finetune recipe has: a real pretrained model, texts, LoRA, and an extra."""

import dataclasses
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from presets import hub, write_distilbert, write_resnet
from processes import Command
from steps import assert_same_run, fit

import stepkit
from stepkit.base.recipe_files import import_recipe, shipped_recipes
from stepkit.store.manager import find_checkpoint

TEXTS = "text,label\n" + '"Good, é films",1\nbad film,0\n' * 5
LORA = {"model": "tiny", "data": "texts.csv", "size": 8, "batch_size": 5, "classes": 2, "lora": 1}


def finetune(**changes):
    recipe = import_recipe(shipped_recipes()["finetune"])
    return dataclasses.replace(recipe, config=dataclasses.replace(recipe.config, **changes))


def test_without_the_extra_it_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(stepkit.StepkitError, match=r'KerasHub cannot be imported: .* pip install "stepkit\[hub\]"'):
        stepkit.train(finetune())


@pytest.mark.hub
def test_a_pretrained_resnet_gets_its_own_scaling_and_beats_one_from_scratch():
    converter = hub().layers.ImageConverter.from_preset("hf://timm/resnet18.a1_in1k")
    options = {"epochs": 1, "steps_per_epoch": 12, "eval_steps": 8, "plan": "eager"}
    tuned, scratch = (stepkit.train(finetune(pretrained=each, size=32), **options) for each in (True, False))
    assert tuned.history[-1]["val_accuracy"] > scratch.history[-1]["val_accuracy"] + 0.1
    assert len(tuned.step.optimizer.variables) == 2 + 2 * 2  # Only the head has slots.
    pixels = np.full([1, 224, 224, 3], 200, np.float32)
    np.testing.assert_allclose(tuned.step.model.layers[1](pixels), converter(pixels), atol=1e-4)


@pytest.mark.hub
def test_lora_on_texts_resumes_evaluates_predicts_and_exports():
    write_distilbert("tiny")
    Path("texts.csv").write_text(TEXTS, encoding="utf-8")
    train = ["train", "finetune", *(f"--{name}={value}".replace("_", "-") for name, value in LORA.items())]
    Command(*train, "--epochs", 2, "--run-dir", "run").ends_with(0)
    unbroken = find_checkpoint(Path("run"))[1].values
    shutil.rmtree("run/checkpoints/000000004")
    assert "Resuming at step 2," in Command(*train, "--epochs", 2, "--run-dir", "run").ends_with(0)
    resumed = find_checkpoint(Path("run"))[1].values
    assert resumed.keys() == unbroken.keys() and all(np.array_equal(resumed[k][0], unbroken[k][0]) for k in resumed)
    slots = {key.path.rpartition("/")[2] for key in resumed if "backbone" in key.path and key.owner.name == "optimizer"}
    assert slots == {"lora_kernel_a", "lora_kernel_b", "bias"}  # KerasHub trains the bias of those layers too.

    Path("new.csv").write_text("text\ngood film\nbad\n")
    Command("predict", "run", "--data", "new.csv", "--holdout", 1, "--out", "p.npz").ends_with(0)
    assert "Warning" not in Command("export", "run", "--out", "out").ends_with(0)
    recipe = finetune(**{**LORA, "data": "new.csv", "holdout": 1})
    logits = keras.saving.load_model("out/model.keras")(recipe.eval_data(recipe.config).arrays)
    np.testing.assert_allclose(tf.nn.softmax(logits), np.load("p.npz")["probabilities"], atol=1e-6)


@pytest.mark.hub
def test_a_tokenizer_in_the_step_resumes(devices):
    write_distilbert("tiny")

    class Reader(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.tokenizer = hub().tokenizers.Tokenizer.from_preset("tiny", sequence_length=3)
            self.embedding, self.optimizer = keras.layers.Embedding(11, 1), keras.optimizers.Adam(0.1)

        def train(self, texts):
            forward = lambda texts: {"loss": tf.square(self.embedding(self.tokenizer(texts)) - 1)}  # noqa: E731
            return stepkit.minimize(forward, texts, {"loss": (self.embedding, self.optimizer)})

    data = stepkit.Arrays(np.array(["good film", "bad films", "é"]), 2)
    fit(Reader, data, steps=3, run_dir="run", devices=devices)
    assert_same_run(*(fit(Reader, data, steps=200, devices=devices, run_dir=each) for each in ("run", None)))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("changes", "texts", "message"),
    [
        ({"model": "nowhere"}, TEXTS, "cannot load a .* from nowhere"),
        ({"model": "hf://not/a/name"}, TEXTS, "Give --model as hf://owner/name or a folder"),
        ({"model": "resnet"}, TEXTS, "the kind of --data that it takes"),
        ({"data": "sample", "classes": 10}, TEXTS, "tiny reads texts"),
        ({"model": "resnet", "data": "sample", "classes": 10}, TEXTS, "no attention layers for LoRA"),
        ({}, TEXTS.replace(",0", ",2"), "Labels go from 0 to below --classes"),
        ({}, TEXTS.replace("label", "class"), "with the columns text and label"),
        ({}, "", "two rows or more"),
    ],
)
def test_bad_input_is_refused_with_the_fix(changes, texts, message):
    write_distilbert("tiny")
    write_resnet("resnet")
    Path("texts.csv").write_text(texts, encoding="utf-8")
    with pytest.raises(stepkit.StepkitError, match=message):
        stepkit.train(finetune(**LORA | changes))
