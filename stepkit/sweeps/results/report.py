"""The result of a sweep as people read it. Its last line is the command that trains the best trial."""

import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from stepkit.base.errors import some_of
from stepkit.report import text
from stepkit.report.comparing.columns import MISSING, are_numbers
from stepkit.report.comparing.layout import Strip, paragraph, table
from stepkit.report.printed import Printed
from stepkit.sweeps.results.ranking import Record
from stepkit.sweeps.space.trial import spelled

_FIGURES = ("mean", "std", "min", "max")


class SweepReport(Printed):
    def print_to(self, console: Console) -> None:
        width = console.width if console.is_terminal else sys.maxsize
        lines = _table(self._trials(), width)
        if self._has_seeds:
            lines += [paragraph(f"{self['metric']} over the seeds", width), *_table(self._groups(), width)]
        for line in (*lines, *(Text(text.printable(each)) for each in (*self._causes(), *self._ending()))):
            console.print(line, soft_wrap=True)  # The terminal wraps it, so that the command can be copied whole.

    @property
    def _has_seeds(self) -> bool:
        return any(len(each["trials"]) > 1 for each in self["groups"])

    def _trials(self) -> list[Strip]:
        trials: list[Record] = self["trials"]
        return [
            *_ranks_and_values(trials),
            Strip([self["metric"], *(_number(each["value"]) for each in trials)], is_numeric=True),
            Strip(["epoch", *map(_epoch, trials)], is_numeric=True),
            Strip(["status", *(each["status"] for each in trials)]),
        ]

    def _groups(self) -> list[Strip]:
        groups: list[Record] = self["groups"]
        return [
            *_ranks_and_values(groups),
            *(Strip([name, *(_number(each[name]) for each in groups)], is_numeric=True) for name in _FIGURES),
            Strip(["seeds", *map(_seeds, groups)], is_numeric=True),
        ]

    def _causes(self) -> Iterator[str]:
        """Each once, however many trials share it."""
        by_cause: dict[str, list[Record]] = {}
        for trial in (each for each in self["trials"] if each["cause"]):
            by_cause.setdefault(trial["cause"], []).append(trial)
        for cause, trials in by_cause.items():
            first = trials[0]
            yield f"{some_of((each['name'] for each in trials), 1)} {first['status']}: {cause}"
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


def _table(strips: list[Strip], width: int) -> list[Text]:
    return [line for block in table(strips[0], strips[1:], width) for line in (block, Text())]


def _ranks_and_values(records: list[Record]) -> Iterator[Strip]:
    """A row with no rank still needs a number, by which to find it where the table goes on."""
    yield Strip(["#", *(str(each["rank"] or f"({index})") for index, each in enumerate(records, 1))], is_numeric=True)
    for label in records[0]["values"] if records else ():
        values = [each["values"][label] for each in records]
        yield Strip([label, *(spelled(each) or "''" for each in values)], are_numbers(values))


def _number(value: Any) -> str:
    return MISSING if value is None else text.number(value)


def _epoch(trial: Record) -> str:
    return MISSING if trial["epoch"] is None else f"{trial['epoch']}/{trial['epochs']}"


def _seeds(group: Record) -> str:
    return f"{group['count']}/{len(group['trials'])}"
