"""A logger that follows a whole run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepkit.base.epoch import Values

Logged = tuple[int, Values, dict[str, bytes]]  # An iteration, its values and its samples.


@dataclass(frozen=True)
class RunInfo:
    """What a `Writer` is told at each start of a run.

    Attributes:
        id: 32 hexadecimal digits that are the same at each start of this run, and differ for any other run.
        name: The name of the run's folder or, if it has none, of its step.
        dir: The run's folder or URL, or None.
        config: The recipe's config as plain JSON values: a dict for a dataclass.
        options: The options by name, likewise. `devices`, `plan`, `threads` and `precision` are as they were settled.
        iteration: The steps that earlier starts have done. 0 for a new run.
        earlier: A function that yields `(iteration, values, samples)` for all that those steps have logged, in order.
            It reads the run's records, so call it within `on_start`.

    Example:
        >>> class Greeter(stepkit.Writer):
        ...     def on_start(self, run: stepkit.RunInfo):
        ...         self.found = run.name, run.iteration, run.options["seed"], list(run.earlier())
        >>> run = stepkit.train(stepkit.Recipe(Line, data, loggers=[greeter := Greeter()]), run_dir="runs/line")
        >>> greeter.found
        ('line', 0, 0, [])
    """

    id: str
    name: str
    dir: Path | str | None
    config: Any
    options: Mapping[str, Any]
    iteration: int
    earlier: Callable[[], Iterator[Logged]] = field(repr=False)


class Writer:
    """The base class of a logger that wants more than the values: the config, the samples or the run's end.

    Override the methods that you need. Like any logger, it is called as `writer(values, iteration)`. A logger that is
    not a `Writer` is only ever called so, whatever its methods are named.

    Example:
        >>> class Losses(stepkit.Writer):
        ...     def on_start(self, run):
        ...         self.losses = [values["loss"] for _, values, _ in run.earlier()]
        ...     def __call__(self, values, iteration):
        ...         self.losses.append(values["loss"])
        >>> for epochs in (2, 3):
        ...     recipe = stepkit.Recipe(Line, data, loggers=[writer := Losses()])
        ...     run = stepkit.train(recipe, epochs=epochs, run_dir="runs/line")
        >>> len(writer.losses)
        3
    """

    def __call__(self, values: Values, iteration: int) -> None:
        """Takes the values of a log point."""

    def on_start(self, run: RunInfo) -> None:
        """Called at each start, once the step is built and restored, and before anything is logged.

        Args:
            run: The run's id, name, config and options, and what it has logged before.

        Returns:
            Nothing.

        Example:
            >>> class ShowSeed(stepkit.Writer):
            ...     def on_start(self, run):
            ...         print(f"{run.name} has the seed {run.options['seed']}.")
        """

    def on_samples(self, samples: Mapping[str, bytes], iteration: int) -> None:
        """Called with what the step's `samples` has drawn, just before the values of the same iteration.

        Args:
            samples: Each grid of pictures as the bytes of a PNG file, by name.
            iteration: The steps completed in the whole run.

        Returns:
            Nothing.

        Example:
            >>> class KeepLatest(stepkit.Writer):
            ...     def on_samples(self, samples, iteration):
            ...         self.latest = samples
        """

    def on_end(self, status: str) -> None:
        """Called once for each `on_start`, after the last save, also when an error ends the run.

        Args:
            status: `finished`, `stopped`, `paused`, `interrupted`, `diverged` or `failed`.

        Returns:
            Nothing.

        Example:
            >>> class Bell(stepkit.Writer):
            ...     def on_end(self, status):
            ...         print(f"The run is {status}.")
            >>> run = stepkit.train(stepkit.Recipe(Line, data, loggers=[Bell()]))
            The run is finished.
        """
