"""One suite for every shipped recipe, on tiny data."""

import dataclasses
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from checking import checked, findings_in
from presets import write_resnet
from processes import ROOT, Command
from steps import assert_same_run, checkpoints

import stepkit
from stepkit.base.recipe_files import import_recipe, shipped_recipes
from stepkit.inference.export import export
from stepkit.step.record import record_of
from stepkit.step.state.averaging import averaged_weights
from stepkit.step.state.inventory import Inventory
from stepkit.training.train import train_with

IMAGES = {"data": "images.npz", "size": 4, "batch_size": 3}
CONFIGS = {
    "adaptation": IMAGES,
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


def trained(name, **options):
    recipe = import_recipe(shipped_recipes()[name])
    recipe = dataclasses.replace(recipe, config=dataclasses.replace(recipe.config, **CONFIGS[name]))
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
    written = list(export(unbroken.step, Path("out"), as_saved_model=False))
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
