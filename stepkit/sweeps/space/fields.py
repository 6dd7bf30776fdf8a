"""Which field of the config, or which option, a flag sets, and what its type says of the words that follow it."""

import dataclasses
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from stepkit.base.options import Options

CONFIG_FILE = "file"


@dataclass(frozen=True)
class Field:
    key: str  # config.lr, options.seed, choice.optimizer, or CONFIG_FILE.
    kinds: tuple[Any, ...] = (str,)  # The types that its value may have.

    @property
    def is_seed(self) -> bool:
        return self.key in ("options.seed", "config.seed")

    @property
    def is_switch(self) -> bool:
        """Its flag takes no word, and has a --no- form."""
        return self.kinds == (bool,)

    @property
    def list_kind(self) -> Any:
        """The type that takes several words for one value, if it has one."""
        return next(filter(_is_list, self.kinds), None)

    @property
    def fixed_length(self) -> int | None:
        items = typing.get_args(self.list_kind)
        return len(items) if typing.get_origin(self.list_kind) is tuple and items and ... not in items else None

    @property
    def takes_text(self) -> bool:
        """Then a comma may be a part of a value."""
        return any(map(_is_text, self.kinds))


def field_of(flag: str, config: Any) -> tuple[Field, bool]:
    """And whether the flag is its --no- form. A flag that is unknown here takes text, and `train` judges it."""
    name = flag.removeprefix("--").replace("-", "_")
    if field := _named(name, config):
        return field, False
    if name in ("config", "options.config"):
        return Field(CONFIG_FILE), False
    group, dot, last = name.rpartition(".")
    if last.startswith("no_") and (field := _named(group + dot + last[3:], config)) and field.is_switch:
        return field, True
    return Field(f"flag.{name}"), False


def choice_of(word: str, config: Any) -> Field | None:
    """For a word such as optimizer:adam, which picks one of the dataclasses that a field may be."""
    path, colon, _ = word.replace("-", "_").partition(":")
    kinds = _kinds_at((type(config),), config, path.split(".")) if colon else ()
    return Field(f"choice.{path}") if len(kinds) > 1 and any(map(dataclasses.is_dataclass, kinds)) else None


def _named(name: str, config: Any) -> Field | None:
    """The config comes first, as it does for `train`."""
    for owner, holder in (("config", config), ("options", Options())):
        for path in (name, name.removeprefix(f"{owner}.")):
            if kinds := _kinds_at((type(holder),), holder, path.split(".")):
                return Field(f"{owner}.{path}", kinds)
    return None


def _kinds_at(kinds: tuple[Any, ...], default: Any, path: list[str]) -> tuple[Any, ...]:
    if not path:
        return (type(default),) if kinds == (Any,) else kinds
    for holder in filter(dataclasses.is_dataclass, (type(default), *kinds)):
        if any(each.name == path[0] and each.init for each in dataclasses.fields(holder)):
            inner = _members(typing.get_type_hints(holder)[path[0]])
            if found := _kinds_at(inner, getattr(default, path[0], None), path[1:]):
                return found
    return ()


def _members(hint: Any) -> tuple[Any, ...]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return tuple(each for part in parts for each in _members(part))
    if origin in (Annotated, typing.Final):
        return _members(parts[0])
    return _members(hint.__value__) if hasattr(hint, "__value__") else (hint,)  # As a `type` statement has.


def _is_list(kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    return isinstance(origin, type) and origin is not str and issubclass(origin, Sequence | set | frozenset | dict)


def _is_text(kind: Any) -> bool:
    if _is_list(kind):
        return any(_is_text(each) for item in typing.get_args(kind) if item is not ... for each in _members(item))
    if typing.get_origin(kind) is typing.Literal:
        return any("," in str(each) for each in typing.get_args(kind))
    return kind not in (int, float, bool, type(None)) and not hasattr(kind, "__members__")
