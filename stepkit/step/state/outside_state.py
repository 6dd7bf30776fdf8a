"""State that layers and tables keep outside any variable."""

from typing import Any

import keras
import numpy as np

from stepkit.base.errors import StepkitError
from stepkit.step.state.inventory import Inventory, Key
from stepkit.step.state.lookup_tables import Content, read_content

Tables = dict[Key, np.ndarray]

_COPYING = (keras.layers.Normalization, keras.layers.StringLookup, keras.layers.IntegerLookup)


def read_tables(layers: dict[Key, keras.Layer]) -> Tables:
    """Vocabularies and bin boundaries, which `adapt` learns."""
    found = ((_table_key(key), _read(layer)) for key, layer in layers.items())
    return {key: table for key, table in found if table is not None}


def read_contents(tables: dict[Key, Any]) -> Tables:
    """The keys and the values of each `tf.lookup` table."""
    return {at: each for key in tables for at, each in zip(content_keys(key), read_content(tables[key]), strict=True)}


def content_keys(table_key: Key) -> list[Key]:
    return [Key(table_key.owner, f"{table_key.path}/{name}".lstrip("/")) for name in Content._fields]


def write_tables(layers: dict[Key, keras.Layer], tables: Tables) -> bool:
    """Whether any table changed. A graph that was traced before then is stale."""
    changed = False
    for key, layer in layers.items():
        table = tables.get(_table_key(key))
        if table is not None and not np.array_equal(table, _read(layer)):
            _write(key, layer, table)
            changed = True
    return changed


def refresh_copies(inventory: Inventory, assigned: set[Key]) -> bool:
    """Whether any layer computes with copies of variables that were just assigned, and took new ones."""
    holders = {Key(key.owner, key.path.rpartition("/")[0]) for key in assigned}
    stale = [layer for key, layer in inventory.layers.items() if key in holders and isinstance(layer, _COPYING)]
    for layer in stale:
        layer.finalize_state()
    return bool(stale)


def _table_key(layer_key: Key) -> Key:
    return Key(layer_key.owner, f"{layer_key.path}/table".lstrip("/"))


def _read(layer: keras.Layer) -> Any:
    if isinstance(layer, keras.layers.StringLookup):
        return np.array([token.encode() for token in layer.get_vocabulary(False)], dtype=object)
    if isinstance(layer, keras.layers.IntegerLookup):
        return np.array(layer.get_vocabulary(False), dtype=np.int64)
    if isinstance(layer, keras.layers.Discretization):
        return np.array(layer.bin_boundaries or [], dtype=np.float64)
    return None


def _write(key: Key, layer: keras.Layer, table: np.ndarray) -> None:
    if isinstance(layer, keras.layers.Discretization):
        layer.bin_boundaries = table.tolist()
    elif layer.output_mode == "tf_idf" or not table.size:
        raise StepkitError(
            f"The vocabulary of {key} differs from the saved one, and cannot be replaced by it. "
            "Adapt the layer to the same data as before, or leave its model out of restore."
        )
    else:
        layer.set_vocabulary([each.decode() if isinstance(each, bytes) else each for each in table.tolist()])
