"""The roll of an `srun` step: a small server on its first host, at which each task signs in and learns of the others.

SLURM's variables tell a task neither where the others run, nor which ports are free there, nor what they train.
"""

import json
import random
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from stepkit.distribute.clusters.slurm import Task

_PORTS = range(20_000, 30_000)  # Below those that Linux and Kubernetes hand out.
_PORTS_TO_TRY = 8
_ANSWER_SECONDS = 2.0
_LONGEST_LINE = 2**24


class Entry(NamedTuple):
    rank: int
    job: str  # Equal for tasks that train the same run.
    host: str
    port: int
    gpus: str


class Answer(NamedTuple):
    absent: list[int]
    jobs_differ: bool
    entries: list[Entry]  # By rank, and only once all have come.


def ports_of(step: str) -> list[int]:
    return random.Random(step).sample(_PORTS, _PORTS_TO_TRY)


def bound_socket(port: int) -> socket.socket:
    """On every interface. Until it listens, it only keeps the port: for a server that asks for it by number."""
    is_dual = socket.has_dualstack_ipv6()
    made = socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET)
    try:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if is_dual:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        made.bind(("", port))
    except OSError:
        made.close()
        raise
    return made


def keep_roll(task: Task) -> threading.Thread | None:
    """On the first of the step's ports that is free, and in a thread, until every task has had its last answer."""
    for port in ports_of(task.step):
        with suppress(OSError):
            server = bound_socket(port)
            server.listen(socket.SOMAXCONN)
            thread = threading.Thread(target=_serve, args=(server, task), name="stepkit-roll", daemon=True)
            thread.start()
            return thread
    return None


def sign_in(task: Task, entry: Entry) -> Answer:
    """Raises OSError while the roll cannot be reached. A task may sign in again, and its last entry counts."""
    failure: Exception = ConnectionRefusedError()
    for port in ports_of(task.step):
        try:
            with socket.create_connection((task.first_host, port), _ANSWER_SECONDS) as connection:
                heard = _lines(connection)
                if next(heard) == _greeting(task):  # Another step or program may have this port.
                    _send(connection, entry)
                    absent, jobs_differ, entries = next(heard)
                    return Answer(absent, jobs_differ, [Entry(*each) for each in entries])
        except socket.gaierror:
            raise
        except (OSError, ValueError) as error:
            failure = error
    raise OSError(str(failure))


def _serve(server: socket.socket, task: Task) -> None:
    entries: dict[int, Entry] = {}
    untold = set(range(task.count))
    with server:
        while untold:
            with suppress(OSError, ValueError, TypeError), server.accept()[0] as connection:
                connection.settimeout(_ANSWER_SECONDS)
                _send(connection, _greeting(task))
                if (entry := Entry(*next(_lines(connection)))).rank in range(task.count):
                    entries[entry.rank] = entry
                    _send(connection, answer := _answer(entries, task.count))
                    if answer.jobs_differ or not answer.absent:
                        untold.discard(entry.rank)


def _answer(entries: dict[int, Entry], count: int) -> Answer:
    absent = [rank for rank in range(count) if rank not in entries]
    jobs_differ = len({each.job for each in entries.values()}) > 1
    return Answer(absent, jobs_differ, [] if absent else sorted(entries.values()))


def _greeting(task: Task) -> str:
    return f"stepkit {task.step}"


def _send(connection: socket.socket, value: Any) -> None:
    connection.sendall(json.dumps(value).encode() + b"\n")


def _lines(connection: socket.socket) -> Iterator[Any]:
    """Raises ValueError at the end."""
    with connection.makefile("rb") as file:
        while True:
            yield json.loads(file.readline(_LONGEST_LINE))
