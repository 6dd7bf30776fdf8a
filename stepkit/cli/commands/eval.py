"""`stepkit eval RUN`: scores a stored run's step on the recipe's evaluation data, or on other data."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from stepkit.base.errors import StepkitError
from stepkit.cli import exits
from stepkit.cli.parsing import Switch
from stepkit.cli.stored_runs import DataFlags, data_of, opened, parse_for_run
from stepkit.report import text


@dataclass(frozen=True, kw_only=True)
class Flags(DataFlags):
    """Evaluate a run's step on the recipe's eval_data.

    The flags of the recipe's config, such as --data, choose other data.
    """

    # print JSON
    json: Switch = False


def main(arguments: Sequence[str]) -> int:
    asked, flags = parse_for_run(Flags, arguments, prog="stepkit eval")
    with opened(asked, flags, only_marked=True) as loaded:
        from stepkit.inference.running import evaluate
        from stepkit.step.logs.metrics import Captions

        if loaded.recipe.eval_data is None:
            raise StepkitError(f"The recipe of {asked.run} has no eval_data. For samples, use: stepkit sample")
        data, _ = data_of(loaded, "eval_data", flags, needs_labels=True)
        values = evaluate(loaded.step, data, loaded.eval_steps if asked.steps is None else asked.steps)
        captions = Captions(loaded.step, loaded.runner.record.members("metrics"))
        for caption in captions.of(values):
            print(f"Measured {caption}.")
    if asked.json:
        figures = {name: value if math.isfinite(value) else None for name, value in values.items()}
        texts = {name: each for name, each in captions.texts.items() if name in values}
        print(json.dumps(figures | ({"captions": texts} if texts else {})))
    else:
        print(f"step {loaded.iteration:,}  {text.joined(values)}")
    return exits.DONE
