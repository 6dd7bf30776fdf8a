"""How a new run comes by its threads: in child processes, or from what they found before."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import RECIPES, Command
from steps import facts

from stepkit.distribute.devices import core_count

PACED, LONG, ALL, HALF = RECIPES / "paced.py", ("--epochs", 10**7), core_count(), core_count() // 2
pytestmark = pytest.mark.skipif(ALL < 2, reason="needs two cores")


@pytest.fixture(autouse=True)
def all_threads_are_fastest(monkeypatch):
    monkeypatch.setenv("FASTEST", str(ALL))


def starts():
    """The process and the threads of each construction of the step since the last look."""
    found = [tuple(map(int, line.split())) for line in Path("starts.txt").read_text().splitlines()]
    Path("starts.txt").unlink()
    return found


def in_new_process(*arguments, typed="", **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, input=typed, capture_output=True, text=True, env=os.environ | environment, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split())


def threads_of(*flags):
    environment = {name: os.environ[name] for name in ("STEPKIT_CACHE", "FASTEST")}
    Command("train", PACED, "--run-dir", "next", "--fresh", *flags, **environment).ends_with(0)
    assert len(starts()) == 1
    return facts("next")["threads"]


def test_a_long_command_starts_again_with_the_fastest_and_later_runs_pay_nothing():
    assert threads_of("--epochs", 100) == HALF  # Two seconds, on the trials' clock.
    output = in_new_process("-m", "stepkit", "train", PACED, *LONG, "--width", 3)
    first, *children, last = starts()
    assert (first[1], last) == (HALF, (first[0], ALL)) and [threads for _, threads in children] == [HALF, ALL]
    assert f"{ALL} threads (by trial)" in output and facts("runs/paced")["threads"] == ALL
    assert threads_of("--width", 3, "--lr", 0.5) == ALL
    assert threads_of("--width", 4) == threads_of("--width", 3, "--plan", "graph") == HALF
    assert threads_of("--width", 3, "--threads", 1) == 1


def test_a_script_times_its_step_first_if_it_looks_long():
    in_new_process(PACED, EPOCHS=str(10**7))
    assert [threads for _, threads in starts()] == [HALF, ALL, ALL] and facts("script")["threads"] == ALL


def test_a_signal_ends_the_wait_for_a_child(tmp_path):
    environment = os.environ | {"EPOCHS": str(10**7)}
    with subprocess.Popen([sys.executable, PACED], stdout=subprocess.PIPE, text=True, env=environment) as script:
        assert "child processes" in script.stdout.readline()
        script.send_signal(signal.SIGTERM)
        script.communicate(timeout=120)
    assert starts() == [(script.pid, HALF)] and facts("script")["status"] == "paused"


def variant(code):
    Path("variant.py").write_text(PACED.read_text().partition("if __name__")[0] + "import dataclasses, sys\n" + code)
    return "variant.py"


def with_data(expression):
    return variant(f"recipe = dataclasses.replace(recipe, data=lambda _: {expression})")


@pytest.mark.parametrize(
    "data",
    [
        "stepkit.Arrays(np.loadtxt(sys.stdin, 'float32')[:, None], 2)",
        "tf.data.Dataset.from_tensor_slices(np.ones([2000, 1], 'float32')).cache('cache').batch(2)",
    ],
    ids=["a pipe", "a cache in a file"],
)
def test_a_command_does_not_start_again_over_data_that_can_be_read_once(data):
    in_new_process("-m", "stepkit", "train", with_data(data), *LONG, typed="1\n2\n" if "stdin" in data else "")
    assert len(starts()) == 1


def test_a_signal_during_the_start_is_not_lost_in_a_restart():
    recipe = with_data("os.kill(os.getpid(), 15) or data(_)")
    command = [sys.executable, "-m", "stepkit", "train", recipe, *map(str, LONG)]
    assert subprocess.run(command, capture_output=True, timeout=300).returncode == 75 and len(starts()) == 1


def test_a_worker_of_a_pool_trains_without_children():
    script = variant(
        "import multiprocessing\n"
        "def train(_): return stepkit.train(recipe, steps=10**7).status\n"
        "if __name__ == '__main__': print(multiprocessing.get_context('fork').Pool(1).map(train, [0]))"
    )
    assert "['stopped']" in in_new_process(script) and len(starts()) == 1
