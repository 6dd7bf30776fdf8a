"""The driver's dealings with a run's folder."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepkit.base.errors import Diverged, RunFailed, StepkitError
from stepkit.base.options import Options
from stepkit.driver.run import Status
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.files import replace_file, writing_to
from stepkit.store.folder import RECIPE_COPY, RunFolder
from stepkit.store.saver import Saver


class Storage:
    def __init__(self, folder: RunFolder, keep: int) -> None:
        self.folder = folder
        self.path = folder.path
        self.saver = Saver(folder, keep)
        self.has_begun = False
        self._keep = keep

    def last_checkpoint(self) -> tuple[Path, Checkpoint] | None:
        if not self.folder.facts:
            return None
        with writing_to(self.path):
            self.saver.shelf.tidy()
        found = self.saver.shelf.newest(move_damaged=True)
        if found is None and self.folder.facts.get("has_saved"):
            raise StepkitError(
                f"{self.path} has lost its checkpoints. Put them back in {self.saver.shelf.path}, "
                "or start over with --fresh."
            )
        return found

    def begin(self, facts: dict[str, Any], source: Path | None) -> None:
        code = source and source.read_bytes()  # It may lie in the folder that is about to be moved aside.
        self.folder.claim()
        recipe = facts["recipe"] or self.folder.facts.get("recipe")
        self.folder.note(**{**facts, "recipe": recipe}, keep=self._keep, status="running")
        self.has_begun = True
        if code:
            self._keep_recipe(code)

    def end(self, status: Status, *, reached_its_total: bool) -> None:
        """A run that died just after its last save is marked by the next start."""
        self.saver.wait()
        if self.has_begun or (reached_its_total and self.folder.facts["status"] in ("running", "failed")):
            self.folder.note(status=status)

    def _keep_recipe(self, code: bytes) -> None:
        copy = self.path / RECIPE_COPY
        with writing_to(self.path):
            if copy.exists() and copy.read_bytes() != code:
                names = (copy.with_suffix(f".old{number}.py") for number in itertools.count(1))
                copy.rename(next(name for name in names if not name.exists()))
            replace_file(copy, code)


@contextmanager
def open_storage(options: Options, *, keep_is_given: bool) -> Iterator[Storage | None]:
    if options.run_dir is None:
        yield None
        return
    folder = RunFolder(options.run_dir, fresh=options.fresh)
    # Leaving a flag out must not delete checkpoints.
    storage = Storage(folder, options.keep if keep_is_given else max(options.keep, folder.facts.get("keep", 0)))
    try:
        yield storage
        storage.saver.close()
    except BaseException as error:
        with suppress(RunFailed):  # The first error is the one to tell.
            storage.saver.close()
        with suppress(RunFailed):
            if storage.has_begun:
                storage.folder.note(status=_status_after(error))
        raise
    finally:
        storage.folder.release()


def _status_after(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "diverged" if isinstance(error, Diverged) else "failed"
