"""The variants of a step that `every` leads to: a tree of questions, with one trace at each leaf."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Leaf = TypeVar("Leaf")
Answer = Callable[[int], bool]


@dataclass(frozen=True)
class Fork(Generic[Leaf]):
    period: int
    when_due: "Fork[Leaf] | Leaf"
    otherwise: "Fork[Leaf] | Leaf"


def explore(visit: Callable[[Answer], Leaf], given: dict[int, bool] | None = None) -> Fork[Leaf] | Leaf:
    """Calls `visit` once for each way in which some step can answer the questions that it asks."""
    given = given or {}
    answers = dict(given)

    def answer(period: int) -> bool:
        if (forced := _forced(answers, period)) is not None:
            return forced
        answers[period] = False
        return False

    tree: Fork[Leaf] | Leaf = visit(answer)
    while len(answers) > len(given):
        period, _ = answers.popitem()
        tree = Fork(period, explore(visit, {**answers, period: True}), tree)
    return tree


def leaves(tree: object) -> Iterator[Any]:
    if isinstance(tree, Fork):
        yield from leaves(tree.otherwise)
        yield from leaves(tree.when_due)
    else:
        yield tree


def periods(tree: object) -> set[int]:
    if isinstance(tree, Fork):
        return {tree.period} | periods(tree.otherwise) | periods(tree.when_due)
    return set()


def _forced(answers: dict[int, bool], period: int) -> bool | None:
    """The answer that the earlier ones imply: a 10th step is a 5th, and no odd step is a 4th."""
    stride = math.lcm(*(each for each, is_due in answers.items() if is_due))
    if stride % period == 0:
        return True
    if any(math.lcm(stride, period) % each == 0 for each, is_due in answers.items() if not is_due):
        return False
    return None
