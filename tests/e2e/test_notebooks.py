"""stepkit in a real Jupyter kernel."""

import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
from processes import ROOT, run
from steps import checkpoints

nbclient = pytest.importorskip("nbclient", reason="needs nbclient and ipykernel")
nbformat = pytest.importorskip("nbformat")

from kernels import Kernel, kernel_environment  # noqa: E402

SETUP = """
import signal, time
import keras, numpy as np, stepkit, tensorflow as tf
from steps import assert_same_run, points, same_weights

x = points(24)
dataset = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).shuffle(24, seed=1).batch(4)
held_out = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).shuffle(24, seed=2).batch(5).take(2)
next(iter(dataset))
waits = []

def wait_for_the_button(*_):
    if waits and waits.pop():
        handler, pressed = signal.getsignal(signal.SIGINT), []
        signal.signal(signal.SIGINT, lambda *given: pressed.append(handler(*given)))
        print("waiting", flush=True)
        while not pressed:
            time.sleep(0.01)
"""
STEP = """
from dataclasses import dataclass

@dataclass(frozen=True)
class Config:
    batch_size: int = 4
    rate: float = 0.1

@tf.function
def doubled(value):
    return 2 * value

class Base(stepkit.TrainStep):
    def evaluate(self, batch):
        return {"loss": tf.square(self.net(batch[0]) - batch[1])[:, 0]}

class Step(Base):
    def __init__(self, config):
        super().__init__()
        self.net = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
        self.optimizer = keras.optimizers.SGD(config.rate)

    def train(self, batch):
        return stepkit.minimize(self.evaluate, batch, {"loss": (self.net, self.optimizer)})

    def evaluate(self, batch):
        loss = super().evaluate(batch)["loss"]
        if tf.size(loss) > 100:  # Only AutoGraph can trace this.
            loss = doubled(loss)
        return {"loss": loss}

    def predict(self, batch):
        return self.net(batch)

    def samples(self):
        return {"<i>weights": tf.reshape(tf.sigmoid(self.net.weights[0]), [1, 3, 1])}

recipe = stepkit.Recipe(Step, lambda config: stepkit.Arrays((x, x[:, :1]), config.batch_size), Config())
"""


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    try:
        assert kernel.run("import stepkit\nstepkit.train").printed == ""
        kernel.run(SETUP)
        kernel.run(STEP)
        yield kernel
    finally:
        kernel.close()


def picture_in(html):
    return re.search(r'<img src="(data:image/png.*?)" alt="&lt;i&gt;weights"', html)[1]


def test_train_shows_one_output_and_goes_on_after_an_interrupt(kernel):
    kernel.run("shuffled = stepkit.Recipe(Step, dataset, Config(), held_out, loggers=[wait_for_the_button])")
    unsaved = kernel.run("unbroken = stepkit.train(shuffled, epochs=4, log_every=4)")
    assert unsaved.printed == "" and "<svg" not in unsaved.states[0] and "val_loss" in unsaved.states[-1]
    assert any("epoch 1/4" in each and "Finished" not in each for each in unsaved.states)

    cell = "run = stepkit.train(shuffled, epochs=4, log_every=4, run_dir='run')"
    kernel.run("waits[:] = [True, False, False]")
    stopped = kernel.run(cell, interrupt_at="waiting")
    assert "Interrupted by Ctrl-C at step 8" in stopped.states[-1]

    kernel.run(STEP + "shuffled = stepkit.Recipe(Step, dataset, Config(), held_out)")  # The class is a new one.
    resumed = kernel.run(cell)
    first = next(each for each in resumed.states if "Resuming at step 8" in each)
    assert ">step 4<" in first and ">8<" in first and picture_in(first) == picture_in(stopped.states[-1])
    assert resumed.printed == "" and "Warning" not in resumed.states[-1]
    assert picture_in(resumed.states[-1]) == picture_in(unsaved.states[-1]) != picture_in(first)
    kernel.run("assert_same_run(run, unbroken)")

    again = kernel.run(cell).states[-1]
    assert "already finished" in again and ">24<" in again and picture_in(again) == picture_in(unsaved.states[-1])
    shown = kernel.run("assert_same_run(run, unbroken)\nrun").result
    assert "finished" in shown["text/html"] and "<svg" in shown["text/html"] and shown["text/plain"].startswith("Run(")

    kernel.run("step = stepkit.load('run', recipe=shuffled)\nrows = stepkit.Arrays((x, x[:, :1]), 4)")
    kernel.run("assert stepkit.evaluate(step, rows) == stepkit.evaluate(run.step, rows)")
    kernel.run("np.testing.assert_allclose(stepkit.predict(step, stepkit.Arrays(x, 8)), run.step.net(x), 1e-5)")


def test_fit_goes_on_with_the_same_model_or_a_new_one(kernel):
    kernel.run("""
def make():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model

def fit(model, **options):
    button = keras.callbacks.LambdaCallback(on_epoch_end=wait_for_the_button)
    halving = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    return stepkit.fit(model, dataset, epochs=4, callbacks=[button, halving], **options).history
""")
    silent = kernel.run("expected = fit(whole := make(), verbose=0)\nmodel = make()")
    assert not silent.outputs and silent.printed == ""
    for _ in range(2):
        kernel.run("waits[:] = [True]")
        stopped = kernel.run("fit(model, run_dir='fitted')", interrupt_at="waiting", may_fail=True)
        assert stopped.error.startswith("KeyboardInterrupt") and "It is saved" in stopped.states[-1]
    assert "Resuming at step 6" in stopped.states[-1] and "<svg" in stopped.states[-1]
    assert "Warning" not in stopped.states[-1]
    plain = kernel.run("assert fit(model := make(), run_dir='fitted', verbose=2) == expected")
    assert not plain.outputs and "epoch 4/4  step 24  loss" in plain.printed
    kernel.run("assert fit(model, run_dir='fitted') == expected and same_weights(model, whole)")


def test_check_and_bench_take_a_recipe_from_cells(kernel):
    kernel.run("doubled(tf.ones(1))")
    checked = kernel.run("report = stepkit.check(recipe, batch_size=6)\nassert report.ok, report\nreport")
    assert "Found nothing wrong." in checked.result["text/html"] and checked.printed == ""
    assert checked.result["text/plain"].startswith("ok       It trains") and checked.states[-1] == ""

    timed = kernel.run("""
ready_made = stepkit.Recipe(Step, dataset, Config())
report = stepkit.bench(ready_made, plan="graph", devices="cpu:2", threads=3, rounds=1, seconds=0.02, rate=0.01)
(result,) = report.results
assert (result["error"], result["replicas"], result["threads"]) == (None, 2, 3), result
assert report.flags == "--rate 0.01 --plan graph --devices cpu:2 --threads 3"
report""")
    assert "<table" in timed.result["text/html"] and timed.printed == ""
    assert timed.result["text/plain"].endswith("Fastest: plan='graph', devices='cpu:2', threads=3")


def test_ipython_in_a_terminal_is_no_notebook():
    code = "from stepkit.report.displays.kernel import is_notebook; print(is_notebook())"
    assert run(sys.executable, "-m", "IPython", "--ipython-dir=.", "-c", code).stdout.endswith("False\n")


def test_the_shipped_notebook_trains_and_benchmarks_the_gan():
    notebook = nbformat.read(ROOT / "notebooks/gan.ipynb", 4)
    cells = {each.id: each for each in notebook.cells}
    assert not any(each.get("outputs") for each in notebook.cells)
    assert (ROOT / "recipes/gan.py").read_text().endswith(f'"""\n\n{cells["step"].source}\n')
    cells["settings"].source += """
EPOCHS, TRAINING, BENCHMARK = 2, {"steps_per_epoch": 2}, {"plan": "graph", "rounds": 1, "seconds": 0.05}"""
    with tempfile.TemporaryDirectory() as folder:
        client = nbclient.NotebookClient(notebook, timeout=300)
        client.km = client.create_kernel_manager()
        client.km.transport, client.km.ip = "ipc", f"{folder}/socket"
        client.execute(env=kernel_environment(folder))
    (live,) = cells["train"].outputs
    assert all(each in live.data["text/html"] for each in ("Finished at step 4", "g_loss", "<svg", "data:image/png"))
    assert checkpoints("runs/gan") == [2, 4] and "<table" in cells["bench"].outputs[-1].data["text/html"]
    (result,) = json.loads(Path("benchmark.json").read_text())["float32"]["results"]
    assert result["devices"] == "cpu" and result["steps_per_second"] > 0
