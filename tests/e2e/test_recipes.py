"""One suite for every shipped recipe, on tiny data."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from checking import checked, findings_in
from presets import write_resnet
from processes import ROOT, Command
from steps import assert_same_run, checkpoints, facts, state_of

import stepkit
from stepkit.base.recipe_files import import_recipe, shipped_recipes
from stepkit.cli.main import main
from stepkit.step.record import record_of
from stepkit.step.state.averaging import averaged_weights
from stepkit.step.state.inventory import Inventory
from stepkit.training.train import train_with

IMAGES = {"data": "images.npz", "size": 4, "batch_size": 3}
CONFIGS = {
    "adaptation": IMAGES,
    "cgan": {**IMAGES, "classes": 3},
    "classifier": IMAGES,
    "cyclegan": IMAGES,
    "denoiser": IMAGES,
    "diffusion": {**IMAGES, "width": 2, "sampling_steps": 2},
    "distill": IMAGES,
    "finetune": {**IMAGES, "model": "resnet"},
    "gan": IMAGES,
    "text": {"data": "lines.txt", "batch_size": 3, "width": 4, "blocks": 1},
    "vae": IMAGES,
    "wgan_gp": {**IMAGES, "critic_steps": 2},
}
NAMES = [pytest.param(name, marks=[pytest.mark.hub] if name == "finetune" else []) for name in CONFIGS]


def test_no_recipe_escapes_this_suite_or_the_docs_and_each_uses_only_the_public_api():
    assert CONFIGS.keys() == shipped_recipes().keys()
    for name, path in shipped_recipes().items():
        assert f"`{name}`" in (ROOT / "docs/recipes.md").read_text()
        assert "from stepkit" not in path.read_text() and 60 <= len(path.read_text().splitlines()) <= 130


def trained(name, config=(), **options):
    recipe = import_recipe(shipped_recipes()[name])
    recipe = dataclasses.replace(recipe, config=dataclasses.replace(recipe.config, **CONFIGS[name] | dict(config)))
    return train_with(recipe, {"epochs": 2, "steps_per_epoch": 2, **options}, shipped_recipes()[name])


def write_data(name):
    rng = np.random.default_rng(0)
    np.savez("images.npz", images=rng.integers(0, 256, (30, 4, 4), np.uint8), labels=np.arange(30) % 3)
    Path("lines.txt").write_text("".join(f"{'é' * (1 + line % 2)}\n" for line in range(60)))
    if name == "finetune":
        write_resnet("resnet")
    if name == "distill":
        trained("classifier", epochs=1, run_dir="runs/classifier")


def test_new_copies_a_recipe_and_never_overwrites():
    assert Command("new", "mine", "--from", "vae").ends_with(0).startswith("Wrote mine.py")
    assert Path("mine.py").read_bytes() == shipped_recipes()["vae"].read_bytes()
    Path("mine.py").write_text("my work")
    assert "already exists" in Command("new", "mine.py").ends_with(2) and Path("mine.py").read_text() == "my work"
    assert "Did you mean 'wgan_gp'" in Command("new", "other", "--from", "wgan-gp").ends_with(2)


@pytest.mark.parametrize("name", NAMES)
def test_it_trains_resumes_exactly_runs_on_two_replicas_and_exports(name, capsys):
    write_data(name)
    unbroken = trained(name, run_dir="unbroken", save_every=1)
    assert all(np.isfinite(list(row.values())).all() for row in unbroken.history)

    shutil.copytree("unbroken", "run")
    shutil.rmtree("run/checkpoints/000000004")
    assert_same_run(trained(name, run_dir="run"), unbroken)
    assert "Resuming at step 3," in (said := capsys.readouterr()).out and said.err == ""

    assert len(trained(name, epochs=1, devices="cpu:2").history) == 1

    record = record_of(unbroken.step)
    written = list(stepkit.export(unbroken.step, "out").values())
    assert [path.stem for path in written] == list(record.members("models")) and checkpoints("run")[-1] == 4
    with averaged_weights(Inventory(record)):
        for path, model in zip(written, record.members("models").values(), strict=True):
            inputs = [np.ones([size or 2 for size in each.shape], each.dtype) for each in model.inputs]
            inputs = inputs if len(inputs) > 1 else inputs[0]
            np.testing.assert_array_equal(keras.saving.load_model(path)(inputs), model(inputs))


@pytest.mark.parametrize("name", NAMES)
def test_it_passes_check(name):
    write_data(name)
    results = checked(shipped_recipes()[name], {**CONFIGS[name], "batch_size": 4})
    assert findings_in(results) == [] and {each["name"] for each in results if each["status"] != "ok"} <= {"evaluation"}


@pytest.mark.parametrize("name", ["cgan", "cyclegan", "diffusion", "gan", "vae", "wgan_gp"])
def test_fid_keeps_the_best_epoch_and_changes_no_bit(name, capsys):
    write_data(name)
    plain, judged = trained(name), trained(name, {"fid": "random"}, run_dir="run", best="min:val_fid")
    figures = [row.pop("val_fid") for row in judged.history]
    assert min(figures) > 0 and judged.history == plain.history
    assert "val_fid in random features" in capsys.readouterr().out
    after = state_of(judged.step)
    assert all(np.array_equal(value, after[key]) for key, value in state_of(plain.step).items())
    assert main(["eval", "run", "--best", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["fid"] == pytest.approx(min(figures))


def test_a_run_from_before_the_field_fid_continues():
    write_data("gan")
    trained("gan", run_dir="run", epochs=1)
    recorded = facts("run")
    del recorded["config"]["fid"]
    Path("run/run.json").write_text(json.dumps(recorded))
    with pytest.raises(stepkit.StepkitError, match="fid was"):
        trained("gan", {"fid": "random"}, run_dir="run")
    assert_same_run(trained("gan", run_dir="run"), trained("gan"))
    assert main(["eval", "run"]) == 2


def test_cgan_draws_the_label_and_augments_more_as_the_discriminator_wins():
    write_data("cgan")
    step = trained("cgan", {"label": 2}, epochs=0).step
    assert stepkit.predict(step, [(np.zeros(4), np.arange(4) % 2)])["label"].tolist() == [2] * 4
    batch = (tf.zeros([6, 4, 4, 1]), tf.range(6) % 3)
    for bias, chances in ((9, [0.002, 0.004]), (-9, [0, 0])):
        step.discriminator.layers[-1].bias.assign([bias] * 3)
        assert [float(step.train(batch)["augmentation"]) for _ in chances] == pytest.approx(chances)
    augmented, images = sys.modules[type(step).__module__].augmented, step.rng.uniform([20, 8, 8, 3])
    np.testing.assert_allclose(augmented(images, 0.0, step.rng), images, atol=1e-5)
    assert np.abs(augmented(images, 1.0, step.rng) - images).mean((1, 2, 3)).min() > 0.01
    with pytest.raises(stepkit.StepkitError, match="no class 3"):
        trained("cgan", {"label": 3})


@pytest.mark.parametrize("name", ["adaptation", "classifier", "denoiser", "distill", "vae"])
def test_it_validates_on_the_val_split(name):
    counts = {"train": 4, "val": 2, "test": 3}
    shapes = {"x": (4, 4), "y": ()}
    np.savez("x.npz", **{f"{k}_{s}": np.zeros((n, *shapes[k]), np.uint8) for s, n in counts.items() for k in shapes})
    recipe = import_recipe(shipped_recipes()[name])
    batch = next(stepkit.endless(recipe.eval_data(dataclasses.replace(recipe.config, data="x.npz")), 0))
    assert len(batch[0] if isinstance(batch, tuple) else batch) == 2


def test_a_text_file_reads_the_same_however_it_was_saved():
    recipe = import_recipe(shipped_recipes()["text"])

    def first_batch(content):
        Path("a.txt").write_bytes(content)
        return next(stepkit.endless(recipe.data(dataclasses.replace(recipe.config, data="a.txt")), 0)).tolist()

    assert first_batch("\ufeffé <b>\r\n\r\nb\r\nc".encode()) == first_batch("é <b>\nb\nc\n".encode())
    others = ["é\nb".encode("utf-16"), "é\nb".encode("cp1252"), "a\nb".encode("utf-16-le"), "a\nb".encode("utf-16-be")]
    for content, cause in [*((each, "UTF-8") for each in others), (b"", "too little")]:
        with pytest.raises(stepkit.StepkitError, match=cause):
            first_batch(content)
