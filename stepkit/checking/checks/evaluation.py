"""Evaluation that changes the step, or that has seen its examples in training."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from stepkit.base.errors import some_of
from stepkit.checking.findings import Finding, fault, warning
from stepkit.checking.probe import Probe, changed_keys, values_of
from stepkit.checking.survey import Survey
from stepkit.plans.graph import GraphPlan
from stepkit.report.overview import overview_of
from stepkit.step.state.inventory import rolled_back

_STRAY_SHARE = 0.01  # Many public data sets have a few duplicates across their splits.


def changed_state(probe: Probe, plan: GraphPlan, data: Survey) -> Iterator[Finding]:
    state = probe.weights_and_statistics()
    with rolled_back(probe.inventory):
        probe.set_counter(0)
        before = values_of(state)
        probe.run(data.batches[0], 0, plan)
        changed = sorted(changed_keys(before, values_of(state)), key=lambda key: key.owner.kind != "models")
    if changed:
        yield fault(
            "evaluation",
            f"{plan.task.title} changes {some_of(changed)}. stepkit puts those back afterwards, but the values that "
            "it logs are not those of the trained step. Call models with training=False there, and update nothing.",
        )


def seen_examples(training: Survey, evaluation: Survey, run: Path | None) -> Iterator[Finding]:
    views = (view for view, hashes in evaluation.examples.items() if hashes and training.examples.get(view))
    overlaps = [_overlap(training, view, set(evaluation.examples[view])) for view in views]
    seen, total = max(overlaps, key=lambda each: each[0] / each[1], default=(0, 0))
    if seen and run is not None and _only_compares_sets(run):
        yield warning(
            "evaluation",
            f"{seen:,} of {total:,} real samples are also in the training data, so the figure cannot show that a "
            "generator copies those. Give the data a val or a test split.",
        )
    elif seen:
        yield (fault if seen >= _STRAY_SHARE * total else warning)(
            "evaluation",
            f"{seen:,} of {total:,} evaluation examples are also in the training data, so the evaluation flatters the "
            "step. Split the data once, before any shuffle: shuffle, then take and skip, splits anew in each pass.",
        )


def _only_compares_sets(run: Path) -> bool:
    """As FID does, for which the training set is a usual choice."""
    overview = overview_of(run)
    validated = {name for name in overview["metrics"] if name.startswith("val_")}
    return bool(validated) and validated <= overview["captions"].keys()


def _overlap(training: Survey, view: int | None, evaluated: set[int]) -> tuple[int, int]:
    """How many are in the training data, unless chance explains them, and how many there are."""
    hashes = training.examples[view]
    trained = set(hashes)
    one_pass = hashes[: training.first_pass or len(trained)]
    # An unseen example is as likely to have a twin in the training data as a training example is.
    repeated = sum(count for count in Counter(one_pass).values() if count > 1)
    by_chance = len(evaluated) * repeated / len(one_pass)
    seen = len(evaluated & trained)
    return seen if seen > 1.5 * by_chance + 3 * math.sqrt(by_chance) else 0, len(evaluated)
