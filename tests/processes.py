"""Runs the command in real child processes."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECIPES = Path(__file__).with_name("recipes")
PATIENCE_SECONDS = 180

# Children are forked from a server that has imported TensorFlow but not started it, which saves seconds each.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["stepkit.cli.train", "stepkit.driver.train"])


def _command(arguments, folder, output, environment):
    from stepkit.cli.main import main

    os.chdir(folder)
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for standard in (1, 2):
        os.dup2(descriptor, standard)
    sys.exit(main(arguments))


class Command:
    """`stepkit ARGUMENTS`, started in the current folder."""

    def __init__(self, *arguments, **environment):
        self._output = Path(f"output-{time.monotonic_ns()}.txt").absolute()
        self._output.touch()
        target = (list(map(str, arguments)), Path.cwd(), self._output, environment)
        self._process = _FORKS.Process(target=_command, args=target, daemon=True)
        self._process.start()

    @property
    def output(self):
        return self._output.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert (self._process.is_alive() and time.monotonic() < deadline) or condition(), self.output
            time.sleep(0.0005)

    def send(self, number):
        os.kill(self._process.pid, number)

    def ends_with(self, code):
        self._process.join(PATIENCE_SECONDS)
        self._process.kill()
        assert self._process.exitcode == code, self.output
        return self.output


def run(*arguments, check=True, **options):
    """A process from scratch, with the environment of a user who has set nothing."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "VIRTUAL_ENV"))}
    done = subprocess.run(
        list(map(str, arguments)), capture_output=True, text=True, env=environment, timeout=900, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
