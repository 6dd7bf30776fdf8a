"""What SLURM's variables say of the step that `srun` started, and of this task in it."""

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from stepkit.base.errors import StepkitError, shown

MODE = "STEPKIT_SRUN"
_MOST_TASKS = 100_000
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # From here on are the batch script, the shell of salloc, and a login.
_NAME = r"(?:[\w.-]|\[\d{1,18}(?:-\d{1,18})?(?:,\d{1,18}(?:-\d{1,18})?)*\])+"


@dataclass(frozen=True)
class Task:
    step: str  # The same in all its tasks, and in no other step, job or restart of a job.
    rank: int
    count: int
    host: str
    first_host: str
    is_first_on_host: bool
    gpus: str  # Equal for the tasks of a host that see the same ones.


def read_mode(environment: Mapping[str, str]) -> str:
    mode = environment.get(MODE, "").strip().lower() or "auto"
    if mode not in ("auto", "together", "apart"):
        raise StepkitError(
            f"{MODE} is {shown(environment[MODE])}. Give together (all tasks of srun train one run), apart (each "
            "trains its own) or auto."
        )
    return mode


def read_task(environment: Mapping[str, str]) -> Task | None:
    """None unless `srun` started several. A batch script has SLURM_NTASKS too, so only the step's variables count."""
    given = _Variables({name: value.strip() for name, value in environment.items() if value.strip()})
    if not given.has("SLURM_STEP_NUM_TASKS") and not given.has("SLURM_STEP_NODELIST"):
        return None
    step = given.number("SLURM_STEP_ID", given.number("SLURM_STEPID", 0))
    if step >= _FIRST_SPECIAL_STEP or given.text("SLURM_STEP_NUM_TASKS", "") == "1":
        return None
    if _is_in_a_shell(given) or _is_in_a_batch_script(given):
        return None
    hosts, counts = _layout(given)
    count = given.number("SLURM_STEP_NUM_TASKS", sum(counts))
    if count != sum(counts):
        given.refuse("SLURM_STEP_NUM_TASKS", f"but SLURM_STEP_TASKS_PER_NODE adds up to {sum(counts)}")
    if count == 1:
        return None
    if (rank := given.number("SLURM_PROCID")) >= count:
        given.refuse("SLURM_PROCID", f"but the step has {count} tasks")
    host, place = _place(given, rank, hosts, counts)
    job = given.text("SLURM_JOB_ID", given.text("SLURM_JOBID", ""))
    name = f"{job}.{step}.{given.text('SLURM_RESTART_COUNT', '0')}"
    # Confined to its own GPUs, each task numbers them from 0. SLURM_STEP_GPUS has the host's numbers.
    gpus = "/".join(given.text(each, "") for each in ("SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES"))
    return Task(name, rank, count, host, hosts[0], place == 0, gpus)


def expand_hosts(text: str) -> list[str]:
    """`rack[1-2]n[08-10,15],login` as `scontrol show hostnames` lists it. Raises ValueError."""
    if re.sub(_NAME, "", text).replace(",", "").strip():
        raise ValueError(text)
    names = (map("".join, itertools.product(*_choices(each))) for each in re.findall(_NAME, text))
    hosts = list(itertools.islice(itertools.chain.from_iterable(names), _MOST_TASKS + 1))
    if not 0 < len(hosts) <= _MOST_TASKS:
        raise ValueError(text)
    return hosts


def expand_counts(text: str) -> list[int]:
    """`2(x3),1` as [2, 2, 2, 1]. Raises ValueError."""
    counts: list[int] = []
    for each in text.split(","):
        if not (match := re.fullmatch(r"([1-9]\d{0,4})(?:\(x([1-9]\d{0,4})\))?", each.strip())):
            raise ValueError(text)
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


@dataclass(frozen=True)
class _Variables:
    values: Mapping[str, str]

    def has(self, name: str) -> bool:
        return name in self.values

    def text(self, name: str, default: str | None = None) -> str:
        if (value := self.values.get(name, default)) is None:
            self.refuse(name, "though other variables of a step are")
        return value

    def number(self, name: str, default: int | None = None) -> int:
        if not re.fullmatch(r"\d{1,20}", text := self.text(name, None if default is None else str(default))):
            self.refuse(name, "which is no whole number of 0 or more")
        return int(text)

    def refuse(self, name: str, why: str) -> NoReturn:
        raise StepkitError(
            f"{name} is {shown(self.values[name]) if self.has(name) else 'not set'}, {why}. Leave SLURM's variables "
            f"as srun sets them, name the workers in TF_CONFIG, or set {MODE}=apart for each task to train by itself."
        )


def _is_in_a_shell(given: _Variables) -> bool:
    """Under `srun --pty bash`, what is typed runs in one task only."""
    return given.has("SLURM_PTY_PORT") and given.text("SLURM_TASK_PID", "") != str(os.getpid())


def _is_in_a_batch_script(given: _Variables) -> bool:
    """One that a task has submitted inherits that task's variables. Its parent is named `slurmstepd: [7.batch]`."""
    try:
        status = Path(f"/proc/{given.number('SLURM_TASK_PID', 0)}/stat").read_bytes()
        return b".batch]" in Path(f"/proc/{int(status.rpartition(b')')[2].split()[1])}/cmdline").read_bytes()
    except OSError:
        return False


def _layout(given: _Variables) -> tuple[list[str], list[int]]:
    try:
        hosts = expand_hosts(given.text("SLURM_STEP_NODELIST"))
    except ValueError:
        given.refuse("SLURM_STEP_NODELIST", "which is no list of hosts such as gpu[01-04,07],big1")
    try:
        counts = expand_counts(given.text("SLURM_STEP_TASKS_PER_NODE"))
    except ValueError:
        given.refuse("SLURM_STEP_TASKS_PER_NODE", "which is no list of counts such as 2(x3),1")
    if len(counts) != len(hosts):
        given.refuse("SLURM_STEP_TASKS_PER_NODE", f"but the number of hosts in SLURM_STEP_NODELIST is {len(hosts)}")
    return hosts, counts


def _place(given: _Variables, rank: int, hosts: list[str], counts: list[int]) -> tuple[str, int]:
    """The task's host, and its number there. The rank tells them only under the usual distribution, in blocks."""
    starts = [0, *itertools.accumulate(counts)]
    node = sum(start <= rank for start in starts) - 1
    place = given.number("SLURM_LOCALID", rank - starts[node])
    # In a heterogeneous job, SLURM_NODEID does not follow the order of the list.
    if (host := given.text("SLURMD_NODENAME", "")) in hosts:
        return host, place
    if (node := given.number("SLURM_NODEID", node)) >= len(hosts):
        given.refuse("SLURM_NODEID", f"but the number of hosts in SLURM_STEP_NODELIST is {len(hosts)}")
    return hosts[node], place


def _choices(name: str) -> list[list[str]]:
    """For each piece of a name, the texts that may stand there. Every second piece was in brackets."""
    pieces = enumerate(re.split(r"[\[\]]", name))
    return [
        [number for span in piece.split(",") for number in _numbers(span)] if index % 2 else [piece]
        for index, piece in pieces
    ]


def _numbers(span: str) -> list[str]:
    first, _, last = span.partition("-")
    if not 0 < len(numbers := range(int(first), int(last or first) + 1)) <= _MOST_TASKS:
        raise ValueError(span)
    return [str(each).zfill(len(first)) for each in numbers]
