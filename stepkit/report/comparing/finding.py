"""From the names on a command line to runs. A shell's glob also matches files, and folders of runs."""

import fnmatch
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from stepkit.base.errors import StepkitError, some_of
from stepkit.report.comparing.columns import in_natural_order
from stepkit.report.overview import Overview, overview_of
from stepkit.store.metadata import SWEEP_FILE, is_run
from stepkit.store.places.file_systems import StoreError
from stepkit.store.places.place import Place, names_in, require_present
from stepkit.store.places.remote import Remote

_DEPTH = 3  # Enough for the trials in runs/project/sweep, and it keeps a slip such as ~ from reading a whole disk.
_READERS = 64  # They mostly wait: for a store, or for a job on another machine to renew its lease.
_FIX = "Give the folder that holds its run.json, or a sweep's."


@dataclass
class Found:
    runs: list[Overview] = field(default_factory=list)
    places: dict[str, Place] = field(default_factory=dict)  # By the name in a run's overview.
    others: list[Place] = field(default_factory=list)  # Named, but no run and with none inside.
    errors: list[StepkitError] = field(default_factory=list)  # One for each run that cannot be read.


def find_runs(named: Sequence[Place], *, opens_a_lone_folder: bool = True) -> Found:
    """Raises if a name leads nowhere, or if there is no run at all. A sweep's folder is always opened."""
    found, places = Found(), list[Place]()
    for place in (match for each in named for match in _matches(each)):
        inside = list(_runs_in(place, _DEPTH))
        if not opens_a_lone_folder and [place] == named:
            _require_a_run_or_a_sweep(place, inside)
        places += inside if inside == [place] else [each for each in inside if each not in places]
        found.others += [] if inside else [place]
    if not places:
        raise _no_run_in(found.others[0])
    for place, run in zip(places, _read_all(places), strict=True):
        if isinstance(run, StepkitError):
            found.errors.append(run)
        else:
            found.runs.append(run)
            found.places[run["run"]] = place
    return found


def _require_a_run_or_a_sweep(place: Place, runs: list[Place]) -> None:
    """A script may rely on the exit code to tell whether a name is that of a run."""
    if runs and runs != [place] and not (place / SWEEP_FILE).exists():
        inside = some_of(runs, 10)
        raise StepkitError(f"{place} is not a stepkit run. These inside it are: {inside}. To see all, give {place}/*")


def _no_run_in(place: Place) -> StepkitError:
    if (place / SWEEP_FILE).is_file():
        return StepkitError(f"No trial of the sweep {place} has begun to train. Wait for one, or start it again.")
    return StepkitError(f"{place} is not a stepkit run. {_FIX}")


def _matches(place: Place) -> list[Place]:
    """No shell expands the `*` in a URL."""
    if isinstance(place, Path) and os.path.lexists(place):
        return [place]
    if "*" in place.name and (names := fnmatch.filter(_visible_names(place.parent), place.name)):
        return [place.parent / name for name in names]
    require_present(place, _FIX)
    return [place]


def _runs_in(place: Place, depth: int) -> Iterator[Place]:
    try:
        is_one = is_run(place)
        names = _visible_names(place) if depth and not is_one and (isinstance(place, Remote) or place.is_dir()) else []
    except PermissionError:  # It may be a run, so reading it is to tell why it is not shown.
        is_one, names = place.name != "lost+found", []
    if is_one:
        yield place
    for name in names:
        yield from _runs_in(place / name, depth - 1)


def _visible_names(folder: Place) -> list[str]:
    return sorted((name for name in names_in(folder) if not name.startswith(".")), key=in_natural_order)


def _read_all(places: Sequence[Place]) -> list[Overview | StepkitError]:
    can_be_shared = all(isinstance(each, Path) or each.is_object for each in places)
    with ThreadPoolExecutor(_READERS if can_be_shared else 1) as pool:
        return list(pool.map(_read, places))


def _read(place: Place) -> Overview | StepkitError:
    try:
        return overview_of(place)
    except StoreError:
        raise
    except StepkitError as error:
        return error
    except OSError as error:
        return StepkitError(f"{place} cannot be read ({error}). Check its permissions, and that it is still there.")
