"""Writes checkpoints in the background, one at a time."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from stepkit.store.checkpoint import Checkpoint
from stepkit.store.folder import RunFolder
from stepkit.store.shelf import Shelf


class Saver:
    def __init__(self, folder: RunFolder, keep: int) -> None:
        self.shelf = Shelf(folder.path / "checkpoints")
        self._folder = folder
        self._keep = keep
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="stepkit-save")
        self._writing: Future[None] | None = None

    def save(self, capture: Callable[[], Checkpoint], iteration: int, best: int | None) -> None:
        self.wait()  # Before the capture, so that there is never more than one extra copy of the state.
        self._writing = self._thread.submit(self._write, capture(), iteration, best)

    def raise_failure(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _write(self, checkpoint: Checkpoint, iteration: int, best: int | None) -> None:
        self.shelf.add(checkpoint, iteration)
        if not self._folder.facts.get("has_saved"):
            self._folder.note(has_saved=True)
        self.shelf.rotate(self._keep, spare=best)
