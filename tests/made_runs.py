"""Run folders by the dozen, with the records of a stored run and the values that a test asks for."""

import json
import math
from pathlib import Path

import numpy as np
from PIL import Image

from stepkit.report.records import file_name

FORMATS = Path(__file__).with_name("formats")
STEPS_PER_EPOCH = 100
MARKUP = [
    "</script><script>document.title='taken'</script>",
    "<img src=x onerror=\"document.title='taken'\">",
    "<!--<script>",
    '[bold red]it\'s[/] "quoted" &amp; $title :smile:',
    "größe 学習率 🙂",
    "__proto__",
]


def make_run(folder, metrics, *, config=None, status="finished", captions=None, samples=None, **options):
    """`metrics` has the values of each name, with None where it was not logged. `samples` has pixels by epoch."""
    (folder := Path(folder)).mkdir(parents=True)
    metadata = json.loads((FORMATS / "4/run/run.json").read_text())
    metadata["options"] |= {"best": None, "run_dir": str(folder), **options}
    spans = {name: [{"text": text, "from_epoch": 1}] for name, text in (captions or {}).items()}
    (folder / "run.json").write_text(json.dumps(metadata | {"config": config, "status": status, "captions": spans}))
    with (folder / "metrics.jsonl").open("w") as file:
        for epoch, values in enumerate(zip(*metrics.values(), strict=True), 1):
            logged = {name: each for name, each in zip(metrics, values, strict=True) if each is not None}
            row = {name: each if math.isfinite(each) else None for name, each in logged.items()}
            print(json.dumps({"epoch": epoch, "iteration": epoch * STEPS_PER_EPOCH, **row}), file=file)
    for name, by_epoch in (samples or {}).items():
        (folder / "samples").mkdir(exist_ok=True)
        for epoch, pixels in by_epoch.items():
            path = folder / f"samples/{file_name(name)}-{epoch * STEPS_PER_EPOCH:09d}.png"
            Image.fromarray(pixels).save(path, compress_level=1)


def shade(value, side=8):
    return np.full((side, side), value, np.uint8)


def make_grid(folder, count, epochs=4, samples=lambda index: None, name="trial-{}"):
    """Of every ten, one has diverged, one lacks val_loss and one was killed before its first epoch."""
    for index in range(count):
        lr, floor = [1e-5, 3e-4, 0.001, 0.01, 0.125][index % 5], (index * 37 % 101 + 1) / 7
        length = 0 if index % 10 == 9 else epochs
        loss = [floor * (1 + 1 / epoch) for epoch in range(1, length + 1)]
        metrics = {"loss": loss, "val_loss": [each + 0.5 for each in loss], "tokens": [-1234567.0 * floor] * length}
        if index % 10 == 3:
            metrics["loss"][-1] = metrics["val_loss"][-1] = math.nan
        if index % 10 == 6:
            del metrics["val_loss"]
        status = {3: "diverged", 9: "running"}.get(index % 10, "finished")
        config = {"lr": lr, "data": "clothes"}
        path = Path(folder, name.format(index))
        make_run(
            path, metrics, config=config, status=status, samples=samples(index), seed=index // 5, best="min:val_loss"
        )
