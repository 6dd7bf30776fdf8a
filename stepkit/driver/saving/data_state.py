"""What a checkpoint holds of the data, beside its position."""

from typing import Any

from stepkit.data import resuming
from stepkit.driver.step_runner import StepRunner
from stepkit.store.python_values import Unsavable, copied

DATA, EVAL_DATA = "data", "eval_data"


def data_states(runner: StepRunner, *, is_last: bool) -> dict[str, Any]:
    states = {}
    if (state := resuming.state_of(runner.training.stream, is_last=is_last)) is not None:
        try:
            copied(state.get("mark", {}).get("state"))
        except Unsavable as why:
            state = {"why": f"in what its get_state returns, {str(why).replace('[0]', 'the value', 1)}"}
        states[DATA] = state
    if runner.evaluation is not None and not runner.evaluation.stream.passes_are_independent:
        states[EVAL_DATA] = resuming.trail_of(runner.evaluation.stream)
    return states
