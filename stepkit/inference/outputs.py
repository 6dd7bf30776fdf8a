"""The files of `predict`, `sample` and `export`. One replaces only an earlier output that is unchanged.

An output is known by a mark that holds its digest: the comment of a zip archive, or else a hidden file beside it.
"""

import hashlib
import mimetypes
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.store.config import as_json
from stepkit.store.files import flush_to_disk, writing_to
from stepkit.store.places.place import Place, files_in, is_taken, place_of
from stepkit.store.places.remote import Remote

_FIX = "Move it away, or choose another --out."


def paths_in(config: Any) -> list[str]:
    """Each value of a config that could name an input."""
    return [os.path.expanduser(each) for each in _strings_in(as_json(config)) if "\0" not in each]  # noqa: PTH111


def names_folder(typed: str) -> bool:
    if typed.endswith("/"):
        return True
    out = place_of(typed)
    return os.path.isdir(out) if isinstance(out, Path) else bool(out.files())  # noqa: PTH112 (Path's may raise.)


def is_file_type(suffix: str) -> bool:
    """Unlike the end of `v1.2`."""
    return suffix.lower() in {*mimetypes.types_map, ".npz", ".npy", ".webp"}


def require_free(target: Place, inputs: Iterable[str]) -> None:
    """Refuses a place where writing would destroy something, or cannot succeed."""
    require_room_for(target)
    if is_taken(target):
        require_no_input(target, inputs)
        if not (_is_earlier_upload(target) if isinstance(target, Remote) else _is_earlier_output(target)):
            raise in_the_way(target)


def require_room_for(target: Place) -> None:
    if isinstance(target, Remote):
        target.require_bucket()
        return
    blocker = next((each for each in target.parents if os.path.lexists(each)), None)
    if blocker is not None and not os.path.isdir(blocker):  # noqa: PTH112 (Path's raises where it may not look.)
        raise StepkitError(f"{blocker} is no folder, so it cannot hold {target.name}. {_FIX}")


def require_no_input(target: Place, inputs: Iterable[str]) -> None:
    if isinstance(target, Path) and os.path.realpath(target) in map(os.path.realpath, inputs):
        raise StepkitError(f"{target} is an input of this run, so it is not replaced. Choose another --out.")


def staged(target: Place) -> AbstractContextManager[Path]:
    """Where to write a file or a folder, which then takes the place of `target` whole. A link stays a link."""
    return _staged_on_disk(target) if isinstance(target, Path) else _staged_for_upload(target)


@contextmanager
def _staged_for_upload(target: Remote) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="stepkit-") as scratch:
        with _staged_on_disk(Path(scratch, target.name)) as aside:
            yield aside
        # A SavedModel is known by that file, so it counts only once it is whole.
        for name in sorted(files_in(Path(scratch)), key=lambda name: (name.endswith("saved_model.pb"), name)):
            (target.parent / name).upload(Path(scratch, name))


@contextmanager
def _staged_on_disk(target: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(target))
    with writing_to(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".stepkit-", dir=target.parent) as scratch:
            yield (aside := Path(scratch, target.name))
            if aside.is_file():
                _mark(aside)
                flush_to_disk(aside)
            for each in list(Path(scratch).iterdir()):
                each.replace(target.with_name(each.name))


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in _strings_in(item)]
    return [value] if isinstance(value, str) else []


def _mark(file: Path) -> None:
    if not _is_archive(file):
        _note_beside(file).write_bytes(_file_digest(file))
        return
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = _archive_digest(archive)


def in_the_way(target: Place) -> StepkitError:
    return StepkitError(f"{target} exists, and is not known as an unchanged output of stepkit's. {_FIX}")


def _is_earlier_upload(target: Remote) -> bool:
    with tempfile.TemporaryDirectory(prefix="stepkit-") as scratch:
        for file in (here := Path(scratch, target.name), _note_beside(here)):
            if (target.parent / file.name).is_file():
                (target.parent / file.name).download(file)
        return _is_earlier_output(here)


def _is_earlier_output(target: Path) -> bool:
    file = Path(os.path.realpath(target))
    try:
        if not file.is_file():
            return False
        if not _is_archive(file):
            return _note_beside(file).read_bytes() == _file_digest(file)
        with zipfile.ZipFile(file) as archive:
            return archive.comment == _archive_digest(archive)
    except (OSError, zipfile.BadZipFile):
        return False


def _is_archive(file: Path) -> bool:
    with file.open("rb") as content:
        return content.read(4) == b"PK\x03\x04"  # zipfile.is_zipfile can be misled by an array's last bytes.


def _note_beside(file: Path) -> Path:
    return file.with_name(f".{file.name}.stepkit")


def _file_digest(file: Path) -> bytes:
    with file.open("rb") as content:
        return f"stepkit {hashlib.file_digest(content, 'sha256').hexdigest()}".encode()


def _archive_digest(archive: zipfile.ZipFile) -> bytes:
    members = [(each.filename, each.CRC, each.file_size) for each in archive.infolist()]
    return f"stepkit {hashlib.sha256(repr(members).encode()).hexdigest()}".encode()
