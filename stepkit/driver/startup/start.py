"""From a job to a step that is built, restored and ready for its next batch."""

import time
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.base.recipe import Recipe, make_part
from stepkit.data.leaks import warn_of_leaky_split
from stepkit.data.stream import Stream
from stepkit.distribute.replicas import local_replicas
from stepkit.driver.job import Job
from stepkit.driver.multi_worker import checkpoint_from_chief
from stepkit.driver.progress import Progress, planned_steps
from stepkit.driver.startup.changes import metadata_of, review_changes
from stepkit.driver.startup.planning import kept_plan, settle_plan
from stepkit.driver.startup.replay import replay, replay_evaluations
from stepkit.driver.startup.restoring import AnyRestore, build_and_restore, describe, restore_foreign, restore_own
from stepkit.driver.startup.same_job import require_same_data, require_same_job
from stepkit.driver.step_runner import StepRunner
from stepkit.plans.task import Setup
from stepkit.step.origin import Origin, note_origin
from stepkit.step.randomness import make_rng
from stepkit.step.record import StepRecord, record_of
from stepkit.step.state.inventory import Inventory
from stepkit.step.train_step import BuildContext, building_with


@dataclass(frozen=True)
class Start:
    runner: StepRunner
    progress: Progress
    metadata: dict[str, Any]  # For run.json.
    restored: list[str]  # What was restored and what was not, in sentences.
    why_this_plan: str | None
    build_seconds: float


def start(job: Job) -> Start:
    options, storage = job.options, job.storage
    metadata = metadata_of(job)
    require_same_job(job.coordinator, metadata, job.strategy.num_replicas_in_sync)
    saved = checkpoint_from_chief(job.coordinator, storage.last_checkpoint() if storage else None)
    progress = Progress() if saved is None else Progress.from_json(saved[1].progress)
    metadata["plan"] = progress.plan = kept_plan(job, progress)
    if storage and saved:
        review_changes(storage.folder.metadata, metadata, storage.path, allowed=options.allow_changes)
    progress.seed, progress.config = options.seed, metadata["config"]
    progress.precision = metadata["precision"]
    progress.recipe_sha256 = metadata["recipe"] and metadata["recipe"]["sha256"]

    data, eval_data = _open_data(job, progress)
    if not progress.iteration:
        planned = planned_steps(options, options.steps_per_epoch or data.current.length)
        progress.total_steps = None if planned is None else max(1, planned)  # Schedules refuse a length of 0.
    began = time.perf_counter()
    runner = StepRunner(_build_step(job, progress), progress.plan, data, eval_data)
    runner.resume_from(progress)

    restore: AnyRestore | None
    if saved is None:
        progress.configured_rates = runner.fixed_rates()
        restore = restore_foreign(runner, options)
    else:
        restore = restore_own(runner, saved[1], saved[0], progress, options)
    restored = _enter_epoch(job, runner, progress, restore)
    why = settle_plan(job, runner, progress)
    metadata["plan"] = progress.plan = runner.training.name
    return Start(runner, progress, metadata, restored, why, time.perf_counter() - began)


def seeded_part(recipe: Recipe, name: str, seed: int) -> Any:
    keras.utils.set_random_seed(seed)
    return make_part(recipe, name)


def build_step(recipe: Recipe, strategy: tf.distribute.Strategy, progress: Progress) -> StepRecord:
    """Alike for training and for `load`, since what `__init__` draws may be in no variable."""
    with building_with(BuildContext(progress.total_steps, make_rng(strategy, progress.seed))), strategy.scope():
        record = record_of(seeded_part(recipe, "step", progress.seed))
    note_origin(record.step, Origin(progress.seed, progress.precision, progress.plan == "eager"))
    return record


def _open_data(job: Job, progress: Progress) -> tuple[Stream, Stream | None]:
    options, replica_range, eval_data = job.options, local_replicas(job.strategy), None
    data = Stream(seeded_part(job.recipe, "data", options.seed), options.seed, replica_range, for_training=True)
    require_same_data(job.coordinator, data)
    if progress.iteration and not progress.is_over(options):
        replay(job, data, progress)
    if options.steps_per_epoch is None and options.steps is None and options.epochs != 0:
        data.require_an_end("Set steps_per_epoch, or steps for the whole run.")
    if job.recipe.eval_data is not None:
        eval_data = Stream(
            seeded_part(job.recipe, "eval_data", options.seed), options.seed, replica_range, for_training=False
        )
        require_same_data(job.coordinator, eval_data)
        warn_of_leaky_split(data, eval_data)
        if options.eval_steps is None:
            eval_data.require_an_end("Set eval_steps to the number of batches to evaluate.")
        if not progress.is_over(options):
            replay_evaluations(job, eval_data, progress)
    return data, eval_data


def _build_step(job: Job, progress: Progress) -> Setup:
    options, strategy = job.options, job.strategy
    record = build_step(job.recipe, strategy, progress)
    if not record.counts_itself:
        record.iteration.assign(progress.iteration)  # The recipe may hand over a step that has trained before.
    inventory = Inventory(record)
    for key, variable in inventory.variables.items():
        if key.owner.kind == "optimizers" and not strategy.extended.variable_created_in_scope(variable):
            raise StepkitError(
                f"The optimizer '{key.owner.name}' was made for other devices than this run's. Create models and "
                "optimizers inside the recipe's step, which stepkit calls in the strategy's scope."
            )
    if record.evaluate is not None and job.recipe.eval_data is None:
        logger.info(f"Nothing is validated: {record.name} has an evaluate method, but the recipe has no eval_data.")
    is_synced = options.batch_norm == "synced"
    return Setup(inventory, strategy, options.seed, is_synced, job.is_saved, job.coordinator, options.fused_kernels)


def _enter_epoch(job: Job, runner: StepRunner, progress: Progress, restore: AnyRestore | None) -> list[str]:
    # A run with nothing left to do stays in its last epoch.
    stays = progress.is_over(job.options) and progress.epochs > 0 and not progress.epoch_steps
    epoch = progress.epochs + (not stays)
    if restore is None:
        runner.start_epoch(epoch)
        runner.build()
        return []
    restored = build_and_restore(runner, restore, epoch, epoch_has_begun=stays or progress.epoch_steps > 0)
    return describe(restore, restored, runner)
