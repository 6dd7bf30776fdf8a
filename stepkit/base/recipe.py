"""Everything that defines a training job."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepkit.base.epoch import Hook, Logger
from stepkit.base.errors import StepkitError, kind_of
from stepkit.base.events import Listener
from stepkit.base.options import Options


@dataclass(frozen=True)
class Recipe:
    """A whole training job: a step, its data, and how to run them.

    Args:
        step: A class or a function that builds the step: a `TrainStep`, a plain object with `models`, `optimizers`
            and `train`, or a compiled Keras model. It is called after seeding, in the strategy's scope.
        data: The training batches, or a function that returns them: `Arrays`, `EachPass`, a `tf.data.Dataset`, a
            `keras.utils.PyDataset` or any iterable. None for a step that makes its own, which then needs `steps` or
            `steps_per_epoch`, and gets None for its batch.
        config: Passed to `step`, `data` and `eval_data`, which are otherwise called with nothing. Each field of a
            dataclass becomes a flag of `stepkit train`.
        eval_data: Like `data`. The step's `evaluate` runs over it after each epoch. A function may return False, to
            have no evaluation under this config.
        hooks: Functions `hook(step, epoch)`, called after each epoch's evaluation. One may return more metrics, or
            `Stop`.
        loggers: Functions `logger(values, iteration)`, called after each epoch and at each `log_every`. A `Writer`
            among them also gets the config, the samples and the run's end.
        options: The defaults for this recipe. Keywords of `train` and flags override them.
        callbacks: Keras callbacks, called as `Model.fit` calls them. Their state is saved with the run.

    Raises:
        StepkitError: If `step` is already built, `config` is a class, or a hook or logger takes other arguments.

    Example:
        >>> import keras, numpy as np, stepkit
        >>> def make_model():
        ...     model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        ...     return model
        >>> x = np.ones([8, 1], "float32")
        >>> recipe = stepkit.Recipe(step=make_model, data=stepkit.Arrays((x, 2 * x), batch_size=4))
    """

    step: Callable[..., Any]
    data: Any
    config: Any = None
    eval_data: Any = None
    hooks: Sequence[Hook] = ()
    loggers: Sequence[Logger] = ()
    options: Options = field(default_factory=Options)
    callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        is_built = not isinstance(self.step, type) and any(
            hasattr(self.step, name) for name in ("optimizers", "compiled")
        )
        if is_built or not callable(self.step):
            raise StepkitError(
                f"The recipe's step is {kind_of(self.step)}. Pass the class, or a function that returns the "
                "step, so that stepkit can build it after seeding and on the right devices."
            )
        if not isinstance(self.options, Options):
            raise StepkitError(f"The recipe's options are {kind_of(self.options)}. Pass stepkit.Options(...).")
        self._check_config()
        self._check_callbacks()
        self._check_callables("hooks", "step", "epoch")
        self._check_callables("loggers", "values", "iteration")

    def _check_config(self) -> None:
        if isinstance(self.config, type):
            name = self.config.__name__
            raise StepkitError(f"The recipe's config is the class {name}. Pass an instance: config={name}().")

    def _check_callbacks(self) -> None:
        callbacks = tuple(self.callbacks) if isinstance(self.callbacks, Iterable) else None
        if callbacks is None or not all(
            hasattr(each, "on_epoch_end") and not isinstance(each, type) for each in callbacks
        ):
            raise StepkitError(
                "The recipe's callbacks must be a list of keras.callbacks.Callback objects. Functions go in hooks."
            )
        object.__setattr__(self, "callbacks", callbacks)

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
    listener: Listener = field(default_factory=Listener)
    config: Any = None  # Only to be recorded.
    source: Path | None = None  # The recipe's file, if it came from one.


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
