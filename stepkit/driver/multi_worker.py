"""What the workers of a cluster hand each other. Only the chief touches the run's folder."""

import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf

from stepkit.distribute.coordinator import Coordinator
from stepkit.step.state.inventory import Inventory, Key, per_replica_keys, replica_parts
from stepkit.store.checkpoint import Checkpoint, read_checkpoint
from stepkit.store.commits import FILES
from stepkit.store.folder import RunFolder
from stepkit.store.manager import on_disk
from stepkit.store.places.place import Place

Saved = tuple[Place, Checkpoint]
Parts = dict[Key, list[tf.Tensor]]


def checkpoint_from_chief(coordinator: Coordinator, saved: Saved | None) -> Saved | None:
    where = coordinator.from_chief("the checkpoint", saved and str(saved[0]))
    if where is None or coordinator.size == 1:
        return saved
    with tempfile.TemporaryDirectory() as scratch, on_disk(saved[0] if saved else Path(scratch)) as folder:
        for name in FILES:
            content = coordinator.gather_bytes(name, (folder / name).read_bytes() if coordinator.is_chief else b"")[0]
            if not coordinator.is_chief:
                Path(scratch, name).write_bytes(content)
        return saved or (Path(where), read_checkpoint(Path(scratch)))


def await_uploads(coordinator: Coordinator, folder: RunFolder | None) -> None:
    """The chief keeps telling the others that it waits, so that they neither leave nor take it for stuck."""
    if folder is not None:
        folder.flush(meanwhile=lambda: coordinator.from_chief("the uploads", True))
    while coordinator.from_chief("the uploads", False):
        pass


def parts_of_other_workers(coordinator: Coordinator, inventory: Inventory) -> Parts:
    """Their copies of each variable that differs between replicas, in the order of the replicas."""
    if coordinator.size == 1:
        return {}
    keys = _unequal(coordinator, inventory, per_replica_keys(inventory))
    return _gather(coordinator, inventory, keys, senders=range(1, coordinator.size))


@contextmanager
def following_the_chief(coordinator: Coordinator, inventory: Inventory) -> Iterator[None]:
    """A variable that the workers held alike before, and assign differently inside, takes the chief's value."""
    if coordinator.size == 1:
        yield
        return
    apart = _unequal(coordinator, inventory, inventory.variables)
    yield
    # A metric is each replica's own sum, which its `assign` spreads over them.
    keys = [key for key in inventory.variables if key not in apart and key.owner.kind != "metrics"]
    for key, values in _gather(
        coordinator, inventory, _unequal(coordinator, inventory, keys), senders=range(1)
    ).items():
        for part, value in zip(replica_parts(inventory.variables[key]), values, strict=True):
            part.assign(value, read_value=False)


def _unequal(coordinator: Coordinator, inventory: Inventory, keys: Iterable[Key]) -> list[Key]:
    by_name = {repr(key): key for key in keys}
    own = {name: list(map(zlib.crc32, _serialised(inventory.variables[key]))) for name, key in by_name.items()}
    everyone = coordinator.gather("the state", own)
    common = [name for name in everyone[0] if all(name in each for each in everyone)]
    return [by_name[name] for name in common if len({digest for each in everyone for digest in each[name]}) > 1]


def _gather(coordinator: Coordinator, inventory: Inventory, keys: list[Key], senders: range) -> Parts:
    if not keys:
        return {}
    rows = [_serialised(inventory.variables[key]) for key in keys]
    sent = tf.io.serialize_tensor(rows).numpy() if coordinator.index in senders else b""
    parts: Parts = {key: [] for key in keys}
    for content in filter(None, coordinator.gather_bytes("the values", sent)):
        for key, row in zip(keys, tf.io.parse_tensor(content, tf.string), strict=True):
            parts[key] += (tf.io.parse_tensor(each, inventory.variables[key].dtype) for each in row)
    return parts


def _serialised(variable: tf.Variable) -> list[bytes]:
    return [tf.io.serialize_tensor(part.read_value()).numpy() for part in replica_parts(variable)]
