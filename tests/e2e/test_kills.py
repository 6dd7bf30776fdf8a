"""Real processes, signals and disks."""

import random
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from processes import RECIPES, Command, run
from steps import checkpoints, ending, facts, stored_history

from stepkit.store.manager import find_checkpoint

SMALL = RECIPES / "small.py"


@pytest.mark.parametrize(("source", "devices"), [("arrays", "cpu"), ("dataset", "cpu:2")])
def test_killed_at_seeded_moments_it_ends_as_an_unbroken_run(source, devices):
    flags = ["--source", source, "--devices", devices, "--epochs", 12, "--save-every", 4, "--log-every", 1]
    arguments = ["train", SMALL, *flags, "--ballast", 2_000_000, "--keep", 2, "--run-dir"]
    Command(*arguments, "unbroken").ends_with(0)
    rng, saved = random.Random(source), 0
    for blow, in_a_save in [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGTERM, True)]:
        command = Command(*arguments, "run", DAWDLE="0.05")
        command.wait_until(lambda saved=saved: max(checkpoints("run"), default=0) > saved)
        time.sleep(rng.uniform(0, 0.2))
        if in_a_save:
            command.wait_until(lambda: any(Path("run/checkpoints").glob("*.partial")), every=0.0005)
        command.send(blow)
        output = command.ends_with(75 if blow == signal.SIGTERM else -blow)
        assert (f"Resuming at step {saved}," in output) == (saved > 0) and "Warning" not in output
        saved = checkpoints("run")[-1]
    assert f"Resuming at step {saved}," in Command(*arguments, "run").ends_with(0)
    assert ending("run") == ending("unbroken")


def test_ctrl_c_saves_and_a_second_process_is_refused_meanwhile():
    arguments = ["train", SMALL, "--epochs", 10**6]
    first = Command(*arguments, DAWDLE="0.2")
    first.wait_until(lambda: "epoch 1/" in first.output)
    assert "in use by another process" in Command(*arguments).ends_with(2)
    first.send(signal.SIGINT)
    step = int(re.search(r"Interrupted by Ctrl-C at step (\d+)", first.ends_with(130))[1])
    assert (checkpoints("runs/small")[-1], facts("runs/small")["status"]) == (step, "interrupted")
    assert "Paused by max_time" in Command(*arguments, "--max-time", "0.01s").ends_with(75)


def test_a_second_ctrl_c_leaves_a_call_that_never_returns():
    Path("stuck.py").write_text(
        """
import tensorflow as tf
import stepkit

class Stuck(stepkit.TrainStep):
    def train(self, x):
        if self.iteration == 1:
            tf.io.write_file("is_stuck", "")
            while self.iteration == 1:
                self.iteration.assign_add(0)

recipe = stepkit.Recipe(Stuck, [1.0], options=stepkit.Options(epochs=2))
"""
    )
    command = Command("train", "stuck.py")
    command.wait_until(lambda: Path("is_stuck").exists() and checkpoints("runs/stuck"))
    for _ in range(2):
        command.send(signal.SIGINT)
        time.sleep(0.2)
    assert "Left at once" in command.ends_with(130)
    assert find_checkpoint(Path("runs/stuck"))[1].progress["iteration"] == 1


def test_a_full_disk_keeps_the_last_good_checkpoint():
    Path("disk").mkdir()
    on_a_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=10m none disk"
    if not shutil.which("unshare") or run(*on_a_small_disk, mount, check=False).returncode:
        pytest.skip("needs leave to mount a small disk of its own")
    flags = ["--ballast", "1000000", "--epochs", "4"]  # 4 MB a checkpoint: the third does not fit.
    script = f'{mount}; "$@"; code=$?; cp -r disk/run run; exit $code'
    command = [sys.executable, "-m", "stepkit", "train", SMALL, *flags, "--run-dir", "disk/run"]
    done = run(*on_a_small_disk, script, "sh", *command, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Could not write to disk/run/checkpoints: No space left on device." in done.stderr
    assert sorted(each.name for each in Path("run/checkpoints").iterdir()) == ["000000006", "000000012"]
    assert "Resuming at step 12," in Command("train", SMALL, *flags, "--run-dir", "run").ends_with(0)
    assert [row["epoch"] for row in stored_history("run")] == [1, 2, 3, 4]
