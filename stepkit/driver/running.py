"""Opens all that a job holds, and runs it from its start to its ending."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import tensorflow as tf

from stepkit.base.log import logger
from stepkit.base.options import Options
from stepkit.base.recipe import Parts
from stepkit.base.typed.spans import parse_duration
from stepkit.compat.advice import explaining_tensorflow
from stepkit.compat.numerics import computing_with
from stepkit.compat.self_test import require_working_patches
from stepkit.distribute import devices
from stepkit.distribute.clusters.cluster import Cluster, find_cluster
from stepkit.distribute.clusters.workers import Workers
from stepkit.distribute.coordinator import Coordinator
from stepkit.driver.interrupts import Interrupts
from stepkit.driver.job import Job
from stepkit.driver.loop import Loop
from stepkit.driver.multi_worker import await_uploads
from stepkit.driver.saving.storage import open_storage
from stepkit.driver.startup.changes import recorded_threads
from stepkit.driver.startup.introducing import change_of_id, introduce
from stepkit.driver.startup.same_job import name_job
from stepkit.driver.startup.start import Start
from stepkit.report.reporter import reporting
from stepkit.report.run import Run, Status
from stepkit.store.metadata import glance_at_metadata
from stepkit.store.places.file_systems import StoreError

ChooseThreads = Callable[[Callable[[], bool]], int | None]  # It is handed a test for a signal.


@contextmanager
def open_job(
    parts: Parts,
    options: Options,
    *,
    keep_is_given: bool = False,
    verbose: int = 1,
    threads: ChooseThreads = lambda _: None,
) -> Iterator[Job]:
    interrupts = Interrupts(parse_duration("max_time", options.max_time))
    patience = parse_duration("peer_timeout", options.peer_timeout) or 0
    cluster = find_cluster(options.devices, lambda: name_job(parts, options), patience)
    is_chief = cluster is None or cluster.index == 0
    with (
        interrupts.listening(),
        computing_with(options.precision, deterministic=options.deterministic),
        reporting(parts.loggers, debugging=options.plan == "eager", is_chief=is_chief, verbose=verbose) as reporter,
    ):
        strategy, coordinator = _start_devices(
            options, cluster, patience, lambda: threads(lambda: bool(interrupts.signalled))
        )
        interrupts.coordinator = coordinator
        with (
            coordinator.working(),
            open_storage(options, keep_is_given=keep_is_given) if is_chief else nullcontext() as storage,
            reporter.logging_failure(),
            coordinator.explaining(),
            explaining_tensorflow(),
            ExitStack() as at_its_end,
        ):
            require_working_patches()
            yield Job(parts, options, strategy, coordinator, storage, reporter, interrupts, at_its_end)


def _start_devices(
    options: Options, cluster: Cluster | None, patience: float, choose_threads: Callable[[], int | None]
) -> tuple[tf.distribute.Strategy, Coordinator]:
    recorded = {}
    # A worker needs no keys, and the chief meets the fault again once it can tell the others.
    with nullcontext() if cluster is None else suppress(StoreError):
        recorded = {} if options.fresh else glance_at_metadata(options.run_dir)
    usual_threads = recorded_threads(recorded, cluster.index if cluster else 0)
    if cluster is None and usual_threads is None and options.threads is None:
        usual_threads = choose_threads()
    strategy = devices.start(options.devices, options.threads, usual_threads, cluster, patience)
    return strategy, Coordinator() if cluster is None else Workers(cluster, strategy, patience)


def run_job(job: Job, started: Start) -> Run:
    lacks_its_ending = _begin(job, started)
    loop = _open_loop(job, started, lacks_its_ending=lacks_its_ending)
    has_work = lacks_its_ending or not loop.progress.is_over(job.options)
    job.interrupts.has_work_to_save = True
    request = (job.interrupts.signal() or loop.run()) if has_work else None
    if not has_work and job.options.init_from is not None and not loop.progress.iteration:
        loop.checkpointer.save()  # So that the run holds what it was started from.
    if request is None:
        loop.runner.training.task.lookout.end()
    status: Status = "finished" if loop.progress.stop_reason is None else "stopped"
    status = request.status if request else status
    _end(job, status)
    await_uploads(job.coordinator, job.storage.folder if job.storage else None)  # Before anything says it is saved.
    loop.progress_logger.ending(request, trained=has_work)
    if request is None:
        job.parts.listener.on_run_end()
    return Run(loop.runner.record.step, job.address, status, loop.history)


def _begin(job: Job, started: Start) -> bool:
    """Takes the folder, and says whether the run has all its steps but lacks their evaluation."""
    progress, lacks_its_ending = started.progress, False
    new_id = change_of_id(job, started, job.storage.folder.metadata) if job.storage else {}
    if job.storage is not None and progress.iteration and progress.is_over(job.options):
        # A start with nothing to train only looks at the run, so its conditions are not those of the run.
        lacks_its_ending = job.storage.reopen_for_its_ending(progress, job.options)
        if new_id:
            job.storage.folder.note(**new_id)
    elif job.storage is not None:
        job.storage.begin(started.metadata | new_id, job.parts.source, job.options)
    return job.coordinator.from_chief("the ending", lacks_its_ending)


def _end(job: Job, status: Status) -> None:
    job.reporter.audience.status = status
    if job.storage is None:
        return
    job.storage.end(status, reached_its_total=0 not in (job.options.epochs, job.options.steps))
    if (recorded := job.storage.folder.metadata["status"]) != "running":  # A start with nothing to train keeps it.
        job.reporter.audience.status = recorded
    if job.storage.folder.has_moved:
        logger.warning(job.storage.whereabouts())


def _open_loop(job: Job, started: Start, *, lacks_its_ending: bool) -> Loop:
    progress, history = started.progress, []
    if job.storage is not None:
        history = job.storage.history_through(progress.epochs)
        job.storage.saver.prepare(started.runner.inventory)
    history = job.coordinator.from_chief("the history", history)
    # A run that awaits an evaluation has not reported its last step.
    kept_through = progress.iteration - (progress.epoch_is_trained or lacks_its_ending)
    job.reporter.begin_records(job.storage.folder if job.storage else None, kept_through)
    job.reporter.show_earlier(history, kept_through)
    loop = Loop(job, started.runner, progress, history, started.startup_state, started.metadata["captions"])
    loop.progress_logger.summary(started.metadata, started.settled.why, started.why_these_threads, job.address)
    for sentence in started.restored:
        logger.info(sentence)
    if progress.iteration and not progress.is_over(job.options):
        logger.info(f"Resuming at step {progress.iteration:,}, in epoch {progress.epochs + 1}.")
    introduce(job, started, history, kept_through)
    return loop
