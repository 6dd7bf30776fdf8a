"""Python state as strict JSON and arrays, and back again bit for bit. Nothing is pickled.

Every JSON object is one of ours, with a `type`. A user's dict is a list of pairs, so no key can pass for a tag.
"""

import base64
import hashlib
import json
import math
import struct
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import numpy as np
import tensorflow as tf

_DICTS: dict[str, Any] = {each.__name__: each for each in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (bool, int, float, str, list, tuple, dict)}
_CONTAINERS = (list, tuple, *_DICTS.values())
_MAX_DEPTH = 100  # Well within what Python's own JSON can read back.


class Unsavable(Exception):
    """A value cannot go into a checkpoint. The message says where it is and what it is."""


def copied(value: Any) -> Any:
    """A deep copy, as a checkpoint would give it back."""
    arrays: list[np.ndarray] = []
    return decode(encode(value, arrays), arrays)


def digest(value: Any) -> str:
    """It differs if any type, any bit or the order of a dict does."""
    arrays: list[np.ndarray] = []
    hashed = hashlib.sha256(json.dumps(encode(value, arrays)).encode())
    for array in arrays:
        hashed.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return hashed.hexdigest()


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """The JSON. It refers by index to what it appends to `arrays`, all in dtypes that TensorFlow can store."""
    return _encode(value, arrays, "", ())


def decode(node: Any, arrays: list[np.ndarray]) -> Any:
    """The result shares no memory with `arrays`."""
    if isinstance(node, list):
        return [decode(each, arrays) for each in node]
    if not isinstance(node, dict):
        return node
    match node["type"]:
        case "int":
            return int(node["hex"], 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(node["hex"]))[0]
        case "bytes":
            return base64.b64decode(node["base64"])
        case "tuple":
            return tuple(decode(node["items"], arrays))
        case "array":
            return _decode_array(node, arrays)
        case "scalar":
            return _decode_array(node, arrays)[()]
        case "tensor":
            array = _decode_array(node, arrays)
            return tf.constant(array, tf.string if array.dtype == object else None)
    items = dict(decode(node["items"], arrays))
    return defaultdict(_FACTORIES[node["factory"]], items) if "factory" in node else _DICTS[node["type"]](items)


def _encode(value: Any, arrays: list[np.ndarray], path: str, holders: tuple[int, ...]) -> Any:
    cls = type(value)  # A subclass, such as an enum, would come back as something else.
    if value is None or cls in (bool, str):
        return value
    if cls is int:
        return value if value.bit_length() <= 64 else {"type": "int", "hex": hex(value)}
    if cls is float:
        return value if math.isfinite(value) else {"type": "float", "hex": struct.pack(">d", value).hex()}
    if cls is bytes:
        return {"type": "bytes", "base64": base64.b64encode(value).decode()}
    if cls in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        if value.dtype.kind not in "biufcSUT" and value.dtype.name != "bfloat16":
            raise _unsavable(path, f"NumPy value of dtype {value.dtype}")
        return {"type": "scalar" if isinstance(value, np.generic) else "array", **_encode_array(value, arrays)}
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value) and value.dtype.is_numpy_compatible:
        array = np.asarray(value.numpy(), object if value.dtype == tf.string else None)
        return {"type": "tensor", **_encode_array(array, arrays)}
    if cls in _CONTAINERS or _is_tracking_wrapper(value):
        return _encode_container(value, arrays, path, holders)
    raise _unsavable(path, cls.__name__)


def _is_tracking_wrapper(value: Any) -> bool:
    """What a layer or a module makes of a list, a tuple or a dict that is assigned to it."""
    modules = (each.__module__ for each in type(value).__mro__)
    is_theirs = any(isinstance(name, str) and name.startswith(("keras.", "tensorflow.", "wrapt.")) for name in modules)
    return is_theirs and isinstance(value, _CONTAINERS) and not hasattr(value, "_fields")


def _encode_container(value: Any, arrays: list[np.ndarray], path: str, holders: tuple[int, ...]) -> Any:
    if id(value) in holders:
        raise _unsavable(path, f"{type(value).__name__} that holds itself")
    if len(holders) == _MAX_DEPTH:
        raise _unsavable(path, f"{type(value).__name__} nested more than {_MAX_DEPTH} deep")
    holders = (*holders, id(value))
    if not isinstance(value, dict):
        items = [_encode(each, arrays, f"{path}[{index}]", holders) for index, each in enumerate(value)]
        return items if isinstance(value, list) else {"type": "tuple", "items": items}
    pairs = [
        [
            _encode(key, arrays, f"a key of {path or 'the value'}", holders),
            _encode(each, arrays, f"{path}[{key!r}]", holders),
        ]
        for key, each in value.items()
    ]
    if isinstance(value, defaultdict) and (factory := value.default_factory) in _FACTORIES.values():
        return {"type": "defaultdict", "factory": getattr(factory, "__name__", None), "items": pairs}
    is_kept = type(value) in (OrderedDict, Counter)  # Any other factory is code, so its dict comes back plain.
    return {"type": type(value).__name__ if is_kept else "dict", "items": pairs}


def _encode_array(value: Any, arrays: list[np.ndarray]) -> dict[str, Any]:
    array = np.asarray(value)
    dtype = array.dtype
    if dtype.kind == "T":  # NumPy's strings of any length lie outside the array's own bytes.
        return {"dtype": "T", "shape": list(array.shape), "items": encode(array.ravel().tolist(), arrays)}
    node = {"dtype": dtype.name if dtype.isbuiltin == 2 else dtype.str, "shape": list(array.shape)}  # 2: bfloat16.
    if array.ndim == 0 and dtype.kind != "O":  # A long list of losses would be as many tensors.
        return {**node, "hex": array.tobytes().hex()}
    is_storable = dtype.isnative and dtype.kind not in "SU" and dtype.char not in "gG"
    arrays.append(array if is_storable else np.frombuffer(array.tobytes(), np.uint8))
    return {**node, "index": len(arrays) - 1}


def _decode_array(node: dict[str, Any], arrays: list[np.ndarray]) -> np.ndarray:
    dtype = np.dtype(node["dtype"])
    if "items" in node:
        array = np.array(decode(node["items"], arrays), dtype)
    elif "hex" in node:
        array = np.frombuffer(bytes.fromhex(node["hex"]), dtype)
    else:
        array = arrays[node["index"]]
    return (array if array.dtype == dtype else array.view(dtype)).reshape(node["shape"]).copy()


def _unsavable(path: str, what: str) -> Unsavable:
    return Unsavable(f"{path or 'the value'} is {'an' if what[0] in 'AEIOaeio' else 'a'} {what}")
