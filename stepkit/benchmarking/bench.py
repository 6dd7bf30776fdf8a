"""`bench`, for Python and for the command."""

import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from stepkit.base.errors import RunFailed, StepkitError, shown
from stepkit.base.recipe import Recipe
from stepkit.benchmarking.axes import Axes, axes_of, flags_for, settings_for
from stepkit.benchmarking.measuring.timing import write_profile
from stepkit.benchmarking.report import BenchReport
from stepkit.benchmarking.results import fit_results_of, hardware, peaks_of, results_of
from stepkit.benchmarking.rounds import Turns, measure
from stepkit.benchmarking.yardsticks import Yardsticks
from stepkit.children.child import Child, ChildFailed
from stepkit.children.request import Request, request_for
from stepkit.children.setting import Setting
from stepkit.distribute.devices import warn_of_reserved_gpus
from stepkit.driver.startup.changes import versions
from stepkit.report.status import telling
from stepkit.store.config import as_json


def bench(
    recipe: Recipe | str | Path,
    *,
    plan: str | Sequence[str] | None = None,
    devices: str | Sequence[str] | None = None,
    precision: str | Sequence[str] | None = None,
    threads: int | Sequence[int] | None = None,
    batch_size: int | Sequence[int] | None = None,
    rounds: int = 5,
    seconds: float = 1.0,
    profile: str | Path | None = None,
    **options: Any,
) -> BenchReport:
    """Measures a recipe's speed and where its time goes, for each combination of settings, as `stepkit bench` does.

    Each combination runs in a child process, so it may have other devices and threads than this one has started with.

    Args:
        recipe: A `Recipe`, the path of a recipe's file, or the name of a shipped recipe. A `Recipe` is copied to the
            children, with the classes, functions and data that it refers to.
        plan: One or a list, as for the next four. Default: eager, graph, xla and fused.
        devices: As in `["gpu:0", "gpu:0,1"]`. Default: the recipe's, as for the next three.
        precision: As in `["float32", "mixed_bfloat16"]`.
        threads: CPU threads inside one op.
        batch_size: The config's `batch_size`.
        rounds: The turns that each combination gets.
        seconds: The length of a turn.
        profile: A folder for a trace of the fastest combination.
        **options: Any other field of `Options`, or else of the recipe's config.

    Returns:
        A dict of what `--json` prints: `recipe`, `hardware`, `versions`, `results`, `model_fit` (the results of
        Keras's `Model.fit`, if the step is a compiled model), `peaks`, `fastest` (an index into `results`, or None if
        all failed), `flags` and `profile`, which are also attributes. It prints and displays as tables. Each result
        has its speed, its FLOPs and its `time_shares`, or else an `error`.

    Raises:
        StepkitError: A setting is wrong, or the recipe refers to something that cannot be copied.
        RunFailed: The profile could not be written.

    Example:
        >>> report = stepkit.bench(stepkit.Recipe(Line, data), plan="graph", rounds=1, seconds=0.1)
        >>> report.results[0]["steps_per_second"] > 0, report.flags
        (True, '--plan graph')
    """
    if not isinstance(profile, str | os.PathLike | None):
        raise StepkitError(f"profile is {shown(profile)}. Give the folder to write the trace to.")
    axes = axes_of(plan=plan, devices=devices, precision=precision, threads=threads, batch_size=batch_size)
    request = request_for("bench", recipe, options)
    folder = None if profile is None else Path(profile).expanduser()
    return bench_request(request, axes, Turns(rounds, seconds), folder, flags_for(options, request.fields))


def bench_request(request: Request, axes: Axes, turns: Turns, profile: Path | None, flags: list[str]) -> BenchReport:
    """`flags` are those that would ask for the request's options and config."""
    warn_of_reserved_gpus()
    # It does not spin, which would take time from what is measured.
    with telling(refreshes_per_second=0.2) as tell, request.source(eval_data=None, hooks=()) as source:
        settings = settings_for(request, source, axes)
        own_size = as_json(request.recipe.config)
        own_size = own_size.get("batch_size") if isinstance(own_size, dict) else None
        yardsticks = Yardsticks()
        measured = measure(settings, turns.rounds, turns.seconds, tell, yardsticks.peers_of)[: len(settings)]
        tell("counting FLOPs")
        results, of_fit = results_of(measured, yardsticks, own_size), fit_results_of(measured, yardsticks, own_size)
        sound = [index for index, each in enumerate(results) if each["error"] is None]
        best = max(sound, key=lambda index: results[index]["examples_per_second"], default=None)
        if best is not None and profile is not None:
            _profile(settings[best], turns.seconds, profile, tell)
    fastest = {} if best is None else {name: results[best][name] for name in axes}
    report = BenchReport(
        recipe=request.name,
        hardware=hardware(),
        versions=versions(),
        results=results,
        model_fit=of_fit,
        peaks=peaks_of(yardsticks),
        fastest=best,
        flags=shlex.join([*flags, *flags_for(fastest, request.fields)]) if fastest else None,
        profile=str(profile) if fastest and profile else None,
    )
    report.keywords = None if request.file else fastest
    return report


def _profile(setting: Setting, seconds: float, folder: Path, tell: Callable[[str], None]) -> None:
    tell("profiling")
    with closing(Child(write_profile, setting, seconds, folder.absolute())) as child:
        try:
            child.turn()
        except ChildFailed as error:
            raise RunFailed(f"The profile could not be written to {folder}: {error}") from None
