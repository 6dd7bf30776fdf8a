"""All the trials that the axes span. `train`'s own parser judges them, before any is started."""

import dataclasses
import functools
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError, readable, shown
from stepkit.base.log import with_progress
from stepkit.base.options import Options
from stepkit.sweeps.space.axes import Axis, Words
from stepkit.sweeps.space.fields import CONFIG_FILE
from stepkit.sweeps.space.trial import Trial, differing, plain, settings_of, spelled

Parse = Callable[[Sequence[str]], tuple[Any, Options]]  # The config and the options that `train` makes of its flags.
Point = Mapping[str, Words]  # A value for each axis, by its key.

_RUN_DIR = "options.run_dir"
_OF_THE_SWEEP = (_RUN_DIR, "options.fresh", "options.max_time")  # They mean the sweep as a whole.
_COMPANIONS = 50  # Combinations of the other axes, before a value is given up on.


class Space:
    def __init__(self, axes: Sequence[Axis], parse: Parse) -> None:
        """Raises what `train` does for a value that it takes in no combination."""
        self.axes, self._parse = list(axes), parse
        self._trials: dict[tuple[Words, ...], Trial] = {}
        for axis in axes:
            _check(axis)
        self.example = self._find({}) or self._refuse({})
        samples = {axis.field.key: {each: self._sample(axis, each) for each in axis.values} for axis in self.swept}
        # By how it reads once it is parsed, so 1e-3 and 0.001 are one.
        self.choices = {key: _distinct(key, found) for key, found in samples.items()}
        others = (each for found in samples.values() for each in found.values())
        self.varying = {key for each in others for key in differing(self.example.settings, each.settings)}
        if "options.best" in self.varying:
            raise StepkitError("The trials differ in best, so they cannot be ranked. Give one --best for all.")

    @property
    def swept(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.is_swept]

    def grid(self, given: Point) -> list[Trial]:
        """Each distinct combination of the axes that are not `given`, with the seeds innermost."""
        axes = sorted((each for each in self.swept if each.field.key not in given), key=lambda each: each.field.is_seed)
        choices = {axis.field.key: self.choices[axis.field.key].values() for axis in axes}
        points = [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]
        trials: dict[object, Trial] = {}
        for point in with_progress("checking", points, len(points)):
            trial = self._with_its_values({**given, **point})
            trials.setdefault(trial.identity, trial)
        return list(trials.values())

    def _with_its_values(self, point: Point) -> Trial:
        """One that is refused has no config to read them from, so they come from trials that share one."""
        if (trial := self._trial(point)).refusal is None:
            return trial
        values = {
            key: json.loads(point[key][-1]) if axis.range else self._sample(axis, point[key]).values[key]
            for key, axis in ((each.field.key, each) for each in self.swept)
        }
        return dataclasses.replace(trial, values=values)

    def _sample(self, axis: Axis, value: Words) -> Trial:
        return self._find({axis.field.key: value}) or self._refuse({axis.field.key: value})

    def _find(self, given: Point) -> Trial | None:
        trials = map(self._trial, itertools.islice(self._points_with(given), _COMPANIONS))
        return next((each for each in trials if each.refusal is None), None)

    def _points_with(self, given: Point) -> Iterator[Point]:
        """Near ones first: a single other axis is changed before all are."""
        values = {axis.field.key: axis.values for axis in self.swept} | {key: (given[key],) for key in given}
        first = {key: each[0] for key, each in values.items()}
        yield first
        for index in range(1, max(map(len, values.values()), default=0)):
            yield from ({**first, key: each[index]} for key, each in values.items() if index < len(each))
        yield from (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))

    def _refuse(self, given: Point) -> Trial:
        """Aloud this time."""
        point = next(self._points_with(given))
        self._parse([word for each in self._words(point) for word in each])
        raise StepkitError(self._trial(point).refusal)

    def _words(self, point: Point) -> tuple[Words, ...]:
        return tuple(point.get(axis.field.key, axis.values[0]) for axis in self.axes)

    def _trial(self, point: Point) -> Trial:
        if (words := self._words(point)) not in self._trials:
            self._trials[words] = self._parsed(dict(zip((each.field.key for each in self.axes), words, strict=True)))
        return self._trials[words]

    def _parsed(self, point: Point) -> Trial:
        typed = tuple(word for each in point.values() for word in each)
        try:
            with redirect_stderr(io.StringIO()):
                config, options = self._parse(typed)
        except (Exception, SystemExit) as error:  # The config's own checks may raise anything.
            return Trial(typed, {}, refusal=_cause_of(error))
        # --no-fresh stays, or a recipe that says fresh would start each trial over.
        withheld = [key for key in _OF_THE_SWEEP if key == _RUN_DIR or getattr(options, key.partition(".")[2])]
        words = tuple(word for key in point if key not in withheld for word in point[key])
        keys = [axis.field.key for axis in self.swept]
        values = {key: _value(key, point[key], {"config": config, "options": options}) for key in keys}
        chosen = {key: _as_typed(key, point[key]) for key in point if key.startswith("choice.")}
        return Trial(words, values, settings_of(config, options) | chosen, options)


def _check(axis: Axis) -> None:
    if axis.field.key in _OF_THE_SWEEP and len(set(axis.values)) > 1:
        raise StepkitError(f"{axis.flag} is for the sweep as a whole. Give it one value.")
    for name in (each[-1] for each in axis.values if axis.field.key == CONFIG_FILE):
        if os.path.exists(name) and Path(name).is_fifo():  # noqa: PTH110 (Path's raises for a name that is too long.)
            raise StepkitError(f"{shown(name)} is a pipe, but each trial reads it anew. Give {axis.flag} a file.")


def _distinct(key: str, found: Mapping[Words, Trial]) -> dict[str, Words]:
    choices: dict[str, Words] = {}
    for words, trial in found.items():
        choices.setdefault(spelled(trial.values[key]), words)
    return choices


def _value(key: str, words: Words, holders: dict[str, Any]) -> Any:
    owner, *path = key.split(".")
    value = functools.reduce(lambda holder, name: getattr(holder, name, dataclasses.MISSING), path, holders.get(owner))
    return plain(value) if owner in holders and value is not dataclasses.MISSING else _as_typed(key, words)


def _as_typed(key: str, words: Words) -> Any:
    if key.startswith("choice."):
        return words[0].partition(":")[2]
    return plain(",".join(filter(None, [words[0].partition("=")[2], *words[1:]])) or words[0].lstrip("-"))


def _cause_of(error: BaseException) -> str:
    """The parser prints an error of the config's and exits, with that error further down the chain."""
    causes = [error]
    while (earlier := causes[-1].__context__) is not None:
        causes.append(earlier)
    said = (each for each in causes if isinstance(each, StepkitError | ValueError | AssertionError | TypeError))
    cause = next(said, error)
    if isinstance(cause, SystemExit):
        return "stepkit train does not take these flags together."
    return readable(str(cause) if isinstance(cause, StepkitError) else f"{type(cause).__name__}: {cause}")
