"""The figures of two extractors are never set against each other."""

import keras
import pytest
from steps import Line, fit, points

import stepkit
from stepkit.cli.main import main


class Judged(Line):
    def __init__(self, config):
        super().__init__()

        def extractor(x):
            return x * config["scale"]

        extractor.__name__ = f"times{config['scale']}"
        self.fid = stepkit.metrics.FID(extractor)

    def evaluate(self, x):
        self.fid.update_state(x, x + 1)


def judged(scale, **options):
    data, held = stepkit.Arrays(points(4)[:, 0], 4), stepkit.Arrays(points(200), 100)
    return fit(Judged, data, config={"scale": scale}, eval_data=held, run_dir="run", best="min:val_fid", **options)


@pytest.mark.slow(every_version=True)
def test_best_and_patience_start_anew_with_another_extractor(capsys):
    judged(1, epochs=1)
    run = judged(100, epochs=9, patience=2, allow_changes=True)
    assert [row["val_fid"] for row in run.history] == pytest.approx([3, *[30_000] * 3], rel=1e-3)
    assert int(stepkit.load("run", "best", recipe=stepkit.Recipe(Judged, [], {"scale": 100})).iteration) == 2
    capsys.readouterr()
    assert main(["show", "run"]) == 0
    shown = capsys.readouterr().out
    assert "in epoch 2 (in times100 features)" in shown and "val_fid in times100 features" in shown


def test_a_models_caption_does_not_depend_on_those_made_before_it():
    models = [keras.Sequential(), keras.Sequential(), keras.Sequential(name="judge_2")]
    assert [stepkit.metrics.FID(each).extractor.name for each in models] == ["sequential", "sequential", "judge_2"]
