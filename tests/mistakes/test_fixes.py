"""Errors that must say their fix."""

import dataclasses
from pathlib import Path

import keras
import pytest
from keras import layers
from mistaken import X, Y, mistakes_of, names, step_with
from steps import checkpoints

import stepkit
from stepkit.base.options import Options
from stepkit.cli.flags import parse_flags
from stepkit.training.train import train_with


def making_a_model(self, batch):
    model = keras.Sequential([layers.Dense(1)])
    return stepkit.minimize(lambda x: {"loss": model(x)}, batch[0], {"loss": (model, self.optimizer)})


def test_a_model_made_in_train_is_sent_to_init(plan, devices):
    with pytest.raises(stepkit.StepkitError, match=r"test_fixes.py, line \d+ is made anew.*once, in __init__"):
        mistakes_of(step_with(train=making_a_model), plan=plan, devices=devices)


def test_eagerly_a_layer_that_is_made_anew_gets_a_warning_and_one_that_is_kept_none():
    def keeping(self, x):
        self.late = getattr(self, "late", None) or layers.Dense(3)
        return self.net(self.late(x))

    assert names(mistakes_of(step_with(run=lambda self, x: self.net(layers.Dense(3)(x))), plan="eager")) == [
        "made-anew"
    ]
    assert mistakes_of(step_with(run=keeping), plan="eager") == []


class Reading(layers.Layer):
    def call(self, inputs):
        return inputs["labels"]


def train_on(data, train, **options):
    mistakes_of(step_with(train=train), stepkit.Arrays(data, 8), **options)


def by_a_name(self, batch, name="labels"):
    return {"mean": batch[name]}


def in_pieces(self, batch):
    def forward(piece):
        return {"loss": self.net(piece["image"]) * piece["labels"]}

    return stepkit.minimize(forward, batch, {"loss": (self.net, self.optimizer)}, micro_batches=2)


def forward(batch):
    return {"loss": by_a_name(None, batch)["mean"]}


def in_a_helper(self, batch):
    return stepkit.minimize(forward, batch, {"loss": (self.net, self.optimizer)})


def in_a_layer(self, batch):
    return {"mean": Reading()(batch)}


def nested(self, batch):
    return {"mean": batch[0]["labels"]}


@pytest.mark.parametrize("train", [by_a_name, in_pieces, in_a_helper, in_a_layer, nested])
def test_a_missing_key_is_told_with_those_that_there_are(train, plan):
    data = {"image": X, "label": Y}
    with pytest.raises(
        KeyError, match=r"'labels' at test_fixes.py.*It has: image, label. Did you mean 'label'"
    ) as error:
        train_on((data, Y) if train is nested else data, train, plan=plan)
    assert isinstance(error.value, stepkit.StepkitError)


def test_a_key_of_another_dict_is_not_blamed_on_the_batch(plan):
    def train(self, batch):
        weights = {"real": 1.0}
        return {"mean": batch["label"] * weights["fake"]}

    with pytest.raises(KeyError) as error:
        train_on({"label": Y}, train, plan=plan)
    assert not isinstance(error.value, stepkit.StepkitError)


def test_the_line_is_the_innermost_on_replicas_too():
    line = by_a_name.__code__.co_firstlineno + 1
    with pytest.raises(stepkit.StepkitError, match=f"line {line},.*It has: image, label"):
        train_on({"image": X, "label": Y}, in_a_helper, devices="cpu:2")


@pytest.mark.parametrize(("data", "words"), [((X, Y), "a tuple of 2"), (X, "one tensor")])
def test_a_batch_with_no_keys_says_what_it_is(data, words, plan):
    def train(self, batch):
        return {"mean": batch["image"]}

    with pytest.raises(stepkit.StepkitError, match=f"'image' at test_fixes.py.* is {words}, which has no keys"):
        train_on(data, train, plan=plan)


@pytest.mark.parametrize(
    ("fields", "typed", "meant"),
    [
        ("lr", "--learning-rate", "'--lr'"),
        ("lr", "--learning_rate=0.1", "'--lr'"),
        ("lr", "-lr", "'--lr'"),
        ("lr", "--g-lr", "'--lr'"),
        ("learning_rate", "--lr", "'--learning-rate'"),
        ("g_lr d_lr", "--learning-rate", "'--g-lr' or '--d-lr'"),
        ("g_lr d_lr", "--lr-generator", "'--g-lr'"),
        ("batch_size", "--bs", "'--batch-size'"),
        ("label_smoothing", "--ls", "'--label-smoothing'"),
        ("lr", "--num-epochs", "'--epochs'"),
        ("lr", "--max-iters", "'--steps'"),
        ("lr", "--output-dir", "'--run-dir'"),
        ("lr", "--epohcs", "'--epochs'"),
    ],
)
def test_a_flag_by_another_name_is_recognised(fields, typed, meant):
    config = dataclasses.make_dataclass("Config", [(name, float, 1.0) for name in fields.split()])()
    with pytest.raises(stepkit.StepkitError, match=f"There is no flag .*Did you mean {meant}\\?"):
        parse_flags([typed, "3"], Options(), config, prog="stepkit train x", description="")


def test_and_so_is_a_key_of_a_file_and_a_keyword():
    Path("a.toml").write_text("learning_rate = 0.1")
    config = dataclasses.make_dataclass("Config", [("lr", float, 1.0)])()
    with pytest.raises(stepkit.StepkitError, match="Did you mean 'lr'"):
        parse_flags(["--config", "a.toml"], Options(), config, prog="stepkit train x", description="")
    with pytest.raises(stepkit.StepkitError, match="Did you mean 'run_dir'"):
        mistakes_of(step_with(), output_dir="run")


def built_as(*widths, rule=keras.optimizers.SGD, **options):
    def set_up(self):
        self.net, self.optimizer = keras.Sequential([layers.Dense(each) for each in widths]), rule(0.01)

    (source := Path("recipe.py")).write_text(f"# {widths} {rule}")
    recipe = stepkit.Recipe(step_with(set_up=set_up), stepkit.Arrays((X, Y), 8))
    return train_with(recipe, {"run_dir": "run", **options}, source)


@pytest.mark.slow
def test_an_edited_architecture_is_offered_a_fresh_start_and_not_told_that_it_continues(capsys):
    built_as(2, 1)
    for widths, more in [((3, 1), {}), ((2,), {}), ((2, 1, 1), {}), ((2, 1), {"rule": keras.optimizers.Adam})]:
        with pytest.raises(stepkit.StepkitError, match=r"^The step has changed.*--fresh"):
            built_as(*widths, epochs=2, fused_kernels=False, **more)
    assert "continu" not in "".join(capsys.readouterr()).lower() and checkpoints("run") == [2]
    built_as(2, 1, 1, epochs=2, allow_changes=True)
    assert "It continues with the new code" in " ".join(capsys.readouterr().err.split())
    assert len(built_as(3, 1, fresh=True).history) == 1
