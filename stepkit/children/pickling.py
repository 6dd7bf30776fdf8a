"""Pickles code that a child process cannot import: that of a cell, of a script, or of a file that was run by path."""

import inspect
import linecache
import pickle
import sys
from contextlib import ExitStack, suppress
from types import FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from stepkit.children.reducers import reduced


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`code` lists the functions and classes that it has sent by value, outermost first."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.code: list[Any] = []
        self._is_importable: dict[str, bool] = {"__main__": False}
        self._registered = ExitStack()

    def write(self, value: Any) -> None:
        """AutoGraph needs the source and the module of each function, so those follow."""
        with self._registered:
            self.dump(value)
            functions = [each for each in self.code if isinstance(each, FunctionType)]
            homeless = [each for each in functions if not self._has_home(each.__globals__.get("__name__"))]
            self.dump((_sources_of(homeless), homeless))

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, FunctionType | type):
            return reduced(value) or NotImplemented
        self._has_home(value.__module__)
        if (by_value := super().reducer_override(value)) is not NotImplemented:
            self.code.append(value)
        return by_value

    def _has_home(self, name: str | None) -> bool:
        """Whether a child can import that module. If not, what it defines is sent by value from now on."""
        if name is None or name not in sys.modules:
            return False
        if name not in self._is_importable:
            self._is_importable[name] = _can_be_found(name)
            if not self._is_importable[name] and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return self._is_importable[name]


def read(file: IO[bytes]) -> Any:
    """What `Pickler.write` wrote, with globals of its own each time."""
    unpickler = pickle.Unpickler(file)
    value = unpickler.load()
    sources, functions = unpickler.load()
    for name, lines in sources.items():
        linecache.cache[name] = (len(lines), None, lines, name)  # With no time, so that it is never dropped.
    for namespace in (each.__globals__ for each in functions):
        name = namespace.get("__name__", "__main__")
        vars(sys.modules.setdefault(name, ModuleType(name))).update(namespace)
    return value


def _can_be_found(name: str) -> bool:
    module, package = sys.modules[name], name.partition(".")[0]
    is_python = str(getattr(module, "__file__", None) or ".py").endswith(".py") and module.__name__ == name
    return not is_python or any(finder.find_spec(package, None) for finder in sys.meta_path)


def _sources_of(functions: list[FunctionType]) -> dict[str, list[str]]:
    sources = {}
    for each in functions:
        with suppress(OSError):  # A dataclass's methods have none.
            sources[each.__code__.co_filename] = inspect.findsource(each)[0]
    return sources
