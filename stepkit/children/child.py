"""A child process that works in turns, and reports to its parent after each."""

import io
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.distribute.clusters import slurm

Report = Callable[[Any], None]  # Hands a value to the parent, and returns at the child's next turn.

# The server imports TensorFlow once, without starting it, which saves each child seconds.
_FORKS = multiprocessing.get_context("forkserver")
_SPAWNS = multiprocessing.get_context("spawn")
_POLL_SECONDS = 0.2


class ChildFailed(Exception):
    """The message says why."""


class Child:
    """Runs `work(report, *arguments)`. Between its turns it is idle, and its output is held back.

    Forked children share NumPy's global draws and Python's hash seed. One `from_scratch` shares nothing.
    """

    def __init__(self, work: Callable[..., object], *arguments: Any, from_scratch: bool = False) -> None:
        self.gives_up: Callable[[], bool] = lambda: False  # Asked while it waits for a report.
        _FORKS.set_forkserver_preload(["stepkit.children.preload"])
        self._output = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self._pipe, far_end = _FORKS.Pipe()
        # Pickled here, so that the imports that they need come after the child's output is held back.
        given = (far_end, self._output.name, dict(os.environ), _pickled((work, arguments)))
        self._process = (_SPAWNS if from_scratch else _FORKS).Process(target=_serve, args=given)
        with _main_hidden():
            self._process.start()
        far_end.close()

    def turn(self) -> Any:
        """Lets it work until its next report."""
        try:
            self._pipe.send(None)
            while not (is_ready := self._pipe.poll(_POLL_SECONDS)) and not self.gives_up():
                pass
            answer = self._pipe.recv() if is_ready else ChildFailed("It was cut short.")
        except (EOFError, OSError):
            answer = ChildFailed(self._why_it_ended())
        if isinstance(answer, ChildFailed):
            self.close()
            raise answer
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._output.close()

    def _why_it_ended(self) -> str:
        self._process.join()
        code = self._process.exitcode or 0
        if code == -signal.SIGKILL:
            return "Out of memory, most likely: the system killed it."
        last_words = Path(self._output.name).read_text(errors="replace").strip().rpartition("\n")[2]
        return f"It ended with {signal.Signals(-code).name if code < 0 else f'exit code {code}'}. {last_words}".strip()


def _pickled(job: Any) -> bytes:
    from stepkit.children import pickling  # Late, as in `_serve`: it imports TensorFlow, which prints.

    pickling.Pickler(file := io.BytesIO()).write(job)
    return file.getvalue()


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Or each child would run the caller's script again, to its end if it has no main guard."""
    main = vars(sys.modules["__main__"])
    origin: dict[str, Any] = {name: main.pop(name) for name in ("__file__", "__spec__") if name in main}
    main["__spec__"] = None
    try:
        yield
    finally:
        main.update(origin)


def _serve(pipe: Connection, output: str, environment: dict[str, str], job: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its children.
    os.environ.clear()  # The server has that of the parent's first call.
    os.environ.update(environment)
    os.environ.pop("TF_CONFIG", None)  # A child never joins a cluster.
    os.environ[slurm.MODE] = "apart"
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for standard in (1, 2):
        os.dup2(descriptor, standard)

    def wait() -> None:
        try:
            pipe.recv()
        except (EOFError, OSError):
            os._exit(0)

    def report(value: Any) -> None:
        pipe.send(value)
        wait()

    from stepkit.children import pickling

    work, arguments = pickling.read(io.BytesIO(job))
    wait()
    try:
        work(report, *arguments)
    except Exception as error:
        cause = str(error) if isinstance(error, StepkitError) else f"{type(error).__name__}: {error}"
        with suppress(OSError):
            pipe.send(ChildFailed(cause))
