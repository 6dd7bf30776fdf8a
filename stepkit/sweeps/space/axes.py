"""Sorts the words of a command into axes: one for each setting, with the values that it was given."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stepkit.base.errors import StepkitError, shown
from stepkit.sweeps.space.fields import Field, choice_of, field_of
from stepkit.sweeps.space.ranges import Range, range_in

Words = tuple[str, ...]  # What gives one value to `stepkit train`: the flag, and the words after it.

MAX_TRIALS = 10_000

_ADDING_UP = ("options.log", "options.silence")  # As for `train`, every trial gets all their values.
_FLAG = re.compile(r"--|-(?!(inf|infinity|nan)\b)[a-z]", re.IGNORECASE)
_TRUTHS = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}


@dataclass(frozen=True)
class Axis:
    field: Field
    flag: str
    values: tuple[Words, ...]  # For a range that is searched, its two ends.
    range: Range | None = None

    @property
    def is_swept(self) -> bool:
        return len(self.values) > 1

    def words_for(self, number: float) -> Words:
        return _words(self.flag, [str(number)])


def axes_of(arguments: Sequence[str], config: Any, *, is_search: bool) -> list[Axis]:
    """In the order in which they were typed. A flag that is given again adds to its values."""
    axes: dict[str, Axis] = {}
    for flag, words in groups_of(arguments, config):
        for axis in _axes_in(flag, words, config, is_search):
            axes[axis.field.key] = _joined(axes[axis.field.key], axis) if axis.field.key in axes else axis
    if not is_search and (count := math.prod(len(set(each.values)) for each in axes.values())) > MAX_TRIALS:
        raise StepkitError(
            f"The grid has {count:,} trials, and the limit is {MAX_TRIALS:,}. Give fewer values, or search them "
            "with --trials N."
        )
    return list(axes.values())


def groups_of(arguments: Sequence[str], config: Any) -> list[tuple[str, list[str]]]:
    """Each flag with the words after it."""
    groups: list[tuple[str, list[str]]] = []
    for word in arguments:
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            groups.append((flag, [value] if equals else []))
        elif choice_of(word, config):
            groups.append((word, []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise StepkitError(f"{shown(word)} belongs to no flag. Write: stepkit sweep RECIPE --FLAG VALUE VALUE ...")
    return groups


def _joined(first: Axis, second: Axis) -> Axis:
    if first.range or second.range:
        raise StepkitError(f"{first.flag} has a range and more. Give it one range, or only values.")
    if first.field.key in _ADDING_UP:
        return Axis(first.field, first.flag, (tuple(itertools.chain(*first.values, *second.values)),))
    return Axis(first.field, first.flag, first.values + second.values)


def _axes_in(flag: str, words: list[str], config: Any, is_search: bool) -> Iterator[Axis]:
    field, is_negated = (choice, False) if (choice := choice_of(flag, config)) else field_of(flag, config)
    if not words or choice:
        yield Axis(field, flag, ((flag, *words),))
    elif field.is_switch:
        yield Axis(field, flag, tuple(_switch(flag, word, is_negated) for word in _split(words)))
    elif field.list_kind is not None and not range_in(words[0], flag, field):
        yield Axis(field, flag, tuple(_words(flag, items) for items in _lists(words, field)))
    else:
        for word in words if field.takes_text else _split(words) or words:
            yield _axis_of_word(flag, word, field, is_search)


def _axis_of_word(flag: str, word: str, field: Field, is_search: bool) -> Axis:
    if (span := range_in(word, flag, field)) is None:
        is_truth = bool in field.kinds and not field.takes_text and word.lower() in ("true", "false", "none")
        return Axis(field, flag, (_words(flag, [word.capitalize() if is_truth else word]),))
    if is_search and not field.is_seed:
        return Axis(field, flag, tuple(_words(flag, [str(end)]) for end in (span.low, span.high)), span)
    if span.is_log or span.size > MAX_TRIALS:
        fix = "Give each seed." if field.is_seed else "Add --trials N to search it, or give each value."
        raise StepkitError(f"{flag} was given the range {shown(word)}, whose values cannot all be tried. {fix}")
    return Axis(field, flag, tuple(_words(flag, [str(each)]) for each in range(int(span.low), int(span.high) + 1)))


def _lists(words: list[str], field: Field) -> list[list[str]]:
    """The words are one list, as for `train`, unless they have commas or are too many for one."""
    if not field.takes_text and any(re.search(r"[,(\[]", word) for word in words):
        return [_split([word.strip("()[]")]) for word in words]
    length = field.fixed_length
    if length and len(words) % length == 0:
        return [words[start : start + length] for start in range(0, len(words), length)]
    return [words]


def _split(words: list[str]) -> list[str]:
    return [each.strip() for each in itertools.chain(*(word.split(",") for word in words)) if each.strip()]


def _switch(flag: str, word: str, is_negated: bool) -> Words:
    if word.lower() not in _TRUTHS:
        raise StepkitError(f"{flag} was given {shown(word)}. Give true, false or both.")
    group, dot, last = flag.removeprefix("--").rpartition(".")
    opposite = f"--{group}{dot}{last[3:] if is_negated else 'no-' + last}"
    return (flag if _TRUTHS[word.lower()] else opposite,)


def _words(flag: str, items: list[str]) -> Words:
    return (f"{flag}={items[0]}", *items[1:]) if items and _FLAG.match(items[0]) else (flag, *items)
