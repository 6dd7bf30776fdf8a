"""A fault on a worker, and a terminal that closes."""

import os
import pty
import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest
import tensorflow as tf
from flaky import Flaky, Remembering
from processes import RECIPES, Cluster, Command
from steps import assert_same_run, checkpoints, facts, fit

from stepkit import StepkitError
from stepkit.cli.main import main


def fail_as_a_worker():
    def log(values, iteration):
        if iteration == 8:
            raise ConnectionError("flaky")

    options = {"epochs": 2, "log_every": 4, "run_dir": "run"}
    for flaky, loggers, saved in ((Flaky(3), [], 3), (Flaky(), [log], 8)):
        with pytest.raises((ConnectionError, StepkitError, tf.errors.OpError), match="flaky"):
            fit(Remembering, flaky.generated, loggers=loggers, **options)
        assert not Path("run").exists() or checkpoints("run")[-1] == saved
    assert_same_run(*(fit(Remembering, Flaky().generated, epochs=2, run_dir=each) for each in ("run", None)))


def test_workers_save_together_after_a_fault_of_the_data_or_a_logger():
    if not shutil.which("unshare") or not (cluster := Cluster()).is_up:
        pytest.skip("needs leave to make a network of its own")
    with closing(cluster):
        for worker in cluster.start(fail_as_a_worker):
            worker.ends_with(0)


def train_on_a_terminal(name, term):
    terminal = os.open(name, os.O_RDWR | os.O_NOCTTY)
    for standard in (1, 2):
        os.dup2(terminal, standard)
    sys.stdout, sys.stderr = (os.fdopen(standard, "w", closefd=False) for standard in (1, 2))
    os.environ["TERM"] = term
    code = main(["train", str(RECIPES / "small.py"), "--epochs", "1000000", "--log-every", "1", "--plan", "graph"])
    print(end="", flush=True)  # As Python does on its way out, where a failure replaces the exit code.
    sys.stderr.flush()
    return code


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_closed_terminal_neither_ends_a_run_nor_changes_its_exit_code(term):
    screen, terminal = pty.openpty()
    command = Command(train_on_a_terminal, os.ttyname(terminal), term, DAWDLE="0.05")
    command.wait_until(lambda: checkpoints("runs/small"))
    for descriptor in (screen, terminal):
        os.close(descriptor)
    seen = checkpoints("runs/small")[-1]
    command.wait_until(lambda: checkpoints("runs/small")[-1] > seen + 6)
    command.send(signal.SIGHUP)
    command.ends_with(75)
    assert facts("runs/small")["status"] == "paused"
    assert f"Paused by SIGHUP at step {checkpoints('runs/small')[-1]}," in Path("runs/small/log.txt").read_text()
