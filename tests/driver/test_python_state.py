"""`get_state` and `set_state` of steps, hooks and loggers."""

import numpy as np
import pytest
from steps import Line, assert_same_run, fit, floats

import stepkit


class Counting:
    def __init__(self):
        self.calls = np.zeros(1)

    def __call__(self, first, second):
        self.calls += 1
        return {"calls": self.calls[0]}

    def get_state(self):
        return {"calls": self.calls}

    def set_state(self, state):
        self.calls = state["calls"]


class Doubling(Line):
    scale = 1.0

    def start_epoch(self, number):
        self.scale *= 2

    def forward(self, x):
        return {"loss": self.w * self.scale * x}

    def get_state(self):
        return self.scale

    def set_state(self, state):
        self.scale = state


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("stop", [2, 3])
def test_it_resumes_and_loads(stop, plan):
    def run(**options):
        logger = Counting()
        return fit(Doubling, [floats(1)] * 2, hooks=[Counting()], loggers=[logger], plan=plan, **options), logger

    run(steps=stop, run_dir="run")
    (resumed, logger), (unbroken, _) = run(epochs=3, run_dir="run"), run(epochs=3)
    assert_same_run(resumed, unbroken)
    assert (resumed.step.w.numpy(), logger.calls) == (-28, 3)
    assert stepkit.load("run", recipe=stepkit.Recipe(Doubling, [])).scale == 8


def test_a_hook_that_fails_is_saved_as_it_was_before():
    with pytest.raises(ZeroDivisionError):
        fit(
            Line,
            [floats(1)],
            hooks=[Counting(), lambda _, epoch: {"x": 1 / (2 - epoch.number)}],
            epochs=2,
            run_dir="run",
        )
    assert [row["calls"] for row in fit(Line, [floats(1)], hooks=[Counting()], epochs=2, run_dir="run").history] == [
        1,
        2,
    ]


def test_state_that_cannot_be_saved_is_named(capsys):
    fit(type("Odd", (Doubling,), {"get_state": lambda self: {"file": object()}}), [floats(1)], run_dir="run")
    assert "The state of Odd is not saved" in (output := capsys.readouterr().err) and "['file']" in output
