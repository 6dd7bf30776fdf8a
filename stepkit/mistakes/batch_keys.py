"""A key that the step asks of its batch, and that the batch does not have."""

import linecache
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of, listing, shown
from stepkit.base.frames import place_of_error
from stepkit.base.typed.spellings import did_you_mean

# A name and the brackets after it. AutoGraph writes `ag__.ld(name)` for `name`.
_LOOK_UP = re.compile(r"(?<![\w.])(\w+)\)?((?:\[[^][]*\])+)")
_TEXT_KEY = re.compile(r"""\[['"]([^][]*)['"]\]""")


class MissingKey(StepkitError, KeyError):
    """Code that catches the plain `KeyError` still does."""

    def __str__(self) -> str:
        return str(StepkitError(*self.args))


class NoKeys(StepkitError, TypeError):
    """And so for the `TypeError` of a tuple or a tensor."""


@contextmanager
def naming_batch_keys(title: str, batch: Any) -> Iterator[None]:
    """An error about any other dict stays as it is."""
    try:
        yield
    except Exception as error:  # Two levels down, AutoGraph gives a KeyError another type.
        cause = _first_cause(error)
        if isinstance(cause, KeyError) and cause.args and (held := _dict_without(cause.args[0], batch, cause)):
            key, keys = cause.args[0], list(map(str, held))
            raise MissingKey(
                f"{title} asks for {shown(key)}{place_of_error(error)}, but the batch has no such key. It has: "
                f"{listing(keys)}.{did_you_mean(str(key), keys)} Use one of those, or add it to the data."
            ) from error
        if isinstance(cause, TypeError) and (key := _key_asked_of(batch, cause)):
            what = f"{kind_of(batch)} of {len(batch)}" if isinstance(batch, tuple | list) else "one tensor"
            raise NoKeys(
                f"{title} asks for {shown(key)}{place_of_error(error)}, but the batch is {what}, which has no keys. "
                f"Use it as it is, or give the data as a dict, as in stepkit.Arrays({{{shown(key)}: ...}}, batch_size)."
            ) from error
        raise


def _first_cause(error: BaseException) -> BaseException:
    """AutoGraph and Keras each raise it anew, with more words."""
    is_reworded = re.search("in user code|Arguments received", str(error))
    return _first_cause(error.__context__) if is_reworded and error.__context__ else error


def _look_ups(error: BaseException) -> Iterator[tuple[Any, str]]:
    """Each local value that the failing line indexes, with its brackets. A tensor fails inside TensorFlow."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_globals.get("__name__", "").startswith("tensorflow."):
            line = linecache.getline(frame.f_code.co_filename, number, frame.f_globals)
            yield from ((frame.f_locals.get(name), brackets) for name, brackets in _LOOK_UP.findall(line))
            return


def _dict_without(key: Any, batch: Any, error: BaseException) -> Mapping[Any, Any] | None:
    """By its keys, since a micro-batch or a layer's argument is a copy."""
    own = [set(each) for each in _dicts_in(batch)]
    for value, brackets in _look_ups(error):
        written = _TEXT_KEY.findall(brackets)
        if key in written or len(written) < brackets.count("["):
            for name in written[: written.index(key)] if key in written else ():
                value = value.get(name) if isinstance(value, Mapping) else value
            if (found := next((each for each in _dicts_in(value) if set(each) in own), None)) and key not in found:
                return found
    return None


def _key_asked_of(batch: Any, error: BaseException) -> str | None:
    if isinstance(batch, Mapping) or not re.search("indices", str(error)):
        return None
    alike = (brackets for value, brackets in _look_ups(error) if _layout(value) == _layout(batch))
    return next((match[1] for match in map(_TEXT_KEY.match, alike) if match), None)


def _layout(value: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: getattr(leaf, "dtype", None), value)


def _dicts_in(value: Any) -> Iterator[Mapping[Any, Any]]:
    if isinstance(value, Mapping):
        yield value
    for each in value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ():
        yield from _dicts_in(each)
