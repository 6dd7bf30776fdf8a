"""What a run writes for people, read back with the real readers."""

import io
import os
import re
import shutil
import signal
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from steps import Line, facts, fit, floats, stored_history
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stepkit import EachPass, StepkitError
from stepkit.base.quiet import without_noise
from stepkit.report.grids import grids_of

DATA = [floats(1, 1)] * 3


class Painting(Line):
    def samples(self):
        return {"shades": np.linspace(0, 1, 4)[:, None, None] * np.ones((4, 3, 5))}


def board(run_dir="run"):
    return EventAccumulator(f"{run_dir}/tensorboard", {"images": 0}, purge_orphaned_data=False).Reload()


def test_tensorboard_reads_scalars_and_pictures():
    fit(Painting, DATA, epochs=2, log_every=2, run_dir="run")
    assert [(each.step, each.value) for each in board().Scalars("loss")] == [(2, -0.5), (3, -1), (4, -3), (6, -4)]
    pictures = board().Images("samples/shades")
    assert [each.step for each in pictures] == [3, 6]
    assert pictures[1].encoded_image_string == Path("run/samples/shades-000000006.png").read_bytes()


def test_samples_are_laid_out_in_a_grid_after_each_epoch_and_at_the_end():
    fit(Painting, DATA, steps=4, run_dir="run")
    files = sorted(Path("run/samples").iterdir())
    assert [each.name for each in files] == ["shades-000000003.png", "shades-000000004.png"]
    sheet = np.asarray(Image.open(files[0]))
    assert sheet.shape == (8, 12)
    assert sheet[::7, ::11].tolist() == [[0, 85], [170, 255]]


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_pictures_keep_their_channels_and_survive_nan(channels, mode):
    picture = Image.open(io.BytesIO(grids_of({"x": np.full((1, 2, 2, channels), np.nan)})["x"].png))
    assert (picture.mode, picture.size, np.asarray(picture).max()) == (mode, (2, 2), 0)


def test_samples_that_are_not_as_asked(caplog):
    grids_of({"raw": np.full((1, 2, 2), -1.0)})
    assert "'raw' lie outside [0, 1]" in caplog.text
    with pytest.raises(StepkitError, match=r"'flat' have shape \(4, 784\)"):
        grids_of({"flat": np.zeros((4, 784))})
    with pytest.raises(StepkitError, match="Return a dict"):
        grids_of(np.zeros((1, 2, 2)))


def test_names_stay_text_and_stay_in_the_folder(capsys):
    name = "../[bold]é\n\x1b[2J"

    class Odd(Line):
        def train(self, x):
            return {name: x}

        def samples(self):
            return {name: np.zeros((1, 2, 2))}

    for epochs in (1, 2):
        fit(Odd, DATA, epochs=epochs, run_dir="[red]run*")
    assert [row[name] for row in stored_history("[red]run*")] == [1, 1]
    assert len(list(Path("[red]run*/samples").iterdir())) == 2
    shown = capsys.readouterr().out
    assert r"../[bold]é\n\x1b[2J 1" in shown and "Resuming at step 3" in shown


def test_every_line_of_the_log_has_a_time():
    fit(Line, DATA, epochs=2, run_dir="run")
    stamps, lines = zip(*(line.split(" ", 1) for line in Path("run/log.txt").read_text().splitlines()), strict=True)
    assert all(datetime.fromisoformat(stamp).tzinfo for stamp in stamps)
    assert lines[0] == "devices: cpu, 1 thread"
    assert lines[-2].startswith("epoch 2/2  step 6  loss -4  optimizer_lr 1")


def test_steps_that_are_done_again_are_recorded_once():
    def crash(values, iteration):
        if iteration == 5:
            raise SystemExit

    with pytest.raises(SystemExit):
        fit(Line, DATA, epochs=3, log_every=1, loggers=[crash], run_dir="run")
    shutil.rmtree("run/checkpoints/000000005")  # As after a kill.
    for torn in (Path("run/metrics.jsonl"), *Path("run/tensorboard").iterdir()):
        torn.write_bytes(torn.read_bytes() + b'{"epoch": 2, "itera')
    fit(Line, DATA, epochs=3, log_every=1, run_dir="run")
    assert [each.step for each in board().Scalars("loss")] == list(range(1, 10))
    assert re.findall(r"step (\d+)  loss", Path("run/log.txt").read_text()) == list("123456789")
    assert [row["epoch"] for row in stored_history("run")] == [1, 2, 3]


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("kept", [1, 2])
def test_an_open_tensorboard_never_doubles_back(kept):
    """The steps that are done again begin in the first file, or with the second."""
    for epochs in (2, 3):
        fit(Line, DATA, epochs=epochs, log_every=1, run_dir="run")
    readers = [plugin_event_accumulator.EventAccumulator("run/tensorboard", {"tensors": 0}) for _ in range(2)]
    readers[0].Reload()
    for later in sorted(Path("run/checkpoints").iterdir())[kept:]:
        shutil.rmtree(later)
    fit(Line, DATA, epochs=4, log_every=1, run_dir="run")
    for reader in readers:
        assert [each.step for each in reader.Reload().Tensors("loss")] == list(range(1, 13))


class Evaluating(Line):
    evaluate = Line.forward


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [None, "logger", "evaluation", "signal"])
def test_a_run_that_ends_within_an_epoch_reports_its_last_validation_once(trouble):
    logged, troubles = [], [trouble]

    def log(values, iteration):
        if iteration == 2 and troubles == ["logger"]:
            raise ConnectionError(troubles.pop())
        logged.append((iteration, values.get("val_loss")))

    def batches(seed):
        yield from DATA
        if troubles == ["evaluation"]:
            raise ConnectionError(troubles.pop())
        while troubles == ["signal"]:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.01)
            yield DATA[0]

    def train(steps):
        return fit(
            Evaluating, DATA, eval_data=EachPass(batches), steps=steps, log_every=1, loggers=[log], run_dir="run"
        )

    if trouble == "signal":
        assert train(2).status == "paused" and troubles.pop()
    elif trouble:
        with pytest.raises(ConnectionError):
            train(2)
    for steps in (2, 2, 3):
        assert train(steps).status == facts("run")["status"] == "finished"
    assert logged == [(1, None), (2, -2), (3, -3)]
    assert [(each.step, each.value) for each in board().Scalars("val_loss")] == logged[1:]
    assert [each.step for each in board().Scalars("loss")] == [1, 2, 3]
    assert re.findall(r"step (\d+)  loss", Path("run/log.txt").read_text()) == list("123")


START_UP = """WARNING: All log messages before absl::InitializeLog() is called are written to STDERR
I0000 00:00:1.0    1 cpu_feature_guard.cc:227] This TensorFlow binary is optimized
To enable the following instructions: AVX2 FMA
E0000 00:00:2.0    1 cuda_platform.cc:57] failed call to cuInit: UNKNOWN ERROR (303)
=== Source Location Trace: ===
E0000 00:00:3.0    1 other.cc:1] A real fault
"""


def test_a_gpu_that_fails_to_start_is_reported_only_where_there_is_one():
    assert without_noise(START_UP, gpu_expected=False) == "E0000 00:00:3.0    1 other.cc:1] A real fault\n"
    assert without_noise(START_UP, gpu_expected=True) == START_UP[START_UP.index("E0000") :]


def test_the_start_up_lines_of_an_older_tensorflow_are_hidden_too():
    fault = "2026-01-02 11:32:45.050789: E other.cc:1] A real fault\n"
    lines = [
        "2026-01-02 11:32:23.314751: I cpu_feature_guard.cc:210] This TensorFlow binary is optimized\nTo enable\n",
        "2026-01-02 11:32:23.314751: E cuda_fft.cc:467] Unable to register cuFFT factory: Attempting to register\n",
        fault,
        "W0000 00:00:1.6   17 computation_placer.cc:177] computation placer already registered. Please check\n",
    ]
    assert without_noise("".join(lines), gpu_expected=True) == fault
