"""Checks that the workers of a cluster were given the same job. Otherwise they would hang, or learn something else."""

import hashlib
import json
import os
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.base.options import Options
from stepkit.base.recipe import Parts
from stepkit.base.urls import is_url
from stepkit.data.batches import fingerprint
from stepkit.data.stream import Stream
from stepkit.distribute.coordinator import Coordinator
from stepkit.store.config import as_json, differences

_OWN_OPTIONS = (
    "run_dir", "init_from", "devices", "threads", "keep", "max_time", "peer_timeout", "fresh", "silence", "log",
)  # fmt: skip


def name_job(parts: Parts, options: Options) -> str | None:
    """Equal in processes that train the same run. With no folder there is no telling: their code may differ unseen.

    The folder alone would not do, since its path may lead to another disk on each machine.
    """
    if options.run_dir is None:
        return None
    folder = str(options.run_dir)
    if not is_url(folder):
        folder = os.path.realpath(os.path.expanduser(folder))  # noqa: PTH111
    shared = {name: value for name, value in vars(options).items() if name not in _OWN_OPTIONS}
    job = [folder, parts.source and parts.source.name, as_json(shared), as_json(parts.config)]
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()


def require_same_job(coordinator: Coordinator, metadata: dict[str, Any], replicas: int) -> None:
    options = {name: value for name, value in metadata["options"].items() if name not in _OWN_OPTIONS}
    options |= {f"whether {name} is set": metadata["options"][name] is not None for name in ("run_dir", "init_from")}
    chief, *others = coordinator.gather(
        "the job", [{**options, "the number of replicas": replicas}, metadata["config"]]
    )
    for index, (its_options, its_config) in enumerate(others, 1):
        if unlike := _unlike(chief[0], its_options, index):
            raise StepkitError(f"The workers differ: {unlike}. Start the same command on all, with as many devices.")
        if unlike := _unlike(chief[1], its_config, index):
            logger.warning(f"The workers differ in their config: {unlike}. The run records only the chief's.")


def require_same_data(coordinator: Coordinator, stream: Stream) -> None:
    if coordinator.size == 1:
        return
    current = stream.current
    mark = None if current.holds_own_rows else fingerprint(current.peek())
    lengths, marks = zip(*coordinator.gather("the data", [current.length, mark]), strict=True)
    fix = "Give all the same global batches, seeded and not sharded: each takes its own rows. See stepkit.OwnRows."
    if len(set(lengths)) > 1:
        raise StepkitError(f"{stream.name} has another number of batches on each worker: {list(lengths)}. {fix}")
    if len(set(marks)) > 1:
        logger.warning(f"{stream.name} differs between workers, so examples may be missed or repeated. {fix}")


def _unlike(chief: Any, other: Any, index: int) -> str:
    return "; ".join(differences(chief, other, wording=f"is {{}} on the chief and {{}} on worker {index}"))
