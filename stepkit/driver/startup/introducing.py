"""Tells the writers among a run's loggers which run it is."""

import copy
import functools
import os
import uuid
from pathlib import Path
from typing import Any

from stepkit.base.epoch import Row
from stepkit.base.urls import without_secrets
from stepkit.driver.job import Job
from stepkit.driver.startup.changes import begins_alike
from stepkit.driver.startup.start import Start
from stepkit.report.loggers.writer import RunInfo

_SETTLED = ("devices", "plan", "threads", "precision")


def change_of_id(job: Job, started: Start, before: dict[str, Any]) -> dict[str, str | None]:
    """For `run.json`, since a run may be killed before its first checkpoint. It has an id once a writer needs one."""
    old = before.get("id")
    is_kept = old is not None and (started.progress.iteration or begins_alike(before, started.metadata))
    new = old if is_kept else uuid.uuid4().hex if job.reporter.audience.writers else None
    return {} if new == old else {"id": new}


def introduce(job: Job, started: Start, history: list[Row], kept_through: int) -> None:
    if not job.reporter.audience.writers:
        return
    # What the folder records, which a start with nothing to train leaves as it was.
    metadata = copy.deepcopy(job.storage.folder.metadata if job.storage else started.metadata)
    records = job.reporter.records
    run = RunInfo(
        id=metadata.get("id") or uuid.uuid4().hex,
        name=_name_of(job.address) or started.runner.record.name,
        dir=job.address,
        config=metadata["config"],
        options=metadata["options"] | {name: metadata[name] for name in _SETTLED if name in metadata},
        iteration=started.progress.iteration,
        earlier=functools.partial(records.earlier, list(history), kept_through) if records else lambda: iter(()),
    )
    job.reporter.audience.start(run)


def _name_of(address: Path | str | None) -> str:
    if isinstance(address, Path):
        return Path(os.path.abspath(address)).name  # noqa: PTH100
    return without_secrets(address or "").partition("?")[0].rstrip("/").rpartition("/")[2]
