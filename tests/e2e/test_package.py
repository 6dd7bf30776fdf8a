"""The package as it is installed elsewhere."""

import shutil
import site
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from processes import ROOT, run
from steps import checkpoints

pytestmark = pytest.mark.skipif(not shutil.which("uv"), reason="builds the package with uv")


def install(requirement):
    """Into a new environment that borrows the libraries of this one, but not its stepkit."""
    run("uv", "venv", "--python", sys.executable, "env")
    run("uv", "pip", "install", "--python", "env", "--no-deps", requirement)
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    return packages / "stepkit"


def test_the_gan_trains_from_a_wheel():
    run("uv", "build", "--out-dir", "dist", ROOT)  # The wheel is built from the source archive.
    package = install(*Path("dist").glob("*.whl"))
    assert (package / "py.typed").exists() and "Zalando" in (package / "data/sample/LICENSE.txt").read_text()
    done = run("env/bin/stepkit", "train", "gan", "--steps-per-epoch", 2, "--epochs", 2)
    assert done.stderr == "" and "5,000 examples" in done.stdout and "generator      169,633 parameters" in done.stdout
    assert checkpoints("runs/gan") == [2, 4]
    assert np.asarray(Image.open("runs/gan/samples/generated-000000004.png")).shape == (238, 238)
    run(
        "env/bin/stepkit", "show", "runs/gan", "--html", "report.html"
    )  # Its script and style are files of the package.
    assert "data:image/png" in Path("report.html").read_text()


def test_the_gan_trains_from_a_git_url():
    for name in ("stepkit", "recipes"):
        shutil.copytree(ROOT / name, Path("source", name))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, "source")
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the package"]):
        run(*git, *arguments)
    install(f"git+{Path('source').absolute().as_uri()}")
    run("env/bin/stepkit", "train", "gan", "--steps", 1)
    assert checkpoints("runs/gan") == [1]
