"""Builds a step and restores it, in the order that an unbroken run would have gone through."""

from dataclasses import dataclass, field
from typing import Any

from keras.optimizers.schedules import LearningRateSchedule

from stepkit.base.errors import StepkitError, listing
from stepkit.base.log import logger
from stepkit.base.options import Options
from stepkit.base.selection import Selection, parse_selection
from stepkit.driver.progress import from_saved
from stepkit.driver.step_runner import PythonSide, RunnerState, StepRunner
from stepkit.optimize.learning_rates import fixed_rates, rate_sources
from stepkit.step.state.inventory import Inventory, Owner, backing, snapshot
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.manager import find_checkpoint
from stepkit.store.places.place import Place, lasting_copy, place_of
from stepkit.store.restoring.keras_files import SUFFIXES, KerasFileRestore
from stepkit.store.restoring.matching import names, source_of
from stepkit.store.restoring.restore import Restore

AnyRestore = Restore | KerasFileRestore


@dataclass
class RestoreRecord:
    """What a later start must know, so as not to apply a selection or a learning rate again."""

    restored_by: str | None = None  # The last command that restored selectively.
    configured_rates: dict[str, float] = field(default_factory=dict)  # As the step's constructor set them.


def restore_own(
    runner: StepRunner, checkpoint: Checkpoint, where: Place, record: RestoreRecord, options: Options
) -> Restore:
    """The restore with which a run continues. It brings `record` up to date."""
    selection = parse_selection("all")
    if options.restore is not None and options.init_from is None:
        asked = parse_selection(options.restore)
        command = f"{asked} until epochs={options.epochs} steps={options.steps}"
        if command != record.restored_by:
            selection, record.restored_by = asked, command
    rates, sources = fixed_rates(runner.inventory), rate_sources(runner.inventory)
    changed = [name for name, rate in rates.items() if record.configured_rates.get(name, rate) != rate]
    for name in changed:
        is_restored = source_of(sources[name][0], selection) is not None
        if is_restored and not options.allow_changes:
            rates[name] = record.configured_rates[name]
            if not _is_as_saved(sources[name][1], runner.inventory, checkpoint):
                logger.warning(f"'{name}' keeps its saved learning rate. Pass --allow-changes to use the new one.")
    record.configured_rates = rates
    _warn_of_restarted_schedules(sources, selection, runner.training.done)
    return Restore(
        checkpoint,
        runner.inventory,
        selection,
        where=str(where),
        continues_run=True,
        needs_same_parts=str(selection) == "all" and not options.allow_changes,
        new_rates={sources[name][0].name for name in changed if options.allow_changes},
    )


def _is_as_saved(rate: Any, inventory: Inventory, checkpoint: Checkpoint) -> bool:
    """As it is in a model that a notebook has kept from the last start, where a callback has lowered it."""
    keys = (key for key, each in inventory.variables.items() if each is backing(rate) and key in checkpoint.values)
    return any(checkpoint.values[key][0].numpy() == rate.numpy() for key in keys)


def restore_foreign(runner: StepRunner, options: Options) -> AnyRestore | None:
    """The restore that `init_from` asks for, if any."""
    if options.init_from is None:
        if options.restore is not None and str(parse_selection(options.restore)) != "all":
            logger.warning("There is no checkpoint yet, so --restore has nothing to take. See --init-from.")
        return None
    path, selection = place_of(options.init_from), parse_selection(options.restore or "models")
    if path.is_file():
        if not path.name.endswith(SUFFIXES):
            raise StepkitError(
                f"init_from is {path}. Give the folder of a run or a checkpoint, a .keras or a .weights.h5 file."
            )
        return KerasFileRestore(lasting_copy(path), runner.inventory, selection, where=str(path))
    where, checkpoint = find_checkpoint(path)
    first_rates = checkpoint.progress["configured_rates"]
    changed = {
        rate_sources(runner.inventory)[name][0].name
        for name, rate in fixed_rates(runner.inventory).items()
        if first_rates.get(selection.names.get(name, name)) != rate
    }
    return Restore(checkpoint, runner.inventory, selection, where=str(where), continues_run=False, new_rates=changed)


def build_and_restore(
    runner: StepRunner, restore: AnyRestore, python_side: PythonSide, epoch: int, *, epoch_has_begun: bool
) -> set[Owner]:
    """Leaves the step as it was, or would be, after `start_epoch(epoch)`. A failure leaves its variables unchanged."""
    undo = snapshot(runner.inventory)
    try:
        for earlier in sorted(each for each in runner.rebuilt_in if each < epoch):
            runner.start_epoch(earlier)
        if not epoch_has_begun:
            restore.apply()  # start_epoch may read the state, or assign it.
            runner.restore_python_side(python_side)
        replaced = runner.start_epoch(epoch)
        python_side = python_side if epoch_has_begun else runner.python_side()
        runner.restore_python_side(python_side)
        if isinstance(restore, Restore) and epoch > 1 and not epoch_has_begun:
            restore.leave_fresh(replaced)  # They are newer than the checkpoint.
        _build_stage(runner, restore)
        if not restore.is_complete() and not all(python_side.trainable.values()):
            # An optimizer is not built on a frozen model.
            runner.restore_python_side(PythonSide(dict.fromkeys(python_side.trainable, True), {}))
            _build_stage(runner, restore)
        if not restore.is_complete():
            _build_the_rest(runner, restore, epoch)
        runner.restore_python_side(python_side)  # Building may have changed it, or made the layers that it is for.
        return restore.finish()
    except StepkitError:
        undo()
        raise


def python_side_in(checkpoint: Checkpoint) -> PythonSide:
    return PythonSide(from_saved(RunnerState, checkpoint.progress).trainable, checkpoint.state)


def describe(restore: AnyRestore, restored: set[Owner], runner: StepRunner) -> list[str]:
    sentences = [f"Restored from {restore.where}: {listing(names(restored))}."]
    if fresh := names(runner.inventory.owners - restored):
        sentences.append(f"Starting fresh: {listing(fresh)}.")
    return sentences


def _warn_of_restarted_schedules(sources: dict[str, tuple[Owner, Any]], selection: Selection, iteration: int) -> None:
    for name, (owner, rate) in sources.items():
        if iteration and isinstance(rate, LearningRateSchedule) and source_of(owner, selection) is None:
            logger.warning(
                f"'{name}' starts fresh, so its learning-rate schedule restarts at 0 while the run is at step "
                f"{iteration:,}. To keep its place, add {owner.name} to --restore."
            )


def _build_stage(runner: StepRunner, restore: AnyRestore) -> None:
    if restore.apply():
        runner.forget()
    runner.build(thoroughly=True)
    if restore.apply():
        runner.forget()


def _build_the_rest(runner: StepRunner, restore: AnyRestore, epoch: int) -> None:
    """Makes what only `samples` or an earlier epoch uses, such as the optimizer of a first stage."""
    if runner.record.samples is not None:
        runner.samples()
        restore.apply()
    if runner.record.start_epoch is None or restore.is_complete():
        return
    for earlier in [*range(epoch - 1, 0, -1), epoch]:
        if earlier == epoch or not restore.is_complete():
            undo = snapshot(runner.inventory)
            runner.start_epoch(earlier)
            undo()
            _build_stage(runner, restore)
