"""A short unbroken run, and the same run continued from its middle by another process."""

import dataclasses
import gc
import itertools
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stepkit.base.errors import some_of
from stepkit.base.recipe import Recipe
from stepkit.checking.findings import Finding, fault
from stepkit.checking.probe import Probe, are_same, unsaved
from stepkit.driver.running import open_job, run_job
from stepkit.driver.startup.start import start
from stepkit.plans.tracing.audit import changed_tables, raw_draws
from stepkit.step.state.inventory import Key
from stepkit.step.state.settings import Settings
from stepkit.store.checkpoint import read_checkpoint
from stepkit.store.manager import CheckpointManager
from stepkit.training.resolving import resolve

_EPOCHS, _EPOCH_STEPS, _EVAL_STEPS = 3, 3, 2


@dataclass(frozen=True)
class Ending:
    folder: Path
    attributes: dict[str, str]


def short_run(recipe: Recipe, folder: Path) -> Ending:
    """The step is built for the recipe's own totals, which its schedules may rely on."""
    asked = recipe.options
    plan = asked.plan if asked.plan in ("xla", "fused") else "graph"
    options = dataclasses.replace(unsaved(asked), run_dir=folder, plan=plan, save_every=1, keep=100, patience=None)
    if options.steps is None:
        options = dataclasses.replace(options, epochs=max(2, asked.epochs or 0))
    else:  # Or the run would count as over when it is continued.
        options = dataclasses.replace(options, epochs=None, steps=max(_EPOCHS * _EPOCH_STEPS, options.steps))
    epochs, eval_steps = min(_EPOCHS, options.epochs or _EPOCHS), min(_EVAL_STEPS, asked.eval_steps or _EVAL_STEPS)
    options = dataclasses.replace(options, eval_steps=eval_steps)
    cut = dataclasses.replace(options, epochs=epochs, steps=None, steps_per_epoch=_EPOCH_STEPS)
    try:
        with open_job(resolve(recipe), options) as job:
            step = run_job(dataclasses.replace(job, options=cut), start(job)).step
        return Ending(folder, Settings(step).plain_values())
    finally:
        gc.collect()  # An iterator that lives on keeps the lock of a half-filled cache.


def copy_to_its_middle(unbroken: Path, folder: Path) -> None:
    """As if the run had been killed just after its first epoch's hooks and one more step."""
    shutil.copytree(unbroken, folder)
    checkpoints = _checkpoints(folder)
    for later in checkpoints[min(_EPOCH_STEPS + 1, len(checkpoints) - 1) :]:
        shutil.rmtree(later)


def changes_in(ending: Ending) -> set[Key]:
    """What the run changed after its first step, in hooks too."""
    checkpoints = _checkpoints(ending.folder)
    return set(_differences(checkpoints[0], checkpoints[-1]))


def unsavable_state(probe: Probe) -> Iterator[Finding]:
    for plan, look in itertools.product(probe.plans, (raw_draws, changed_tables)):
        if message := look(plan.task, plan.first_trace()):
            yield fault("resume", message)


def unrepeated_data(name: str, first: list[str], second: list[str]) -> Iterator[Finding]:
    """From the fingerprints of the batches that two processes have read."""
    if unlike := [index for index, pair in enumerate(zip(first, second, strict=False), 1) if len(set(pair)) > 1]:
        yield fault(
            "resume",
            f"The {name} does not repeat: batch {unlike[0]:,} differs between two starts with one seed. Build the "
            "data inside the recipe's function, give each generator of your own a seed (stepkit.EachPass provides "
            "one), sort what comes from a set or a folder, and keep random ops out of a parallel map.",
        )


def unequal_endings(unbroken: Ending, resumed: Ending, *, is_explained: bool) -> Iterator[Finding]:
    lasts = [_checkpoints(each.folder)[-1] for each in (unbroken, resumed)]
    differing = sorted(_differences(*lasts), key=lambda key: key.owner.kind != "models")
    if not differing and lasts[0].name == lasts[1].name:
        return
    effect = f"other values in {some_of(key.owner.name for key in differing)}" if differing else "another step count"
    if lost := attributes_that_differ(unbroken.attributes, resumed.attributes):
        yield fault(
            "resume",
            f"A resumed run ends with {effect}, since no checkpoint holds the Python attribute {some_of(lost)}. Keep "
            "it in a tf.Variable, or let start_epoch work it out from the epoch's number alone.",
        )
    elif not is_explained:
        yield fault(
            "resume",
            f"A resumed run ends with {effect}, so some state is outside the step's variables: in a hook's "
            "attributes, a closure, a global or an unseeded generator. Keep it in a tf.Variable on the step, and let "
            "hooks work from epoch.history.",
        )


def attributes_that_differ(first: dict[str, str], second: dict[str, str]) -> list[str]:
    """Keras numbers its names through a process, so those do not count."""
    paths = (path for path in {**first, **second} if path.rpartition(".")[2] != "name")
    return [path for path in paths if first.get(path) != second.get(path)]


def _checkpoints(folder: Path) -> list[Path]:
    return [Path(str(each)) for each in CheckpointManager(folder / "checkpoints").folders()]


def _differences(first: Path, second: Path) -> Iterator[Key]:
    ones, others = read_checkpoint(first).values, read_checkpoint(second).values
    return (key for key in ones if key in others and not are_same(ones[key][0], others[key][0]))
