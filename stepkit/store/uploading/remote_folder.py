"""A run at a URL. The job works in a copy on the local disk, and the store is the truth for the next start."""

import dataclasses
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from stepkit.base.errors import RunFailed, StepkitError
from stepkit.base.typed.spans import seconds_from
from stepkit.base.urls import Url
from stepkit.store.commits import CHECKPOINTS
from stepkit.store.files import writing_to
from stepkit.store.folder import RunFolder, move_run_aside, require_vacant
from stepkit.store.lock import LOCK
from stepkit.store.metadata import is_run, read_metadata
from stepkit.store.places.lease import Lease, LeaseLost
from stepkit.store.places.place import Place
from stepkit.store.places.remote import Remote
from stepkit.store.uploading.mirror import download_files
from stepkit.store.uploading.uploader import Uploader

_OUTAGE_SECONDS = 3600


class Unsent(RunFailed):
    """The job ends, and the store lacks its last save."""


class RemoteRunFolder(RunFolder):
    def __init__(self, run: Remote, *, fresh: bool) -> None:
        self._patience = seconds_from("STEPKIT_OUTAGE_SECONDS", _OUTAGE_SECONDS)
        self._lease: Lease | None = None
        self._uploader: Uploader | None = None
        self._is_unsent = self._stays = False
        run.require_bucket()
        self._held = ExitStack()
        with self._held, writing_to(tempfile.gettempdir()):
            self._work = self._make_room(run) / "run"
            self._run = dataclasses.replace(run, copy=self._work)
            self._was_there = is_run(run)
            if not self._was_there:
                require_vacant(run, run)
            elif fresh and run.parent == run:
                raise StepkitError(f"{run} is a whole bucket, so --fresh has nowhere to move it. Use a folder in one.")
            else:
                self._take_lease()
            if self._was_there and not fresh:
                read_metadata(run)
                download_files(run, self._work)
                (self._work / LOCK).touch()
            super().__init__(self._work, fresh=False)
            if self.metadata and self._lease is not None:
                self._uploader = Uploader(self._work, run.reconnected(), self._lease)
            held = self._held.pop_all()
        self.path, self._held = run, held

    def address(self) -> str:
        return Url(self._run.url)

    def checkpoints(self) -> Place:
        return self._run / CHECKPOINTS

    def require_lease(self) -> None:
        """Training never waits for the store. The uploader asks it before each write."""
        if self._lease is not None and self._lease.lost is not None:
            raise self._lease.lost

    def fence_store(self) -> None:
        if self._lease is not None:
            self._lease.require(asking=True)

    def saving(self, iteration: int, best: int | None, keep: int) -> AbstractContextManager[None]:
        assert self._uploader is not None
        return self._uploader.saving(iteration, best, keep)

    def flush(self, *, patient: bool = True, meanwhile: Callable[[], object] = lambda: None) -> None:
        if self._uploader is None or not self.metadata:
            return
        if self.has_moved:
            raise RunFailed(f"{self._work}, the working copy of {self.path}, was removed before all was uploaded.")
        try:
            self._is_unsent = True
            self._uploader.flush(self._patience if patient else 0, meanwhile)
            self._is_unsent = False
        except LeaseLost:
            self._is_unsent = False
            raise
        except RunFailed as error:
            raise Unsent(
                f"{error} The run's last state is not there, but it is kept in {self._kept()}. Copy that folder's "
                "files there, or start again to continue from the last save that arrived."
            ) from None

    def claim(self) -> None:
        if self._uploader is None:
            if self._was_there:
                self.fence_store()
                move_run_aside(self._run)
            lease = self._lease or self._take_lease()
            require_vacant(self._run, self._run)  # Another job may have come and gone meanwhile.
            (self._run / LOCK).write_bytes(b"")
            super().claim()
            self._uploader = Uploader(self._work, self._run, lease)

    def note(self, **metadata: object) -> None:
        super().note(**metadata)
        if self._uploader is not None and metadata.get("status") == "running":
            self._uploader.ask()

    def release(self) -> None:
        if self._uploader is not None:
            self._uploader.stop()
        self._stays = self.has_moved  # It may hold a rescued save.
        super().release()
        if self._is_unsent:
            with suppress(OSError):
                self._work.rename(self._kept())
        self._held.close()

    def _kept(self) -> Path:
        """Beside the working copies, under a name that no later start clears away."""
        return self._work.parent.with_name(self._work.parent.name.replace("stepkit-", "stepkit-unsent-"))

    def _take_lease(self) -> Lease:
        own = self._run.reconnected()
        self._lease = Lease(lambda: own, self._run)
        self._held.callback(self._lease.release)
        return self._lease

    def _make_room(self, run: Remote) -> Path:
        """A locked folder, which cleaners of /tmp pass over. What killed jobs of this run have left is removed."""
        prefix = f"stepkit-{hashlib.sha256(str(run).encode()).hexdigest()[:12]}-"
        for each in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
            with suppress(OSError), ExitStack() as held:
                _lock_folder(each, held)
                if any(each.iterdir()):  # Or it is another job's, made just now.
                    shutil.rmtree(each)
        room = Path(tempfile.mkdtemp(prefix=prefix))
        with suppress(OSError):
            _lock_folder(room, self._held)
        self._held.callback(lambda: None if self._stays else shutil.rmtree(room, ignore_errors=True))
        return room


def _lock_folder(folder: Path, held: ExitStack) -> None:
    held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
