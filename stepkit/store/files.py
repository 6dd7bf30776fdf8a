"""Writes that survive a kill or a power cut, and what to do when one fails."""

import errno
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepkit.base.errors import RunFailed

PARTIAL = ".partial"

_FIXES = {
    errno.ENOSPC: "Make room on the disk",
    errno.EDQUOT: "Make room on the disk, or have your quota raised",
    errno.EACCES: "Mend the permissions, or choose a place that you may write to",
    errno.EPERM: "Mend the owner and the permissions, or choose a place that you may write to",
    errno.EROFS: "Mount the disk for writing, or choose another one",
    errno.EISDIR: "A folder stands where a file belongs: move it away, or choose another name",
    errno.ENOTEMPTY: "A folder of that name is in the way: move it away, or choose another name",
    errno.ENOTDIR: "A file stands where a folder belongs: move it away, or choose another path",
    errno.EEXIST: "A file or a broken link of that name is in the way: move it away, or choose another path",
    errno.ENOENT: "A folder on that path is missing or takes no files: put it back, or choose another path",
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.ELOOP: "Remove the symbolic link on that path, or point it elsewhere",
    errno.EFBIG: "Raise the limit on the size of a file (ulimit -f), or choose a disk that takes larger ones",
    errno.EMFILE: "Close some files, or raise the limit on open ones (ulimit -n)",
    errno.ENFILE: "The machine has too many files open: end some other programs",
    errno.EBUSY: "It is in use or is a mount point: choose a folder inside it, or another one",
}
_OTHER_FIX = "Check that the disk is sound and still mounted, or choose another one"


def flush_to_disk(path: Path) -> None:
    """A file's content, or the names in a folder, unless the mount has no such thing."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes) -> None:
    """It never writes through a link: the link is replaced, and its target stays as it is."""
    aside = path.with_name(path.name + PARTIAL)
    aside.unlink(missing_ok=True)
    try:
        aside.write_bytes(content)
        flush_to_disk(aside)
        aside.replace(path)
    except OSError:
        with suppress(OSError):
            aside.unlink()
        raise


def vacant_name(folder: Path, stem: str, suffix: str = "") -> Path:
    """The first of `stem1`, `stem2` and so on that nothing has, not even a broken link."""
    names = (folder / f"{stem}{number}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def writing_to(folder: object, afterwards: str = "") -> Iterator[None]:
    """Turns a failed write into its cause and its fix. `afterwards` is a sentence to end with."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or hasattr(error, "error_code")):  # `show` must not import TensorFlow's.
            raise
        cause = _cause(error)
        fix = next((fix for number, fix in _FIXES.items() if os.strerror(number) in cause), _OTHER_FIX)
        raise RunFailed(f"Could not write to {folder}: {cause}. {fix}. {afterwards}".rstrip()) from error


def _cause(error: Any) -> str:
    """In the system's own words, which are all that TensorFlow's errors keep of the error number."""
    if not isinstance(error, OSError):
        return error.message.partition("\n")[0].rpartition("; ")[2].partition(" [Op:")[0]
    name = error.filename2 or error.filename
    is_in_the_way = name and error.errno in (errno.EISDIR, errno.ENOTEMPTY, errno.EEXIST, errno.ELOOP)
    return f"{error.strerror} ({Path(name).name})" if is_in_the_way else error.strerror or str(error)
