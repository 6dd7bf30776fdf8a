"""Runs `stepkit sweep` in this process. Its trials are the real command, forked so as not to wait for TensorFlow."""

import json
import os
import shutil
import signal
import subprocess
import types
from pathlib import Path

import pytest
from processes import _FORKS, RECIPES, _command

from stepkit.base.process.signals import pause_signals
from stepkit.cli.main import main
from stepkit.sweeps.running import process


class ForkedTrial:
    def __init__(self, words, *, stdout, cwd, env, **_):
        environment = {name: value for name, value in env.items() if name != "STEPKIT_SWEEP"}  # Its parent is another.
        target = (words[words.index("train") :], cwd, os.path.realpath(stdout.name), environment, None)
        self._process = _FORKS.Process(target=_command, args=target, daemon=True)
        self._process.start()
        self.terminate, self.kill, self.wait = self._process.terminate, self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)


@pytest.fixture
def sweep(monkeypatch, capsys):
    """Gives the JSON, or with `as_json=False` what was printed. `sweep.said` has the last standard error."""
    shutil.copy(RECIPES / "bowl.py", "bowl.py")
    monkeypatch.setattr(process, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"Popen": ForkedTrial}))
    handlers = {number: signal.getsignal(number) for number in pause_signals()}

    def run(line, *words, code=0, as_json=True, gpus="-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
        ended = main(["sweep", "bowl.py", *["--json"] * as_json, *line.split(), *words])
        printed, run.said = capsys.readouterr()
        assert ended == code, run.said + printed
        return json.loads(printed) if as_json and printed else printed

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def starts():
    """One record for each time that a trial has built its step."""
    file = Path("starts.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def statuses(report):
    return {trial["name"]: trial["status"] for trial in report["trials"]}


def val_loss(lr, steps, seed=0):
    return pytest.approx((1 - 2 * lr) ** (2 * steps) + seed / 100, rel=1e-3, abs=1e-7)
