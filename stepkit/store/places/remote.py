"""A file or a folder at a URL. It reads like a `Path`, but a failure is never taken for an absence."""

import dataclasses
import errno
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from stepkit.base.urls import without_secrets
from stepkit.store.files import PARTIAL
from stepkit.store.places.file_systems import StoreError, explained, open_file_system

# They have no folders, and an object appears whole or not at all.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "oss", "memory"}
_REFUSED_CONDITION = (errno.EINVAL, errno.EBUSY, errno.ENOSYS, errno.ENOTSUP)  # As s3fs gives 412, 409 and 501.
_ONE_PART_BYTES = 50 * 2**20


@dataclasses.dataclass(frozen=True, repr=False)
class Remote:
    label: str  # The URL without its secrets.
    key: str  # Its path on the file system.
    url: str = dataclasses.field(compare=False)  # That the file system was opened with.
    fs: Any = dataclasses.field(compare=False)
    copy: Path | None = dataclasses.field(default=None, compare=False)  # Where a download is kept.

    @staticmethod
    def at(url: str) -> "Remote":
        fs, key = open_file_system(url)
        return Remote(without_secrets(url).partition("?")[0].rstrip("/"), key.rstrip("/"), url, fs)

    def reconnected(self) -> "Remote":
        """For another thread: a long upload must not hold it up, and not every file system can be shared."""
        return dataclasses.replace(self, fs=open_file_system(self.url)[0])

    def __str__(self) -> str:
        return self.label

    def __truediv__(self, name: str) -> "Remote":
        label, key = (f"{each}/{name}" if name else each for each in (self.label, self.key))
        return Remote(label, key, self.url, self.fs, self.copy and self.copy / name)

    @property
    def parent(self) -> "Remote":
        if "/" not in self.key:
            return self
        label, key = (each.rpartition("/")[0] for each in (self.label, self.key))
        return Remote(label, key, self.url, self.fs, self.copy and self.copy.parent)

    @property
    def name(self) -> str:
        return self.label.rpartition("/")[2]

    @property
    def is_object(self) -> bool:
        protocols = [self.fs.protocol] if isinstance(self.fs.protocol, str) else self.fs.protocol
        return not _OBJECT_STORES.isdisjoint(protocols)

    def is_file(self) -> bool:
        with suppress(FileNotFoundError), self._asking(FileNotFoundError):
            return self.fs.info(self.key)["type"] == "file"
        return False

    def exists(self) -> bool:
        return bool(self.names()) or self.is_file()

    def read_bytes(self) -> bytes:
        with self._asking(FileNotFoundError):
            return self.fs.cat_file(self.key)

    def names(self) -> list[str]:
        return [name for name, _ in self._entries()]

    def files(self) -> list[str]:
        """At any depth, as paths from here."""
        if not self.is_object:  # fsspec's own walk passes over a folder that it fails to list.
            inside = ((name, (self / name).files() if is_folder else [""]) for name, is_folder in self._entries())
            return [f"{name}/{each}".rstrip("/") for name, files in inside for each in files]
        with suppress(FileNotFoundError), self._asking(FileNotFoundError):
            return list(filter(None, map(self._relative, self.fs.find(self.key))))
        return []

    def require_bucket(self) -> None:
        """A missing one lists like an empty folder, and some servers would make it at the first write."""
        if not self.is_object or not (bucket := self.key.partition("/")[0]):
            return
        try:
            with suppress(PermissionError), self._asking(FileNotFoundError, PermissionError):  # Keys for one folder.
                self.fs.info(bucket)
        except FileNotFoundError:
            raise StoreError(
                f"{self} is in no bucket that exists. Create it, or check the name and endpoint."
            ) from None

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._asking(FileNotFoundError):
            self.fs.get_file(self.key, str(target))

    def upload(self, source: Path, *, is_new: bool = False) -> None:
        self._write(lambda key, **mode: self.fs.put_file(str(source), key, **mode), is_new=is_new)

    def update(self, source: Path, fence: Callable[[], None]) -> None:
        """An upload that S3 refuses if it arrives after another job's, however long after `fence` that is."""
        condition = {}
        if self.is_object and source.stat().st_size < _ONE_PART_BYTES:
            version = self._version()
            condition = {"mode": "create"} if version is None else {"IfMatch": version} if version else {}
        fence()
        if condition:
            if self._write_if(lambda key, **each: self.fs.put_file(str(source), key, **each), **condition):
                return
            fence()
        self.upload(source)

    def write_bytes(self, content: bytes, *, is_new: bool = False) -> None:
        self._write(lambda key, **mode: self.fs.pipe_file(key, content, **mode), is_new=is_new)

    def copy_from(self, source: "Remote") -> None:
        if self.is_object:
            with self._asking():
                self.fs.cp_file(source.key, self.key)
            return
        with tempfile.TemporaryDirectory() as scratch:
            source.download(Path(scratch, "file"))
            self.upload(Path(scratch, "file"))

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), self._asking(FileNotFoundError):
            self.fs.rm_file(self.key)

    def rmdir(self) -> None:
        if not self.is_object and not self.names():
            with suppress(Exception):  # An empty folder does no harm.
                self.fs.rmdir(self.key)

    def _write(self, write: Callable[..., object], *, is_new: bool) -> None:
        """Whole or not at all. With `is_new` it raises `FileExistsError`, at the store's own word if it has one."""
        if is_new and self.is_object and self._write_if(write, mode="create"):
            return
        if is_new and self.is_file():
            raise FileExistsError(self.label)
        with self._asking():
            if self.is_object:
                write(self.key)
                return
            self.fs.makedirs(self.parent.key, exist_ok=True)
            write(self.key + PARTIAL)
            self.fs.mv(self.key + PARTIAL, self.key)

    def _write_if(self, write: Callable[..., object], **condition: str) -> bool:
        """False if the condition does not hold, or the store knows no such thing."""
        with self._asking():
            try:
                write(self.key, **condition)
            except OSError as error:
                if isinstance(error, FileExistsError) or error.errno in _REFUSED_CONDITION:
                    return False
                raise
        return True

    def _version(self) -> str | None:
        """None if it is absent, and empty on any store but S3."""
        with suppress(FileNotFoundError), self._asking(FileNotFoundError):
            return self.fs.info(self.key).get("ETag", "")
        return None

    def _entries(self) -> list[tuple[str, bool]]:
        with suppress(FileNotFoundError, NotADirectoryError), self._asking(FileNotFoundError, NotADirectoryError):
            listed = self.fs.ls(self.key, detail=True)
            found = ((self._relative(each["name"].rstrip("/")), each["type"] == "directory") for each in listed)
            return [(name, is_folder) for name, is_folder in found if name]
        return []

    def _relative(self, key: str) -> str:
        """Empty for what is not inside, for a folder's marker, and for a name that would lead out of a download."""
        prefix, key = f"{self.key}/".lstrip("/"), key.lstrip("/")
        name = key.removeprefix(prefix) if key.startswith(prefix) else ""
        return "" if name.startswith("/") or name.endswith("/") or ".." in PurePosixPath(name).parts else name

    def _asking(self, *passing: type[Exception]) -> AbstractContextManager[None]:
        self.fs.invalidate_cache()
        return explained(self.url, passing, self.label)
