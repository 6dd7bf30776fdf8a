"""Brings a store up to date with the working copy of a run, in the background and through any outage."""

import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stepkit.base.errors import RunFailed, StepkitError
from stepkit.base.log import logger
from stepkit.store.commits import CHECKPOINTS, FILES, Commits
from stepkit.store.metadata import METADATA, as_stored
from stepkit.store.places.lease import Lease, LeaseLost
from stepkit.store.places.remote import Remote
from stepkit.store.uploading.mirror import Mirror

_EVERY_SECONDS = 30  # Between saves, for whoever follows the log or TensorBoard.
_LONGEST_PAUSE = 15


class Uploader:
    def __init__(self, work: Path, run: Remote, lease: Lease) -> None:
        """The working copy holds what the store does, apart from checkpoints."""
        self._work, self._run, self._lease = work, run, lease
        self._commits = Commits(run / CHECKPOINTS, self._fence)
        self._mirror = Mirror(work, run, lease)
        self._metadata = json.loads((work / METADATA).read_bytes()) if (work / METADATA).exists() else {}
        self._unsent: set[int] = set()  # The steps of checkpoints.
        self._best: int | None = None
        self._keep = 1
        self._disk = threading.Lock()  # Over the local checkpoints, and the three above.
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._is_stopped = self._owes_rotation = False
        self._failure: Exception | None = None
        threading.Thread(target=self._work_on, name="stepkit-upload", daemon=True).start()

    @contextmanager
    def saving(self, iteration: int, best: int | None, keep: int) -> Iterator[None]:
        with self._disk:
            yield
            self._unsent.add(iteration)
            self._best, self._keep = best, keep
        self.ask()
        self._warn_of_silence()

    def ask(self) -> int:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            return self._asked

    def flush(self, patience: float, meanwhile: Callable[[], object]) -> None:
        """Waits for as long as uploads take, but only for `patience` seconds while they fail."""
        ticket, deadline = self.ask(), time.monotonic() + patience
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._done >= ticket, 0.2):
                    return
            if self._lease.lost is not None:
                raise self._lease.lost
            if (failure := self._failure) is None:
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                raise RunFailed(str(failure))
            self._warn_of_silence()
            meanwhile()

    def stop(self) -> None:
        self._is_stopped = True
        self.ask()

    def _warn_of_silence(self) -> None:
        """A store that neither answers nor refuses takes minutes to fail an upload."""
        if self._lease.has_lapsed and self._failure is None:
            _say(logger.warning, f"Saves are delayed, and wait in {self._work}. {self._run} does not answer.")

    def _work_on(self) -> None:
        pause, failing_since = 0.0, ""
        while True:
            time.sleep(pause)
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._done, _EVERY_SECONDS)
                ticket = self._asked
            if self._is_stopped:
                return
            try:
                is_complete = self._send()
            except LeaseLost:
                return
            except Exception as error:  # Whatever it is, the working copy keeps the run until it passes.
                self._failure, pause = error, min(2 * pause or 0.5, _LONGEST_PAUSE)
                if not failing_since and not self._is_stopped:
                    failing_since = time.strftime("%H:%M:%S")
                    _say(logger.warning, f"Saves are delayed since {failing_since}, and wait in {self._work}. {error}")
                continue
            if failing_since:
                _say(logger.info, f"{self._run} takes saves again.")
            with self._changed:
                self._done = ticket if is_complete else self._done
                self._failure, pause, failing_since = None, 0, ""
                self._changed.notify_all()

    def _send(self) -> bool:
        """Records go before the checkpoint that counts on them. Says whether no older checkpoint was put off."""
        if not (self._work / METADATA).exists() and not self._unsent:
            return True
        with tempfile.TemporaryDirectory(dir=self._work.parent) as scratch:
            outbox = Path(scratch)
            with self._disk:
                steps, best, keep = self._take_unsent(outbox), self._best, self._keep
                metadata = json.loads((self._work / METADATA).read_bytes())
            try:
                self._fence()
                if not (self._run / METADATA).is_file():
                    self._metadata = {}
                    self._mirror.forget()
                if steps or not self._metadata:  # It must not claim a save or an ending that the store lacks.
                    so_far = {"status": "running", "has_saved": self._metadata.get("has_saved", False)}
                    self._note(outbox, metadata | so_far)
                self._mirror.send()
                if steps:
                    self._owes_rotation = True
                    self._send_checkpoints(outbox, steps, best)
                if self._owes_rotation:
                    self._commits.rotate(keep, spare=(best,))
                    self._owes_rotation = False
                self._note(outbox, metadata)
                return not steps
            finally:
                with self._disk:
                    self._unsent.update(steps)

    def _take_unsent(self, outbox: Path) -> list[int]:
        """As links, which the next save's rotation cannot take away."""
        local = Commits(self._work / CHECKPOINTS)
        steps = sorted(self._unsent.intersection(local.whole()))
        for step, name in ((step, name) for step in steps for name in FILES):
            (outbox / str(step)).mkdir(exist_ok=True)
            (outbox / str(step) / name).hardlink_to(str(local.folder_of(step) / name))
        self._unsent.clear()
        return steps

    def _send_checkpoints(self, outbox: Path, steps: list[int], best: int | None) -> None:
        """The best comes first, since the newest names it. Older ones give way to a newer save."""
        self._commits.tidy()
        newest = steps[-1]
        for step in sorted(steps, key=lambda step: (step != best, -step)):
            if newest not in steps and self._unsent:
                return
            self._commits.commit(outbox / str(step), step)
            steps.remove(step)

    def _note(self, outbox: Path, metadata: dict[str, object]) -> None:
        if metadata != self._metadata:
            (outbox / METADATA).write_bytes(as_stored(metadata))
            (self._run / METADATA).update(outbox / METADATA, self._fence)
            self._metadata = metadata

    def _fence(self) -> None:
        self._lease.require(asking=True)


def _say(how: Callable[[str], None], message: str) -> None:
    with suppress(StepkitError):  # The log may be what fails.
        how(message)
