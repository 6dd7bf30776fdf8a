"""What `run.json` records of a start, and what a later start makes of the differences."""

import dataclasses
import hashlib
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.base.urls import is_url, without_secrets
from stepkit.compat.numerics import precision
from stepkit.distribute import devices
from stepkit.driver.job import Job
from stepkit.store.config import as_json, differences
from stepkit.store.places.place import Place

_DEFINING_OPTIONS = ("seed", "steps_per_epoch")
_CONDITIONS = ("devices", "plan", "threads", "batch_norm", "precision", "deterministic", "fused_kernels", "versions")


def metadata_of(job: Job) -> dict[str, Any]:
    options, strategy, source = job.options, job.strategy, job.parts.source
    device_names = devices.describe(strategy)
    given = options if isinstance(options.devices, str) else dataclasses.replace(options, devices=device_names)
    threads = job.coordinator.gather("threads", devices.thread_count())
    return {
        "config": as_json(job.parts.config),
        "options": {
            name: without_secrets(str(each)) if is_url(each) else each for name, each in as_json(given).items()
        },
        "devices": device_names,
        "plan": options.plan,
        "threads": threads if len(set(threads)) > 1 else threads[0],
        "batch_norm": options.batch_norm if strategy.num_replicas_in_sync > 1 else "synced",
        "precision": precision(),
        "deterministic": options.deterministic,
        "fused_kernels": options.fused_kernels,
        "versions": versions(),
        "recipe": source and {"path": str(source.resolve()), "sha256": source_digest(source)},
    }


def versions() -> dict[str, str]:
    return {
        "stepkit": version("stepkit"),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "numpy": np.__version__,
        "python": ".".join(platform.python_version_tuple()[:2]),
    }


def recorded_threads(metadata: dict[str, Any], worker: int) -> int | None:
    threads = metadata.get("threads")
    return dict(enumerate(threads)).get(worker) if isinstance(threads, list) else threads


def source_digest(source: Path) -> str:
    return hashlib.sha256(b"\n".join(source.read_bytes().splitlines())).hexdigest()


def refuse_changes(before: dict[str, Any], now: dict[str, Any], run_dir: Place, *, allowed: bool) -> None:
    if not allowed and (changed := _defining_changes(before, now)):
        raise StepkitError(
            f"{run_dir} was started with another config: {'; '.join(changed)}. Pass --allow-changes to continue "
            "it so, --fresh to start over, or another --run-dir. A new run can take its weights with --init-from."
        )


def announce_changes(before: dict[str, Any], now: dict[str, Any]) -> None:
    """Once it is sure that the run continues."""
    if changed := _defining_changes(before, now):
        logger.info(f"Continuing with changes: {'; '.join(changed)}.")
    recorded = (name for name in _CONDITIONS if name in before)
    if shifted := [each for name in recorded for each in differences(before[name], now[name], name)]:
        logger.warning(
            f"This run continues, but not exactly as an unbroken one would: {'; '.join(shifted)}. "
            "For the same bits, keep those as they were."
        )
    if before["recipe"] and now["recipe"] and before["recipe"]["sha256"] != now["recipe"]["sha256"]:
        logger.warning(
            f"The source of the recipe {now['recipe']['path']} has changed since this run last started. "
            "It continues with the new code; pass --fresh to start over instead."
        )


def begins_alike(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether two starts from step 0 train the same run. With no checkpoint to lose, no change is refused."""
    origins = [
        (each["options"].get("init_from"), each["recipe"] and each["recipe"]["sha256"]) for each in (before, now)
    ]
    return origins[0] == origins[1] and not _defining_changes(before, now)


def _defining_changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    old, new = before["config"], now["config"]
    if isinstance(old, dict) and isinstance(new, dict):
        # A field that the recipe has gained since, and that is None, is as unset as it was then.
        old = {name: None for name, value in new.items() if value is None} | old
    changed = list(differences(old, new))
    for name in _DEFINING_OPTIONS:
        changed += differences(before["options"][name], now["options"][name], name)
    return changed
