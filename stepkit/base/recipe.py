"""Everything that defines a training job."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepkit.base.epoch import Hook, Logger
from stepkit.base.errors import StepkitError, kind_of
from stepkit.base.options import Options


@dataclass(frozen=True)
class Recipe:
    """A step, its data and how to run them.

    `step`, `data` and `eval_data` are called with `config` if there is one, and with nothing otherwise.
    `data` and `eval_data` may also be ready-made sources.
    """

    step: Callable[..., Any]
    data: Any
    config: Any = None
    eval_data: Any = None
    hooks: Sequence[Hook] = ()
    loggers: Sequence[Logger] = ()
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        is_built = not isinstance(self.step, type) and hasattr(self.step, "optimizers")
        if is_built or not callable(self.step):
            raise StepkitError(
                f"The recipe's step is {kind_of(self.step)}. Pass the class, or a function that returns the "
                "step, so that stepkit can build it after seeding and on the right devices."
            )
        if not isinstance(self.options, Options):
            raise StepkitError(f"The recipe's options are {kind_of(self.options)}. Pass stepkit.Options(...).")
        self._check_config()
        self._check_callables("hooks", "step", "epoch")
        self._check_callables("loggers", "values", "iteration")

    def _check_config(self) -> None:
        if isinstance(self.config, type):
            name = self.config.__name__
            raise StepkitError(f"The recipe's config is the class {name}. Pass an instance: config={name}().")

    def _check_callables(self, name: str, *arguments: str) -> None:
        given = getattr(self, name)
        functions = tuple(given) if isinstance(given, Iterable) else None
        if functions is None or not all(_accepts(function, arguments) for function in functions):
            raise StepkitError(
                f"The recipe's {name} must be a list of functions, each called as f({', '.join(arguments)})."
            )
        object.__setattr__(self, name, functions)


@dataclass(frozen=True)
class Parts:
    """All that the driver needs of a recipe. The config is bound, so each function takes no argument."""

    make_step: Callable[[], Any]
    make_data: Callable[[], Any]
    make_eval_data: Callable[[], Any] | None = None
    hooks: Sequence[Hook] = ()
    loggers: Sequence[Logger] = ()
    config: Any = None  # Only to be recorded.
    source: Path | None = None  # The recipe's file, if it came from one.


def resolve(recipe: Recipe, source: Path | None = None) -> Parts:
    step, data, eval_data = (functools.partial(make_part, recipe, name) for name in ("step", "data", "eval_data"))
    has_eval_data = recipe.eval_data is not None
    return Parts(step, data, eval_data if has_eval_data else None, recipe.hooks, recipe.loggers, recipe.config, source)


def make_part(recipe: Recipe, name: str) -> Any:
    """The recipe's `step`, `data` or `eval_data`, called unless it is ready-made."""
    part = getattr(recipe, name)
    if not callable(part) or (isinstance(part, Iterable) and not isinstance(part, type)):
        return part
    arguments = () if recipe.config is None else (recipe.config,)
    if not _accepts(part, arguments):
        raise StepkitError(
            f"The recipe has a config, so its {name} is called with it. Make it take that one argument."
            if arguments
            else f"The recipe has no config, so its {name} is called with no arguments, but it needs some. "
            "Pass config= to the Recipe, or give the arguments defaults."
        )
    return part(*arguments)


def _accepts(function: Any, arguments: Sequence[Any]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # A built-in with no signature to check.
        pass
    return True
