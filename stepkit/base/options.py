"""How a recipe is run. Each field is a flag, and its entry in the docstring is the flag's help."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from tyro.conf import arg

from stepkit.base.errors import StepkitError, listing, shown, suggestion
from stepkit.base.selection import parse_selection
from stepkit.base.typed.flag_types import Count, Devices, Names, PathOrUrl, StepsOrTime
from stepkit.base.typed.limits import MAX_COUNT, MAX_THREADS, MAX_WAIT_DAYS, check_devices, check_path
from stepkit.base.typed.silence import parse_silence
from stepkit.base.typed.spans import is_count, parse_duration, parse_interval
from stepkit.base.typed.spellings import did_you_mean
from stepkit.base.typed.trackers import parse_log

PlanName = Literal["auto", "eager", "graph", "xla", "fused"]
Precision = Literal["float32", "mixed_bfloat16", "mixed_float16"]
BatchNormMode = Literal["synced", "local"]

_LEAST = {
    "epochs": 0,
    "steps": 0,
    "steps_per_epoch": 1,
    "eval_steps": 1,
    "prefetch": 0,
    "seed": 0,
    "threads": 1,
    "keep": 1,
    "patience": 1,
}
_MOST = {"seed": 2**32 - 1, "threads": MAX_THREADS}  # The seed's is NumPy's.


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to run.

    Attributes:
        epochs: Train until this many epochs are done, counting those before a resume. Default: 1, unless steps is set.
        steps: Train until this many steps are done, counting those before a resume.
        steps_per_epoch: Steps in an epoch. Each epoch continues in the data where the last stopped. Default: one pass
            over the data.
        eval_steps: Batches in an evaluation. Default: one pass over the evaluation data.
        seed: Seed of the first weights, the order of the data and all other random numbers.
        run_dir: Folder or URL for checkpoints and records. A run that is already there is continued.
        devices: auto (every GPU, else the CPU), cpu, cpu:2 (two logical devices), gpu:0 or gpu:0,1.
        plan: How the step runs. On a long run, auto times graph, xla and fused, and takes the fastest. eager is for
            debugging.
        threads: CPU threads inside one op. Default: measured on a long run, else half the cores. A resumed run keeps
            its number.
        precision: What layers compute in. Weights, losses and sums stay float32. Default: Keras's policy, usually
            float32.
        deterministic: Use only GPU kernels that repeat bit for bit, at some cost in speed.
        batch_norm: On several devices: statistics of the whole batch (synced), or of each device's share (local).
        restore: The parts to load from the checkpoint: all, models, optimizers, or names such as generator,g_optimizer
            or encoder=backbone. The rest starts fresh.
        init_from: Another run, a checkpoint or a Keras file to start from. Ignored once this run has a checkpoint.
        save_every: Also save within epochs, by steps (500) or by time (10m).
        log_every: Also log within epochs, by steps (500) or by time (10m).
        keep: How many of the newest checkpoints to keep.
        best: Also keep the best epoch by this metric: min:val_loss or max:val_accuracy.
        patience: Stop after this many epochs with no better value of the best metric.
        max_time: Save and exit after this long (90s, 10m, 1h30m). The same command resumes.
        peer_timeout: On several machines: how long to wait for another worker before failing.
        fresh: Move the run in run_dir aside and start anew.
        allow_changes: Continue the run although its config has changed.
        fused_kernels: Run Adam, SGD and BatchNorm with TensorFlow's fused kernels. Off: Keras's own ops.
        prefetch: How many batches to load ahead at most. Use 0 if the data depends on the current weights. Default: as
            memory allows.
        watch: Log each optimizer's gradient norm, weight norm and relative update, and histograms for TensorBoard.
        silence: Names of warnings to switch off, such as broadcast, or all. Each warning ends with its name.
        log: Also send the metrics, the config and the samples to trackers: mlflow, wandb, or mlflow,wandb.

    Raises:
        StepkitError: A value has the wrong type or is out of range.

    Example:
        A recipe holds its defaults. Keywords of `train`, or flags such as `--save-every 10m`, replace them.

        >>> recipe = stepkit.Recipe(Line, data, options=stepkit.Options(epochs=10, seed=1))
        >>> len(stepkit.train(recipe, epochs=2).history)
        2
    """

    epochs: Count = None
    steps: Count = None
    steps_per_epoch: Count = None
    eval_steps: Count = None
    seed: int = 0
    run_dir: PathOrUrl = None
    devices: Devices = "auto"
    plan: PlanName = "auto"
    threads: Count = None
    precision: Precision | None = None
    deterministic: bool = False
    batch_norm: BatchNormMode = "synced"
    restore: Names = None
    init_from: PathOrUrl = None
    save_every: StepsOrTime = None
    log_every: StepsOrTime = None
    keep: int = 5
    best: Annotated[str | None, arg(metavar="min:NAME|max:NAME")] = None
    patience: Count = None
    max_time: Annotated[float | str | None, arg(metavar="TIME")] = None
    peer_timeout: Annotated[float | str, arg(metavar="TIME")] = "5m"
    fresh: bool = False
    allow_changes: bool = False
    fused_kernels: bool = True
    prefetch: Count = None
    watch: bool = False
    silence: Names = None
    log: Names = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            self._check_count(name, least)
        check_devices(self.devices)
        self._check_choice("plan", get_args(PlanName))
        self._check_choice("batch_norm", get_args(BatchNormMode))
        if self.precision is not None:
            self._check_choice("precision", get_args(Precision))
        self._check_path("run_dir")
        self._check_path("init_from")
        parse_interval("save_every", self.save_every)
        parse_interval("log_every", self.log_every)
        parse_duration("max_time", self.max_time)
        self._check_peer_timeout()
        parse_silence(self.silence)
        parse_log(self.log)
        if self.restore is not None:
            parse_selection(self.restore)
        if self.best is not None and not (isinstance(self.best, str) and re.fullmatch("(min|max):.+", self.best)):
            raise StepkitError(
                f"best is {shown(self.best)}. Give a direction and a metric: min:val_loss or max:val_accuracy."
            )

    def _check_count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if value is None and getattr(Options, name) is None:
            return
        if not is_count(value, least):
            raise StepkitError(f"{name} is {shown(value)}. Give a whole number, {least} or more.")
        if value > (most := _MOST.get(name, MAX_COUNT)):
            raise StepkitError(f"{name} is {shown(value)}. Give a number below {most + 1}.")
        object.__setattr__(self, name, int(value))  # NumPy's integers are not JSON.

    def _check_peer_timeout(self) -> None:
        seconds = parse_duration("peer_timeout", self.peer_timeout)
        if seconds is None or seconds > MAX_WAIT_DAYS * 86400:
            raise StepkitError(
                f"peer_timeout is {shown(self.peer_timeout)}. Give a time such as 90s or 10m, at most {MAX_WAIT_DAYS}d."
            )

    def _check_choice(self, name: str, choices: Sequence[str]) -> None:
        if (value := getattr(self, name)) not in choices:
            near = suggestion(value, choices) if isinstance(value, str) else ""
            raise StepkitError(f"{name} is {shown(value)}. Give one of: {listing(choices)}.{near}")

    def _check_path(self, name: str) -> None:
        value = getattr(self, name)
        if value is None:
            return
        if not isinstance(value, str | os.PathLike) or value == "":
            raise StepkitError(f"{name} is {shown(value)}. Give a path, or a URL such as s3://bucket/runs/a.")
        check_path(name, value)


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))


def override(options: Options, **changes: Any) -> Options:
    """The options with `changes`. Setting one total drops the default for the other."""
    for name in changes.keys() - OPTION_NAMES:
        hint = did_you_mean(name, OPTION_NAMES) or f" The options are: {listing(OPTION_NAMES)}."
        raise StepkitError(f"There is no option named '{name}'.{hint}")
    if changes.get("epochs") is not None or changes.get("steps") is not None:
        changes = {"epochs": None, "steps": None, **changes}
    options = dataclasses.replace(options, **changes)
    if options.patience is not None and options.best is None:
        raise StepkitError("patience needs a metric to watch. Set best too, for example to min:val_loss.")
    if options.epochs is None and options.steps is None:
        return dataclasses.replace(options, epochs=1)
    return options
