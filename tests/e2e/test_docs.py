"""The code in the docs runs, and their links and names are true."""

import dataclasses
import inspect
import re
import shlex
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from processes import ROOT, Command
from steps import Line, assert_same_state, checkpoints, facts, fit, floats, line_with, stored_history

import stepkit
from stepkit.driver.progress import Progress
from stepkit.driver.startup.building import BuildSettings
from stepkit.driver.startup.restoring import RestoreRecord
from stepkit.driver.step_runner import RunnerState

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)

# Test files that run every Python block of some pages, with the patterns of those pages in docs/.
RUN_ELSEWHERE = {
    "test_tutorial.py": "tutorial.md",
    "test_how_to.py": "how-to/*.md",
    "test_docs_of_tools.py": "after-training.md bench.md check.md clusters.md divergence.md format.md mistakes.md "
    "notebooks.md quality.md speed.md storage.md versions.md",
}
# These count as run only while a test of their subject reads them.
RUN_WITH_THEIR_SUBJECT = ("comparing.md", "export.md", "sweeps.md", "trackers.md")
RUN_HERE = set()


def blocks_in(page, language="python"):
    return [code for _, its_language, code in FENCE.findall((ROOT / page).read_text()) if its_language == language]


def block_with(page, text):
    return next((code for code in blocks_in(page) if text in code), "")


def runs(page, text):
    """Claims the page's first Python block that has this text, and passes it to the test as `code`."""
    RUN_HERE.add((ROOT / page, code := block_with(page, text)))
    return pytest.mark.parametrize("code", [code], ids=[page])


def names_of(code):
    exec(code, names := {})
    return names


def commands_in(page):
    """The arguments of each line of the page's first shell block."""
    return [shlex.split(line, comments=True)[1:] for line in blocks_in(page, "sh")[0].splitlines()]


def write_images(folder, count, mode="RGB", size=(6, 6), shade=0):
    Path(folder).mkdir(parents=True)
    for number in range(count):
        Image.new(mode, size, shade).save(f"{folder}/{number}.png")


def pages_run_elsewhere():
    tests = {path.name: path.read_text() for path in (ROOT / "tests").rglob("test_*.py")}
    patterns = [pattern for name in RUN_ELSEWHERE.keys() & tests.keys() for pattern in RUN_ELSEWHERE[name].split()]
    patterns += [page for page in RUN_WITH_THEIR_SUBJECT if any(f"docs/{page}" in text for text in tests.values())]
    return {page for pattern in patterns for page in (ROOT / "docs").glob(pattern)}


def test_no_example_escapes_the_tests():
    elsewhere = pages_run_elsewhere()
    blocks = {(page, code) for page in PAGES if page not in elsewhere for code in blocks_in(page)}
    assert [f"{page.relative_to(ROOT)}:\n{code}" for page, code in blocks - RUN_HERE] == []
    assert [page.name for page, code in RUN_HERE if not code] == []


@runs("README.md", "class GAN")
def test_the_gan_in_the_readme_learns_where_the_clothes_are(code):
    Path("my_gan.py").write_text(code)
    Command(*re.search(r"`stepkit (train my_gan\.py .*?)`", (ROOT / "README.md").read_text())[1].split()).ends_with(0)
    drawn = stepkit.load("runs/my_gan").g(np.random.default_rng(0).normal(size=(500, 64))).numpy()
    real = stepkit.images("sample", 64).arrays / 255
    assert np.corrcoef(drawn.mean(0).ravel(), real.mean(0).ravel())[0, 1] > 0.8 and drawn.std(0).mean() > 0.1


@runs("docs/index.md", "class Classifier")
def test_the_first_recipe_learns(code):
    Path("classifier.py").write_text(code)
    command = re.search(r"`stepkit (train classifier\.py .*?)`", (ROOT / "docs/index.md").read_text())[1]
    Command(*command.split()).ends_with(0)
    assert stored_history("runs/classifier")[-1]["val_accuracy"] > 0.7


@runs("docs/steps.md", "class Line")
def test_the_step_learns_its_line(code):
    run = stepkit.train(names_of(code)["recipe"], epochs=10)
    assert run.history[-1]["loss"] < 0.01 and run.step.model.get_weights()[0] == pytest.approx(3, abs=0.05)


@runs("docs/steps.md", "class Regression")
def test_the_plain_object_learns(code):
    Path("plain.py").write_text(code)
    Command("train", "plain.py", "--epochs", 10, "--devices", "cpu:2").ends_with(0)
    assert stored_history("runs/plain")[-1]["loss"] < 0.01


@runs("docs/fit.md", "stepkit.fit(")
def test_the_compiled_model_learns_and_its_script_can_run_again(code):
    first, again = names_of(code), names_of(code)
    assert first["history"].history == again["history"].history and first["history"].history["val_accuracy"][-1] > 0.9
    assert_same_state(first["model"], again["model"])


@runs("docs/moving.md", "class Classifier")
def test_the_port_from_fit_learns(code):
    Path("port.py").write_text(code)
    Command("train", "port.py").ends_with(0)
    history = stored_history("runs/port")
    assert history[-1]["val_accuracy"] > 0.9
    assert (
        int(stepkit.load("runs/port", "best").iteration) == min(history, key=lambda row: row["val_loss"])["iteration"]
    )


@runs("docs/data.md", "def make_model")
def test_arrays_train_and_a_dataset_validates(code):
    last = names_of(code)["run"].history[-1]
    assert last["iteration"] == 3 * 16 and last["val_loss"] < 0.01


@runs("docs/data.md", "class Bandit")
def test_the_bandit_finds_its_arm(code):
    assert names_of(code)["run"].history[-1]["reward"] > 0.9


@runs("docs/images.md", '"pets"')
def test_a_folder_of_classes_is_labelled_and_split(code):
    write_images("pets/cats", 20, "L", shade=0)
    write_images("pets/dogs", 20, "L", shade=1)
    names = names_of(code)
    pixels, labels = names["pixels"], names["labels"]
    assert (pixels.shape, pixels.dtype, labels.dtype) == ((32, 64, 64, 3), np.uint8, np.int64)
    assert pixels[:, 0, 0, 0].tolist() == labels.tolist() and set(labels) == {0, 1}
    assert [sum(len(labels) for _, labels in names[split]) for split in ("train", "val")] == [36, 4]


@runs("docs/images.md", "pix2pix")
def test_paired_folders_have_their_sizes_and_masks_their_numbers(code):
    for folder in ("edges", "shoes", "small", "large", "photos"):
        write_images(folder, 32)
    write_images("masks", 32, "I;16", shade=7)
    names = names_of(code)
    assert (names["edges"].shape, names["shoes"].shape) == ((32, 256, 256, 1), (32, 256, 256, 3))
    assert [each.shape[1:3] for each in next(iter(names["super_resolution"]))] == [(32, 32), (128, 128)]
    batch = next(iter(names["segmentation"]))
    assert (batch["image"].shape, batch["mask"].shape) == ((32, 128, 128, 3), (32, 128, 128, 1))
    assert np.unique(batch["mask"]).tolist() == [7]


@runs("docs/running.md", "class Config")
def test_the_commands_train_continue_and_list_the_flags(code):
    Path("regression.py").write_text(code)
    first, longer, listing = commands_in("docs/running.md")
    for command, epochs in ((first, 5), (longer, 20)):
        output = Command(*command).ends_with(0)
        assert len(stored_history("runs/regression")) == epochs
    assert "Resuming at step 40" in output and stored_history("runs/regression")[-1]["loss"] < 0.01
    assert "Examples per step." in Command(*listing).ends_with(0)

    Path("a.toml").write_text(blocks_in("docs/running.md", "toml")[0])
    Command("train", "regression.py", "--config", "a.toml", "--steps", 50, "--run-dir", "a").ends_with(0)
    assert facts("a")["config"]["lr"] == 0.1 and checkpoints("a")[-1] == 50  # The recipe's 5 epochs are 40 steps.


@runs("docs/running.md", "def halve_on_plateau")
def test_the_hook_halves_the_rate(code):
    worsening = type("Worsening", (Line,), {"evaluate": lambda self, x: {"loss": -self.w}})
    run = fit(worsening, [floats(1)], eval_data=[floats(1)], hooks=[names_of(code)["halve_on_plateau"]], epochs=3)
    assert [row["optimizer_lr"] for row in run.history] == [1, 1, 0.5]


@runs("docs/restoring.md", "class WorstLoss")
def test_the_stateful_hook_remembers(code):
    for epochs in (1, 2):
        run = fit(Line, [floats(1)], hooks=[names_of(code)["WorstLoss"]()], epochs=epochs, run_dir="run")
    assert [(row["loss"], row["worst_loss"]) for row in run.history] == [(0, 0), (-1, 0)]


@runs("docs/restoring.md", "stepkit.load(")
def test_the_loaded_step_has_its_line(code):
    Path("line.py").write_text(block_with("docs/steps.md", "class Line"))
    Command("train", "line.py", "--epochs", 10).ends_with(0)
    assert names_of(code)["y"].numpy().item() == pytest.approx(6, abs=0.1)


@runs("docs/devices.md", "def contrastive_loss")
def test_the_contrastive_loss_is_that_of_the_whole_batch_on_two_devices(code):
    contrastive_loss, x = names_of(code)["contrastive_loss"], np.eye(3, dtype="float32")
    step = line_with(lambda self, x: {"loss": contrastive_loss(self.w * x, x), "rows": tf.shape(x)[0]})
    run = fit(step, [x], devices="cpu:2")
    assert (run.history[0]["loss"], run.history[0]["rows"]) == pytest.approx((np.log(3), 1.5))
    assert run.step.w.numpy() == pytest.approx(2 / 3)


@runs("docs/quality.md", "")
def test_the_fid_falls_as_the_blob_learns(code):
    history = names_of(code)["run"].history
    assert history[0]["val_fid"] > 1 and history[-1]["val_fid"] < 0.05


@runs("docs/clusters.md", "")
def test_own_rows_decodes_files(code):
    for shade in (10, 20, 60):
        Image.new("L", (3, 5), shade).save(f"{shade}.png")
    photos = names_of(code)["photos"](["10.png", "20.png", "60.png"], 3)
    assert fit(Line, photos).step.w.numpy() == pytest.approx(-30, rel=1e-3)


@pytest.mark.parametrize(
    ("page", "fields_of"),
    [
        *(("running.md", each) for each in (stepkit.Options, stepkit.Recipe, stepkit.Epoch, stepkit.Run)),
        *(("format.md", each) for each in (Progress, BuildSettings, RestoreRecord, RunnerState)),
    ],
)
def test_every_field_is_documented(page, fields_of):
    text = (ROOT / "docs" / page).read_text()
    assert [field.name for field in dataclasses.fields(fields_of) if f"`{field.name}`" not in text] == []


def test_every_argument_of_images_is_documented():
    text = (ROOT / "docs/images.md").read_text()
    assert [name for name in inspect.signature(stepkit.images).parameters if f"`{name}`" not in text] == []


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_in(page):
    """Those that a heading has both on a code host and in MkDocs, and those of generated entries."""
    anchors = set(re.findall(r'(?:^::: |<a (?:id|name)=")([\w.-]+)', prose_of(page), re.MULTILINE))
    for heading in re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE):
        words = re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower())
        in_ascii = unicodedata.normalize("NFKD", words).encode("ascii", "ignore").decode()
        anchors |= {words.replace(" ", "-")} & {re.sub("[- ]+", "-", in_ascii.strip())}
    return anchors


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


def test_links_lead_to_files_and_headings():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)\s]+)", prose_of(page))]
    assert any("#" in link for _, link in links)
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not leads_somewhere(page, link)] == []
