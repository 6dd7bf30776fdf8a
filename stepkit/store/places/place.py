"""What stepkit asks of a disk or a store. None of it needs a lock, or a folder that can be renamed."""

import atexit
import errno
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from stepkit.base.errors import StepkitError
from stepkit.base.typed.limits import check_path_length
from stepkit.base.urls import is_collapsed_url, is_url
from stepkit.store.files import PARTIAL, flush_to_disk
from stepkit.store.places.remote import Remote

Place = Path | Remote

_TRANSFERS = 8
# How mounts refuse to rename a folder. gcsfuse says that too many files are open.
_NO_RENAME = {errno.ENOSYS, errno.ENOTSUP, errno.EMFILE, errno.EXDEV, errno.EPERM, errno.EINVAL, errno.EIO}


def place_of(given: str | os.PathLike[str]) -> Place:
    if is_collapsed_url(given):
        check_path_length("The path", given)
    if (text := str(given)).startswith(("file://", "local://")):
        text = unquote(re.sub(r"^\w+://(localhost(?=/))?", "", text))
    # As in a shell, a ~ that names no user stays as it is, where Path.expanduser raises.
    return Remote.at(text) if is_url(text) else Path(os.path.expanduser(text))  # noqa: PTH111


def require_present(place: Place, fix: str) -> None:
    if not place.exists():
        if isinstance(place, Remote):
            place.require_bucket()
        raise StepkitError(f"{place} does not exist. {fix}")


def lasting_copy(file: Place) -> Path:
    """For a reader that comes back to it later. A download is removed when Python exits."""
    if isinstance(file, Path):
        return file
    folder = tempfile.mkdtemp(prefix="stepkit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    file.download(Path(folder, file.name))
    return Path(folder, file.name)


def names_in(folder: Place) -> list[str]:
    """Empty only if it is empty, absent or no folder."""
    if isinstance(folder, Remote):
        return folder.names()
    with suppress(FileNotFoundError, NotADirectoryError):
        return [each.name for each in folder.iterdir()]
    return []


def files_in(folder: Place) -> list[str]:
    """At any depth, as paths from the folder. A link to a folder counts as a file."""
    if isinstance(folder, Remote):
        return folder.files()
    inside = ((name, folder / name) for name in names_in(folder))
    nested = ((name, files_in(each) if each.is_dir() and not each.is_symlink() else [""]) for name, each in inside)
    return [f"{name}/{each}".rstrip("/") for name, files in nested for each in files]


def folders_in(folder: Place, is_wanted: Callable[[str], object]) -> dict[str, set[str]]:
    """With the names in each, from a single listing of a store."""
    if isinstance(folder, Path):
        return {name: set(names_in(folder / name)) for name in names_in(folder) if is_wanted(name)}
    found: dict[str, set[str]] = {}
    for name, _, inside in (each.partition("/") for each in folder.files()):
        if is_wanted(name):
            found.setdefault(name, set()).add(inside)
    return found


def is_taken(place: Place) -> bool:
    return os.path.lexists(place) if isinstance(place, Path) else bool(place.files()) or place.is_file()


def vacant_beside(place: Place, names: Iterable[str]) -> Place:
    return next(each for each in (place.parent / name for name in names) if not is_taken(each))


def create(file: Place, content: bytes) -> None:
    """Raises `FileExistsError` if it is there, so that only one of two callers succeeds."""
    if isinstance(file, Remote):
        file.write_bytes(content, is_new=True)
        return
    file.parent.mkdir(exist_ok=True)
    with file.open("xb") as opened:
        opened.write(content)


def overwrite(file: Place, content: bytes) -> None:
    """Whole or not at all, without waiting for the disk."""
    if isinstance(file, Remote):
        file.write_bytes(content)
        return
    (aside := file.with_name(file.name + PARTIAL)).write_bytes(content)
    aside.replace(file)


def put(source: Path, target: Place) -> None:
    """Makes a finished file appear whole, and last. On a disk it is moved."""
    if isinstance(target, Remote):
        target.upload(source, is_new=True)
        return
    target.parent.mkdir(exist_ok=True)
    source.replace(target)
    flush_to_disk(target.parent)


def copy(source: Place, target: Place) -> None:
    """A file, within one disk or store."""
    if isinstance(source, Remote) and isinstance(target, Remote):
        target.copy_from(source)
        return
    assert isinstance(source, Path) and isinstance(target, Path)
    target.parent.mkdir(parents=True, exist_ok=True)
    (aside := target.with_name(target.name + PARTIAL)).unlink(missing_ok=True)
    flush_to_disk(shutil.copyfile(source, aside))
    put(aside, target)


def move_folder(folder: Place, target: Place, stays: Callable[[str], bool] = lambda _: False) -> None:
    """Where it cannot be renamed, its files go, but for those that stay. None is removed before all are copied."""
    if isinstance(folder, Path) and isinstance(target, Path):
        try:
            folder.rename(target)
            return
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
    names = sorted(itertools.filterfalse(stays, files_in(folder)), key=lambda name: (name == "run.json", name))
    for_each(folder, lambda name: _copy_or_move_link(folder / name, target / name), names)
    for name in names:  # After a kill, what is left is still known for a run.
        (folder / name).unlink(missing_ok=True)
    inside = {str(parent) for name in names for parent in Path(name).parents} - {"."}
    for name in (*sorted(inside, reverse=True), ""):
        with suppress(OSError):
            (folder / name).rmdir()


def _copy_or_move_link(source: Place, target: Place) -> None:
    if isinstance(source, Path) and isinstance(target, Path) and source.is_symlink():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    else:
        copy(source, target)


def for_each(place: Place, transfer: Callable[[str], object], names: Iterable[str]) -> None:
    """Several at a time where the store allows it. The first failure ends it."""
    names = list(names)
    if len(names) < _TRANSFERS or not (isinstance(place, Remote) and place.is_object):
        for name in names:
            transfer(name)
        return
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(transfer, names))
