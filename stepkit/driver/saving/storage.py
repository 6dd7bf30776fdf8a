"""The driver's dealings with a run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepkit.base.epoch import Row
from stepkit.base.errors import RunFailed, StepkitError
from stepkit.base.log import logger
from stepkit.base.options import Options
from stepkit.base.urls import is_url, without_secrets_of
from stepkit.driver.progress import Progress
from stepkit.report.run import Status, status_after
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.files import vacant_name, writing_to
from stepkit.store.folder import RECIPE_COPY, RunFolder
from stepkit.store.manager import CheckpointManager
from stepkit.store.places.lease import LeaseLost
from stepkit.store.places.place import Place, place_of
from stepkit.store.results.history import read_history, write_history
from stepkit.store.saver import Saver
from stepkit.store.uploading.remote_folder import RemoteRunFolder, Unsent


class Storage:
    def __init__(self, folder: RunFolder, keep: int) -> None:
        self.folder = folder
        self.path = folder.path
        self.saver = Saver(folder, keep)
        self.has_begun = False
        self._keep = keep

    def last_checkpoint(self) -> tuple[Place, Checkpoint] | None:
        if not self.folder.metadata:
            return None
        manager = CheckpointManager(self.folder.checkpoints(), self.folder.fence_store)
        with writing_to(self.path):
            manager.tidy()
        found = manager.newest(move_damaged=True)
        if found is None and self.folder.metadata.get("has_saved"):
            raise StepkitError(
                f"{self.path} has lost its checkpoints. Put them back in {manager.path}, or start over with --fresh."
            )
        return found

    def begin(self, metadata: dict[str, Any], source: Path | None, options: Options) -> None:
        # It may lie in the folder that is about to be moved aside.
        code = source and _without_keys(source.read_bytes(), options)
        self.folder.claim()
        recipe = metadata["recipe"] or self.folder.metadata.get("recipe")
        self.folder.note(**{**metadata, "recipe": recipe}, keep=self._keep, status="running")
        self.has_begun = True
        if code:
            self.folder.write(lambda here: _keep_older_recipe(here / RECIPE_COPY, code))
            self.folder.put(RECIPE_COPY, code)

    def reopen_for_its_ending(self, progress: Progress, options: Options) -> bool:
        """Whether the last start did all its `steps`, within an epoch, and ended before it had reported them."""
        metadata = self.folder.metadata
        if not progress.epoch_steps or metadata["status"] == "finished" or progress.epoch_is_trained:
            return False
        if not progress.iteration == options.steps == metadata["options"]["steps"]:
            return False
        self.folder.note(status="running")
        self.has_begun = True
        return True

    def history_through(self, epochs: int) -> list[Row]:
        """Drops the rows of later epochs, which are to be done again."""
        rows = read_history(self.folder, epochs)
        write_history(self.folder, rows)
        return rows

    def whereabouts(self) -> str:
        """For a folder that has moved, once the save has ended."""
        self.saver.wait()
        if (here := self.folder.location()) is None:
            return f"{self.path} was removed while the run was using it."
        if not self.folder.was_rescued:
            return f"{self.path} was renamed to {here} while the run was using it. The run is saved there."
        return (
            f"{self.path}, or its lock or run.json, was removed while the run was using it. Its last state and its "
            f"history are saved in {here}."
        )

    def end(self, status: Status, *, reached_its_total: bool) -> None:
        """A run that died just after its last save is marked by the next start."""
        self.saver.wait()
        if self.has_begun or (reached_its_total and self.folder.metadata["status"] in ("running", "failed")):
            self.folder.note(status=status)


def _without_keys(code: bytes, options: Options) -> bytes:
    """A recipe's options may hold a URL with a login."""
    text = code.decode(errors="surrogateescape")
    for url in filter(is_url, (options.run_dir, options.init_from)):
        text = without_secrets_of(str(url), text)
    return text.encode(errors="surrogateescape")


def _keep_older_recipe(copy: Path, code: bytes) -> None:
    if copy.exists() and copy.read_bytes() != code:
        copy.rename(vacant_name(copy.parent, f"{copy.stem}.old", copy.suffix))


@contextmanager
def open_storage(options: Options, *, keep_is_given: bool) -> Iterator[Storage | None]:
    if options.run_dir is None:
        yield None
        return
    place, fresh = place_of(options.run_dir), options.fresh
    folder = RunFolder(place, fresh=fresh) if isinstance(place, Path) else RemoteRunFolder(place, fresh=fresh)
    # Leaving a flag out must not delete checkpoints.
    storage = Storage(folder, options.keep if keep_is_given else max(options.keep, folder.metadata.get("keep", 0)))
    try:
        yield storage
        storage.saver.close()
        folder.flush()
    except BaseException as error:
        with suppress(RunFailed):  # The first error is the one to tell.
            storage.saver.close()
        with suppress(RunFailed):
            if storage.has_begun and not isinstance(error, Unsent):
                storage.folder.note(status=status_after(error))
        if storage.has_begun:
            _flush_after(error, folder)
        raise
    finally:
        storage.folder.release()


def _flush_after(error: BaseException, folder: RunFolder) -> None:
    if isinstance(error, LeaseLost | Unsent):
        return
    with suppress(RunFailed):  # The log may be what fails.
        try:
            folder.flush(patient=not isinstance(error, KeyboardInterrupt))
        except RunFailed as failure:
            logger.warning(str(failure))
