"""One `stepkit train` as a child process, with its output in a file."""

import signal
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from stepkit.base.typed.clashes import flag_of
from stepkit.report.log_file import stamped
from stepkit.store.files import writing_to
from stepkit.sweeps.causes import START, error_in, last_words_in
from stepkit.sweeps.quoting import as_typed
from stepkit.sweeps.running.tether import tether_to
from stepkit.sweeps.trial_run import TrialRun

_BAD_INPUT = 2
_ASKED_TO_LEAVE = (75, 130, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGUSR1)


@dataclass(frozen=True)
class TrainCommand:
    recipe: str  # As it was typed.
    fields: Collection[str]  # Of its config, which may take the names of options.
    cwd: Path

    def words(self, run: TrialRun, run_dir: Path, seconds: float | None = None) -> list[str]:
        """The trial's own flags come last, since those after a choice such as optimizer:adam belong to it."""
        limit = [] if seconds is None else [flag_of("max_time", self.fields), f"{seconds:.3f}s"]
        folder = f"./{run_dir}" if str(run_dir).startswith(("-", "~")) else str(run_dir)
        return ["train", self.recipe, flag_of("run_dir", self.fields), folder, *limit, *run.trial.words]


class TrialProcess:
    """It stays in the sweep's process group, so what a terminal or a scheduler does to that reaches it too."""

    def __init__(
        self, run: TrialRun, command: TrainCommand, environment: Mapping[str, str], seconds: float | None
    ) -> None:
        self.run, self.began = run, time.monotonic()
        self._was_asked = False
        words = command.words(run, run.path.absolute(), seconds)
        # The current folder is importable only if it is for the sweep, as under `python -m stepkit`.
        python = [sys.executable, "-u", *([] if Path(sys.argv[0]).name == "__main__.py" else ["-P"]), "-m", "stepkit"]
        with writing_to(run.output), run.output.open("a", encoding="utf-8") as output:
            output.write("\n" * bool(output.tell()) + START + stamped(as_typed(["stepkit", *words])))
            output.flush()
            self._process = subprocess.Popen(
                [*python, *words],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=command.cwd,
                env={**environment, **tether_to(run.path.absolute())},
            )
        run.status, run.cause = "running", None

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask_to_leave(self) -> None:
        """Never with SIGINT: the terminal has sent one, and a second leaves without a save."""
        if not self._was_asked:
            self._was_asked = True
            self._process.terminate()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def settle(self) -> None:
        """Once it has ended: gives the run its status."""
        run, code = self.run, self._process.returncode
        run.read()
        if run.status != "running":
            return
        if code == 0 and run.metadata.get("status") == "finished":
            run.status = "finished"
        elif run.is_pruned or self._was_asked or code in _ASKED_TO_LEAVE:
            run.status = "pruned" if run.is_pruned else "paused"
        else:
            run.status, run.cause = "failed", _cause(code, run.output)
            run.had_bad_input = code == _BAD_INPUT


def _cause(code: int, output: Path) -> str:
    if code == -signal.SIGKILL:
        return "It was killed by SIGKILL, which is what the system does when memory runs out."
    if code < 0:
        return f"It crashed ({signal.strsignal(-code)}). {last_words_in(output)}".strip()
    return error_in(output) or f"It ended with exit code {code}. {last_words_in(output)}".strip()
