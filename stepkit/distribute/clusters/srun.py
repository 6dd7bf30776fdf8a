"""Decides whether the tasks of `srun` are the workers of one run, or each has a run of its own."""

import atexit
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from stepkit.base.errors import RunFailed
from stepkit.base.log import logger
from stepkit.distribute.clusters import roll
from stepkit.distribute.clusters.slurm import MODE, Task, read_mode, read_task

_POLL_SECONDS = 0.2
_SILENCE_SECONDS = 60.0  # The other tasks may run something else, or have ended.


@dataclass(frozen=True)
class Membership:
    addresses: list[str]
    index: int
    gpu_share: tuple[int, int]  # This task's place among those that see the same GPUs, and their number.


_settled: dict[Task, Membership | None] = {}  # The other tasks answer once, and a process joins a cluster once.
_kept_ports: list[socket.socket] = []


def find_workers(name_job: Callable[[], str | None], seconds: float) -> Membership | None:
    """None if this process trains by itself. `name_job` gives equal names in tasks that train the same run."""
    if (mode := read_mode(os.environ)) == "apart" or (task := read_task(os.environ)) is None:
        return None
    if task not in _settled:
        job = mode if mode == "together" else name_job()
        if job is None and task.rank == 0:
            logger.warning(
                f"Each of srun's {task.count} tasks trains by itself. To train one run, give all the same Recipe and "
                f"run_dir, or set {MODE}=together. To keep them apart without this warning, set {MODE}=apart."
            )
        _settled[task] = None if job is None else _call_roll(task, job, seconds, is_certain=mode == "together")
    return _settled[task]


def share_of(gpus: list[int], place: int, sharers: int) -> list[int]:
    """Equal shares, since all workers need as many replicas. With too few GPUs, tasks take turns on them."""
    size = max(1, len(gpus) // sharers)
    return [gpus[(place * size + each) % len(gpus)] for each in range(size)]


def _call_roll(task: Task, job: str, seconds: float, *, is_certain: bool) -> Membership | None:
    keeper = roll.keep_roll(task) if task.host == task.first_host and task.is_first_on_host else None
    until = time.monotonic() + min(seconds, _SILENCE_SECONDS)
    found = _wait_for_others(task, job, seconds, is_certain=is_certain)
    if keeper is not None:  # After a short run, some tasks may have yet to hear the answer.
        atexit.register(lambda: keeper.join(max(until - time.monotonic(), 10 * _POLL_SECONDS)))
    return found


def _wait_for_others(task: Task, job: str, seconds: float, *, is_certain: bool) -> Membership | None:
    _kept_ports.append(kept := roll.bound_socket(0))
    own = roll.Entry(task.rank, job, task.host, kept.getsockname()[1], task.gpus)
    began, silence = time.monotonic(), min(seconds, _SILENCE_SECONDS)
    while True:
        try:
            answer = roll.sign_in(task, own)
        except OSError as error:
            ports = ", ".join(map(str, roll.ports_of(task.step)))
            lack = f"the first task on {task.first_host} answers at none of the ports {ports} ({error})"
        else:
            if answer.jobs_differ and job == "together":
                raise RunFailed(f"{MODE} is together in some tasks of srun, and not in others. Set it alike in all.")
            if answer.jobs_differ:
                return None
            if not answer.absent:
                return _membership(own, answer.entries)
            is_certain |= len(answer.absent) < task.count - 1
            lack = f"nothing was heard from task {', '.join(map(str, answer.absent))}"
        if time.monotonic() - began > (seconds if is_certain else silence):
            break
        time.sleep(_POLL_SECONDS)
    if is_certain:
        raise RunFailed(
            f"The workers of srun did not all connect: {lack}. Start the same command in each task within "
            f"peer_timeout ({seconds:g} s), and check that the nodes can reach each other by name."
        )
    with suppress(OSError):  # So that one that comes later does not count on this task.
        roll.sign_in(task, own._replace(job=f"task {task.rank} alone"))
    logger.warning(
        f"Task {task.rank} of srun's {task.count} trains by itself, since in {silence:g} s {lack}. Set "
        f"{MODE}=together to wait for all, or {MODE}=apart to wait for none."
    )
    return None


def _membership(own: roll.Entry, entries: list[roll.Entry]) -> Membership:
    sharers = [each.rank for each in entries if (each.host, each.gpus) == (own.host, own.gpus)]
    addresses = [f"{each.host}:{each.port}" for each in entries]
    return Membership(addresses, own.rank, (sharers.index(own.rank), len(sharers)))
