"""The files that are simply copied between a store and the working copy: the records, and whatever hooks write."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepkit.base.log import logger
from stepkit.store.commits import is_checkpoint_file
from stepkit.store.files import PARTIAL
from stepkit.store.lock import LOCK
from stepkit.store.metadata import METADATA
from stepkit.store.places.file_systems import StoreError
from stepkit.store.places.holders import LEASE
from stepkit.store.places.lease import Lease
from stepkit.store.places.place import files_in, for_each
from stepkit.store.places.remote import Remote

# stepkit never removes these, so their absence is no reason to remove them from the store.
_RECORDS = re.compile(r"(samples|tensorboard)/.*|log\.txt|metrics\.jsonl|recipe.*\.py")


class Mirror:
    def __init__(self, work: Path, run: Remote, lease: Lease) -> None:
        """The store holds what the working copy does now."""
        self._work, self._run, self._lease = work, run, lease
        self._sent = dict(self._stamps())

    def forget(self) -> None:
        self._sent = {}

    def send(self) -> None:
        stamps = dict(self._stamps())

        def send_one(name: str) -> None:
            try:
                (self._run / name).update(self._work / name, lambda: self._lease.require(asking=True))
            except (StoreError, FileNotFoundError):
                if (self._work / name).exists():  # Or a hook has removed it meanwhile.
                    raise
            else:
                self._sent[name] = stamps[name]

        for_each(self._run, send_one, [name for name in stamps if stamps[name] != self._sent.get(name)])
        for name in self._sent.keys() - stamps.keys():
            if not _RECORDS.fullmatch(name):
                self._lease.require(asking=True)
                (self._run / name).unlink()
            del self._sent[name]

    def _stamps(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name in filter(_is_mirrored, files_in(self._work)):
            if name == METADATA or not (file := self._work / name).is_file():
                continue
            with suppress(FileNotFoundError):
                is_sendable, stat = name.isprintable() and os.access(file, os.R_OK), file.stat()
                if is_sendable:
                    yield name, (stat.st_ino, stat.st_size, stat.st_ctime_ns)
                else:  # It must not hold up the checkpoints.
                    logger.warning(f"{name} is not uploaded, since it cannot be read or its name is not plain text.")


def download_files(run: Remote, work: Path) -> None:
    for_each(run, lambda name: (run / name).download(work / name), filter(_is_mirrored, run.files()))


def _is_mirrored(name: str) -> bool:
    return not (name == LOCK or name.startswith(f"{LEASE}/") or name.endswith(PARTIAL) or is_checkpoint_file(name))
