"""From a job to a step that is built, restored and ready for its next batch."""

import time
from dataclasses import dataclass
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.base.options import Options
from stepkit.base.typed.silence import parse_silence
from stepkit.data.stream import Position, Stream
from stepkit.driver.fitting.settling import settle_micro_batches
from stepkit.driver.job import Job
from stepkit.driver.multi_worker import checkpoint_from_chief
from stepkit.driver.progress import Progress, as_saved, from_saved, planned_steps
from stepkit.driver.saving.python_state import stateful_parts, write_states
from stepkit.driver.startup.building import BuildSettings, build_step
from stepkit.driver.startup.changes import announce_changes, metadata_of, refuse_changes
from stepkit.driver.startup.misfits import fitting_its_run, later_code
from stepkit.driver.startup.open_data import Data
from stepkit.driver.startup.planning import Settled, kept_plan, settle_plan
from stepkit.driver.startup.restoring import (
    AnyRestore,
    RestoreRecord,
    build_and_restore,
    describe,
    python_side_in,
    restore_foreign,
    restore_own,
)
from stepkit.driver.startup.same_job import require_same_job
from stepkit.driver.step_runner import PythonSide, RunnerState, StepRunner
from stepkit.mistakes.lookout import Lookout
from stepkit.optimize.learning_rates import fixed_rates
from stepkit.plans.tracing.task import Setup
from stepkit.step.logs.metrics import Captions
from stepkit.step.record import StepRecord
from stepkit.step.state.inventory import Inventory
from stepkit.store.manager import read_whole
from stepkit.store.results.captions import Spans, continued


@dataclass(frozen=True)
class Start:
    runner: StepRunner
    progress: Progress
    startup_state: dict[str, Any]  # For each checkpoint.
    metadata: dict[str, Any]  # For run.json.
    restored: list[str]  # What was restored and what was not, in sentences.
    settled: Settled
    build_seconds: float
    why_these_threads: str | None = None


def start(job: Job) -> Start:
    options, storage = job.options, job.storage
    metadata = metadata_of(job)
    require_same_job(job.coordinator, metadata, job.strategy.num_replicas_in_sync)
    found = checkpoint_from_chief(job.coordinator, storage.last_checkpoint() if storage else None)
    saved = {} if found is None else found[1].progress
    progress, state = from_saved(Progress, saved), from_saved(RunnerState, saved)
    metadata["plan"] = plan = kept_plan(job, progress, state.plan)
    if storage and found:
        refuse_changes(storage.folder.metadata, metadata, storage.path, allowed=options.allow_changes)

    data = Data(job, progress, Position(**state.position), found[1].state if found else {})
    settings = _build_settings(
        options, metadata, data.training, from_saved(BuildSettings, saved) if progress.iteration else None
    )
    began = time.perf_counter()
    # Loading a pretrained model takes twice its size, so the checkpoint leaves memory meanwhile.
    where, found = (found[0], None) if found and job.coordinator.size == 1 else (None, found)
    record = build_step(job.parts.make_step, job.strategy, settings, plan)
    found = (where, read_whole(where)) if where else found
    runner = StepRunner(_setup(job, record, progress, settings), plan, data.training, data.evaluation)
    runner.set_state(state, progress.iteration)

    restores = from_saved(RestoreRecord, saved) if found else RestoreRecord(None, fixed_rates(runner.inventory))
    restore = restore_own(runner, found[1], found[0], restores, options) if found else restore_foreign(runner, options)
    write_states(stateful_parts(job.parts), found[1].state if found else {})
    data.catch_up()
    job.parts.listener.on_run_start(runner, options)
    restored = _enter_epoch(job, runner, progress, restore, python_side_in(found[1]) if found else PythonSide({}, {}))
    if storage and found:  # Only now, since the step may not fit its checkpoint.
        announce_changes(storage.folder.metadata, metadata)
    metadata["captions"] = _captions(job, record, progress)
    data.place_the_rest(runner)
    if not progress.is_over(options) and (pieces := settle_micro_batches(runner.training)):
        metadata["micro_batches"] = pieces
    why = settle_plan(job, runner, progress)
    metadata["plan"] = runner.training.name
    return Start(runner, progress, as_saved(settings, restores), metadata, restored, why, time.perf_counter() - began)


def _captions(job: Job, record: StepRecord, progress: Progress) -> Spans:
    before = job.storage.folder.metadata.get("captions", {}) if job.storage else {}
    texts = Captions(record.step, record.members("metrics")).texts
    return job.coordinator.from_chief("the captions", continued(before, texts, progress.epochs))


def _build_settings(
    options: Options, metadata: dict[str, Any], data: Stream, before: BuildSettings | None
) -> BuildSettings:
    planned = planned_steps(options, options.steps_per_epoch or data.length)
    total = None if planned is None else max(1, planned)  # Schedules refuse a length of 0.
    return BuildSettings(
        total_steps=total if before is None else before.total_steps,
        seed=options.seed,
        config=metadata["config"],
        precision=metadata["precision"],
        recipe_sha256=metadata["recipe"] and metadata["recipe"]["sha256"],
        raw_random="seeded" if before is None else before.raw_random,
        rewrites=before is None or before.rewrites,
    )


def _setup(job: Job, record: StepRecord, progress: Progress, settings: BuildSettings) -> Setup:
    options, strategy = job.options, job.strategy
    if not record.counts_itself:
        record.iteration.assign(progress.iteration)  # The recipe may hand over a step that has trained before.
    inventory = Inventory(record)
    for key, variable in inventory.variables.items():
        if key.owner.kind == "optimizers" and not strategy.extended.variable_created_in_scope(variable):
            raise StepkitError(
                f"The optimizer '{key.owner.name}' was made for other devices than this run's. Create models and "
                "optimizers inside the recipe's step, which stepkit calls in the strategy's scope."
            )
    if record.evaluate is not None and not record.is_compiled_model and job.parts.make_eval_data is None:
        logger.info(f"Nothing is validated: {record.name} has an evaluate method, but the recipe has no eval_data.")
    return Setup(
        inventory,
        strategy,
        options.seed,
        syncs_batch_norm=options.batch_norm == "synced",
        is_saved=job.is_saved,
        coordinator=job.coordinator,
        rewrites=settings.rewrites,
        fused_kernels=options.fused_kernels,
        seeds_raw_ops=settings.raw_random == "seeded",
        lookout=Lookout(inventory, parse_silence(options.silence), later_code(job)),
    )


def _enter_epoch(
    job: Job, runner: StepRunner, progress: Progress, restore: AnyRestore | None, python_side: PythonSide
) -> list[str]:
    # A run with nothing left to do stays in its last epoch.
    stays = progress.is_over(job.options) and progress.epochs > 0 and not progress.epoch_steps
    epoch = progress.epochs + (not stays)
    if restore is None:
        runner.start_epoch(epoch)
        runner.build()
        return []
    has_begun = stays or progress.epoch_steps > 0
    with fitting_its_run(job, runner, restore, epoch_has_begun=has_begun):
        restored = build_and_restore(runner, restore, python_side, epoch, epoch_has_begun=has_begun)
    return describe(restore, restored, runner)
