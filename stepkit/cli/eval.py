"""`stepkit eval RUN`."""

import json
import math
from collections.abc import Sequence

from stepkit.base.errors import StepkitError
from stepkit.cli import exits
from stepkit.cli.stored_runs import data_of, opened, parser_for
from stepkit.report import text


def main(arguments: Sequence[str]) -> int:
    parser = parser_for("eval", "Evaluate a run's step on the recipe's eval_data.", with_data=True)
    parser.add_argument("--json", action="store_true", help="print JSON")
    asked, flags = parser.parse_known_args(arguments)
    with opened(asked) as loaded:
        from stepkit.tools.inference import evaluate

        if loaded.recipe.eval_data is None:
            raise StepkitError(f"The recipe of {asked.run} has no eval_data. For samples, use: stepkit predict")
        data, _ = data_of(loaded, "eval_data", flags, needs_labels=True)
        values = evaluate(loaded.step, data, loaded.eval_steps if asked.steps is None else asked.steps)
    if asked.json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in values.items()}))
    else:
        print(f"step {loaded.iteration:,}  {text.joined(values)}")
    return exits.DONE
