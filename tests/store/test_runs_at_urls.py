"""A run at a URL behaves as one on a disk. `memory://` stands for any store; e2e/test_buckets.py has a real one."""

import json
import tempfile
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
from steps import Line, assert_same_state, checkpoints, ending, fit, floats

import stepkit
from stepkit import StepkitError
from stepkit.base.recipe_files import import_recipe
from stepkit.cli.main import main
from stepkit.store.places.place import files_in, place_of
from stepkit.store.places.remote import Remote
from stepkit.training.train import train_with

fsspec = pytest.importorskip("fsspec")

DATA = [floats(1, 1)] * 3


class Painting(Line):
    def samples(self):
        return {"dot": np.zeros((1, 2, 2))}


@pytest.fixture
def url(tmp_path, monkeypatch):
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return f"memory:/{tmp_path}/run"


def fetched(url, folder="fetched"):
    for name in (place := place_of(url)).files():
        (place / name).download(Path(folder, name))
    return folder


def diary(step, epoch):
    (notes := epoch.run_dir / "notes").mkdir(exist_ok=True)
    with (notes / "diary.txt").open("a") as file:
        file.write(str(epoch.number))
    (notes / f"{epoch.number}.txt").touch()
    (notes / f"{epoch.number - 1}.txt").unlink(missing_ok=True)


@pytest.mark.slow
def test_it_continues_from_the_store_with_all_its_files(url):
    options = {"keep": 2, "best": "max:loss", "save_every": 2, "hooks": [diary]}
    for run_dir, total in ((url, {"steps": 3}), (url, {"epochs": 2}), (url, {"epochs": 4}), ("disk", {"epochs": 4})):
        run = fit(Painting, DATA, run_dir=run_dir, **options, **total)
        assert str(run.dir) == run_dir and "finished" in run._repr_html_()
    ours, right = ending(fetched(url)), ending("disk")
    assert ours | {"progress": None} == right | {"progress": None} and checkpoints("fetched") == [3, 10, 12]
    names = [{name for name in files_in(Path(each)) if "tfevents" not in name} for each in ("fetched", "disk")]
    assert names[0] == names[1] and Path("fetched/notes/diary.txt").read_text() == "1234"
    assert stepkit.load(url, "best", recipe=stepkit.Recipe(Painting, DATA)).w.numpy() == -3
    assert fit(Line, DATA, epochs=0, init_from=f"{url}/checkpoints/000000010").step.w.numpy() == -10
    assert not list(Path("tmp").glob("stepkit-*"))


@pytest.mark.slow
def test_damage_debris_and_fresh(url, capsys):
    fit(Line, DATA, epochs=2, run_dir=url)
    saved = place_of(url) / "checkpoints"
    for name in ("000000006/state.index", "000000009/state.index", "000000009.partial/manifest.json"):
        (saved / name).write_bytes(b"x")
    assert fit(Line, DATA, epochs=2, run_dir=url).step.w.numpy() == -6
    out, err = capsys.readouterr()
    assert f"{url}/checkpoints/000000006 is damaged" in err and "000000009" not in err
    assert f"Restored from {url}/checkpoints/000000003" in out
    assert {name.partition("/")[0] for name in saved.files()} == {"000000003", "000000006", "000000006.damaged"}

    fit(Line, DATA, run_dir=url, fresh=True)
    assert [checkpoints(fetched(url + end, f"run{end}")) for end in ("", ".old1")] == [[3], [3, 6]]
    for name in saved.files():
        (saved / name).unlink()
    with pytest.raises(StepkitError, match="lost its checkpoints"):
        fit(Line, DATA, epochs=2, run_dir=url)
    with pytest.raises(StepkitError, match="not a stepkit run"):
        fit(Line, DATA, run_dir=str(place_of(url).parent), fresh=True)
    with pytest.raises(StepkitError, match="does not exist"):
        stepkit.load(f"{url}-absent")


def test_training_goes_on_during_an_upload_and_a_fault_saves_to_the_store(url, monkeypatch):
    upload, has_moved_on = Remote.upload, threading.Event()

    def upload_late(self, source, **options):
        assert has_moved_on.wait(60)
        upload(self, source, **options)

    def log(_, iteration):
        if iteration == 14:
            has_moved_on.set()
            raise ConnectionError

    monkeypatch.setattr(Remote, "upload", upload_late)
    with pytest.raises(ConnectionError):
        fit(Line, DATA, epochs=9, keep=2, best="max:loss", log_every=1, loggers=[log], run_dir=url)
    assert checkpoints(fetched(url)) == [3, 12, 14]
    assert json.loads(Path("fetched/run.json").read_text())["status"] == "failed"


@pytest.mark.slow
def test_fit_continues_and_a_keras_file_starts_a_run(url):
    def fitted(**options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        x = np.arange(8.0, dtype="float32")[:, None]
        stepkit.fit(model, x, 2 * x, batch_size=4, **options)
        return model

    fitted(epochs=1, run_dir=url)
    assert_same_state(trained := fitted(epochs=2, run_dir=url), fitted(epochs=2))
    trained.save("model.keras")
    place_of(f"{url}.keras").upload(Path("model.keras"))
    assert fitted(epochs=0, init_from=f"{url}.keras").get_weights()[0] == trained.get_weights()[0]


RECIPE = """
import keras, numpy as np, stepkit
def model():
    made = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    made.compile("sgd", "mse")
    return made
x = np.ones([4, 1], "float32")
recipe = stepkit.Recipe(model, [(x, x)], eval_data=[(x, x)], options=stepkit.Options(run_dir="{}"))
"""


@pytest.mark.slow
def test_the_commands_read_and_write_urls_and_keep_no_secret(url, capsys):
    class Guarded(type(fsspec.filesystem("memory"))):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("@")[2])

    fsspec.register_implementation("guarded", Guarded, clobber=True)
    secret = url.replace("memory://", "guarded://me:hunter2@")
    Path("r.py").write_text(RECIPE.format(secret))
    print(train_with(import_recipe(Path("r.py")), {}, Path("r.py")))
    Path("r.py").unlink()  # As on another machine.
    out = place_of(f"{url}-out")
    for arguments in ("show", "eval", *[f"export --out {out}", f"predict --out {out}/p.csv"] * 2):
        command, *flags = arguments.split()
        assert main([command, secret, *flags]) == 0
    assert main(["export", secret, "--out", str(out), "--format", "saved_model"]) == 0
    assert {"model.keras", "p.csv", "model/saved_model.pb"} <= set(out.files())
    (out / "p.csv").write_bytes(b"mine")
    assert main(["predict", secret, "--out", f"{out}/p.csv"]) == 2 and (out / "p.csv").read_bytes() == b"mine"
    stored = [(place_of(url) / name).read_bytes() for name in place_of(url).files()]
    assert not any(b"hunter2" in each for each in stored) and "hunter2" not in "".join(capsys.readouterr())
