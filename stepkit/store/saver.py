"""Writes checkpoints in the background, one at a time."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stepkit.distribute.replicas import replicas_holding
from stepkit.step.state.inventory import Inventory, Key, per_replica_keys
from stepkit.step.state.outside_state import read_contents, read_tables
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.folder import RunFolder
from stepkit.store.layouts import name_slots, saved_keys
from stepkit.store.manager import CheckpointManager
from stepkit.store.metadata import FORMAT
from stepkit.store.staging import Staging


class Saver:
    def __init__(self, folder: RunFolder, keep: int) -> None:
        self._folder = folder
        self._keep = keep
        self._staging = Staging()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="stepkit-save")
        self._working: Future[None] | None = None

    def prepare(self, inventory: Inventory) -> None:
        """Makes the first save as quick as the later ones."""
        changing = [each for each in inventory.distinct_variables() if id(each) not in inventory.frozen]
        self._working = self._thread.submit(self._staging.prepare, changing)

    def save(
        self,
        inventory: Inventory,
        progress: dict[str, Any],
        elsewhere: dict[Key, list[Any]],
        state: dict[str, Any] | None = None,
    ) -> None:
        """Returns as soon as the variables are copied. `elsewhere` has the other workers' copies, where they differ.

        The values of `state` are read later, so they must come from `python_values.copied`.
        """
        self.wait()
        values = self._staging.read(inventory)
        for key in per_replica_keys(inventory):
            alike = values[key][:1] * (replicas_holding(inventory.variables[key]).count - len(values[key]))
            values[key] += elsewhere.get(key, alike)
        namings = name_slots(inventory)
        keys = saved_keys(namings)
        checkpoint = Checkpoint(
            progress,
            set(inventory.owners),
            {keys.get(key, key): parts for key, parts in values.items()},
            read_tables(inventory.layers) | read_contents(inventory.tables),
            {owner: naming.layout for owner, naming in namings.items()},
            state or {},
        )
        self._working = self._thread.submit(self._write, checkpoint, progress["iteration"], progress["best_iteration"])

    def raise_failure(self) -> None:
        self._folder.require_lease()
        if self._working is not None and self._working.done():
            self.wait()

    def wait(self) -> None:
        working, self._working = self._working, None
        if working is not None:
            working.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _write(self, checkpoint: Checkpoint, iteration: int, best: int | None) -> None:
        def add(path: Path) -> None:
            if self._folder.metadata.get("format", FORMAT) < FORMAT:
                self._folder.note(format=FORMAT)  # First, so that no kill leaves run.json behind its checkpoints.
            manager = CheckpointManager(path, self._folder.fence)
            manager.add(checkpoint, iteration)
            if not self._folder.metadata.get("has_saved"):
                self._folder.note(has_saved=True)
            manager.rotate(self._keep, spare=(iteration, best))

        with self._folder.saving(iteration, best, self._keep):
            self._folder.write(add, "checkpoints", rescuing=True)
