"""The tutorial, in a real shell. STEPKIT_PROGRAM may name the `stepkit` of another installation, to test that one."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from guides import DOCS, follow, saved_bits
from PIL import Image
from steps import checkpoints, facts, stored_history

import stepkit

PATIENCE_SECONDS = 900


@pytest.fixture
def bash(tmp_path_factory):
    other = os.environ.get("STEPKIT_PROGRAM")
    program = shutil.which(other or Path(sys.executable).with_name("stepkit"))
    assert program, f"There is no program {other or 'stepkit'}. Give STEPKIT_PROGRAM an absolute path."
    folder = tmp_path_factory.mktemp("bin")
    (folder / "stepkit").symlink_to(program)
    unset = ("TF_", "COLUMNS", *(["PYTHONPATH"] if other else []))  # The checkout must not stand in for the other.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    environment["PATH"] = f"{folder}:{environment['PATH']}"

    def run(commands, exit_code):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(["bash", "-ec", commands], env=environment, process_group=0, **pipes) as shell:
            try:
                output, _ = shell.communicate(timeout=PATIENCE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
        assert shell.returncode == exit_code, commands + output
        return output

    return run


def pictures_in(grid):
    sheet = np.pad(Image.open(grid), (0, 2))
    return sheet.reshape(8, 30, 8, 30)[:, :28, :, :28].swapaxes(1, 2)


def likeness_to_clothes(pictures):
    """The mean distance to the nearest real image, in units of contrast, and the kinds of clothes among those."""
    real, labels = next(iter(stepkit.images("sample", 5000, labels=True)))
    drawn, real = (np.reshape(each, [-1, 784]) / 255 for each in (pictures, real))
    distances = np.sqrt(((drawn**2).sum(1)[:, None] + (real**2).sum(1) - 2 * drawn @ real.T) / 784)
    return SimpleNamespace(
        distance=np.mean(distances.min(1) / drawn.std(1)), kinds=len(set(labels[distances.argmin(1)]))
    )


def test_the_tutorial_does_what_it_says(bash):
    follow(DOCS / "tutorial.md", bash)

    first, last = (likeness_to_clothes(pictures_in(f"runs/my_gan/samples/clothes-{n:09}.png")) for n in (157, 3140))
    drawn = likeness_to_clothes([Image.open(each) for each in Path("pictures").glob("*.png")])
    carried = likeness_to_clothes(pictures_in("runs/wider/samples/clothes-000000157.png"))
    for each in (last, drawn, carried):
        assert each.distance < 0.73 < 0.85 < first.distance and each.kinds >= 8

    log = Path("runs/killed/log.txt").read_text()
    assert log.count("Finished") == 1 and 0 < int(re.search(r"Resuming at step (\d+)", log)[1]) < 942
    assert saved_bits("runs/killed") == saved_bits("runs/my_gan/checkpoints/000000942")
    assert stored_history("runs/killed") == stored_history("runs/my_gan")[:6]

    assert (facts("runs/my_gan")["devices"], checkpoints("runs/my_gan")[-1]) == ("cpu:2", 3297)
    on_two = likeness_to_clothes(pictures_in("runs/my_gan/samples/clothes-000003297.png"))
    assert on_two.distance < 0.73
