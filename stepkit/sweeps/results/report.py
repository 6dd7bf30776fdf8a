"""The result of a sweep as people read it. Its last line is the command that trains the best trial."""

import math
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from stepkit.report import text
from stepkit.report.printed import Printed
from stepkit.sweeps.results.columns import table
from stepkit.sweeps.results.ranking import Record
from stepkit.sweeps.space.trial import spelled


class SweepReport(Printed):
    def print_to(self, console: Console) -> None:
        width = console.width if console.is_terminal else math.inf
        lines = [*table(self._trials(), width)]
        if self._has_seeds:
            lines += [Text(text.printable(f"{self['metric']} over the seeds"), "bold"), *table(self._groups(), width)]
        for line in (*lines, *(Text(text.printable(each)) for each in (*self._causes(), *self._ending()))):
            console.print(line, soft_wrap=True)  # The terminal wraps it, so that the command can be copied whole.

    @property
    def _has_seeds(self) -> bool:
        return any(len(each["trials"]) > 1 for each in self["groups"])

    def _trials(self) -> list[list[str]]:
        trials: list[Record] = self["trials"]
        rows = [
            [_rank(each, index), *_values(each), _number(each["value"]), _epoch(each), each["status"]]
            for index, each in enumerate(trials, 1)
        ]
        return [["#", *(trials[0]["values"] if trials else ()), self["metric"], "epoch", "status"], *rows]

    def _groups(self) -> list[list[str]]:
        figures = ("mean", "std", "min", "max")
        rows = [
            [_rank(each, index), *_values(each), *(_number(each[name]) for name in figures), _seeds(each)]
            for index, each in enumerate(self["groups"], 1)
        ]
        return [["#", *self["groups"][0]["values"], *figures, "seeds"], *rows]

    def _causes(self) -> Iterator[str]:
        """Each once, however many trials share it."""
        by_cause: dict[str, list[Record]] = {}
        for trial in (each for each in self["trials"] if each["cause"]):
            by_cause.setdefault(trial["cause"], []).append(trial)
        for cause, (first, *others) in by_cause.items():
            more = f" and {len(others)} more" if others else ""
            yield f"{first['name']}{more} {first['status']}: {cause}"
            yield from [f"Its output is in {first['output']}"] if first["output"] else []
            yield ""

    def _ending(self) -> Iterator[str]:
        is_over = self["status"] in ("finished", "failed")
        if not is_over:
            yield f"The sweep is {self['status']}. The same command continues it."
        if (best := self["best"]) is None:
            yield f"No trial has finished with a value of {self['metric']}{'' if is_over else ' yet'}."
            return
        group, metric, so_far = self["groups"][0], self["metric"], "" if is_over else " so far"
        if self._has_seeds:
            yield f"The best setting{so_far} has a mean {metric} of {_number(group['mean'])}."
        subject = "Its best trial" if self._has_seeds else f"The best trial{so_far}"
        yield f"{subject} is {best['run']}, with {metric} {_number(best['value'])}. To train it again:"
        yield self["command"]


def _rank(record: Record, index: int) -> str:
    """A row with no rank still needs a number, by which to find it where the table goes on."""
    return str(record["rank"] or f"({index})")


def _values(record: Record) -> list[str]:
    return [spelled(each) or "''" for each in record["values"].values()]


def _number(value: Any) -> str:
    return "-" if value is None else text.number(value)


def _epoch(trial: Record) -> str:
    return "-" if trial["epoch"] is None else f"{trial['epoch']}/{trial['epochs']}"


def _seeds(group: Record) -> str:
    return f"{group['count']}/{len(group['trials'])}"
