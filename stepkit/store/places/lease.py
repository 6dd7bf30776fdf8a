"""The right to write a run, on any disk or store.

`.lease/` holds numbered files, and the highest number has the right. A job makes the next number with a write that
fails if it is there, and only ever rewrites its own. Whoever sees that file stand still for its `seconds`, by their
own clock, may make the next.
"""

import json
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stepkit.base.errors import RunFailed, StepkitError
from stepkit.base.log import logger
from stepkit.base.typed.spans import seconds_from
from stepkit.store.places.holders import LEASE, RENEWALS, SECONDS, Holder, holder_of, now, read_holder, watch
from stepkit.store.places.place import Place, create, names_in, overwrite
from stepkit.store.places.processes import machine


class InUse(StepkitError):
    def __init__(self, name: object) -> None:
        super().__init__(f"{name} is in use by another process. Let that one end, or choose another --run-dir.")


class LeaseLost(RunFailed):
    """Another job has the run now, so this one must not write to it."""


class Lease:
    def __init__(self, run: Callable[[], Place | None], name: object) -> None:
        """Waits out a holder that may be dead, and raises `InUse` for a live one. `run` says where the run is now."""
        self.lost: LeaseLost | None = None
        self._run, self._name = run, name
        self._seconds = seconds_from("STEPKIT_LEASE_SECONDS", SECONDS)
        self._facts = {
            "token": secrets.token_hex(8),
            "machine": machine(),
            "pid": os.getpid(),
            "seconds": self._seconds,
        }
        self._renewals = self._number = 0
        self._turn, self._is_released = threading.Lock(), threading.Event()
        while not self._take():
            time.sleep(0.05)
        threading.Thread(target=self._keep, name="stepkit-lease", daemon=True).start()

    @property
    def has_lapsed(self) -> bool:
        """Well before any other job would think so."""
        return now() - self._renewed_at > self._seconds / 2

    def require(self, *, asking: bool = False) -> None:
        """Before a write. It asks the store only if told to, or if renewals have lapsed, as in a frozen process."""
        if self._is_released.is_set():
            raise LeaseLost(f"This job has let go of {self._name}.")
        if self.lost is None and self.has_lapsed:
            self._renew()
        elif self.lost is None and asking:
            with self._turn:
                if not self._is_released.is_set():
                    self._check()
        if self.lost is not None:
            raise self.lost

    def release(self) -> None:
        """After a takeover the file stays, since a frozen job must still find a number above its own."""
        self._is_released.set()
        with self._turn, suppress(OSError, StepkitError):  # It then runs out by itself.
            if self.lost is None and (file := self._check()) is not None:
                if self._number > 1:
                    overwrite(file, self._content(released=True))
                else:
                    file.unlink()
                    file.parent.rmdir()

    def _take(self) -> bool:
        run = self._run()
        if run is None:
            raise RunFailed(f"{self._name} was removed while this job was opening it. Start again.")
        if not (before := holder_of(run)).has_left:
            logger.info(f"{self._name} is held by another job. Waiting up to {before.seconds:g} s for a sign of life.")
            if (after := watch(run, before, before.seconds)) != before and not after.has_left:
                raise InUse(self._name)
            before = after
        self._number, self._renewed_at = before.number + 1, now()
        file = run / LEASE / str(self._number)
        with suppress(FileExistsError, FileNotFoundError):  # Another has just come or left.
            create(file, self._content())
        if not (seen := holder_of(run)).number and self._number == 1 and file.is_file():
            raise RunFailed(f"{self._name} does not list a file that it holds, so it cannot be trusted with a run.")
        if seen != Holder(self._number, self._content()):
            return False
        if not before.has_left and read_holder(run, before.number) not in (before, Holder()):  # It woke just now.
            file.unlink()
            raise InUse(self._name)
        for name in set(names_in(file.parent)) - {file.name}:
            if name.partition(".")[0].isdecimal() and int(name.partition(".")[0]) < self._number:
                (file.parent / name).unlink(missing_ok=True)
        return True

    def _keep(self) -> None:
        while not self._is_released.wait(self._seconds / RENEWALS) and self.lost is None:
            with suppress(OSError, StepkitError):  # The next write meets the same fault, and tells of it.
                self._renew()

    def _renew(self) -> None:
        with self._turn:
            began = now()
            if not self._is_released.is_set() and (file := self._check()) is not None:
                self._renewals += 1
                overwrite(file, self._content())
                if self.has_lapsed:  # Another may have given up on it meanwhile.
                    self._check()
                self._renewed_at = began

    def _check(self) -> Place | None:
        """This job's file, or None if the run's folder is gone."""
        if (run := self._run()) is None:
            return None
        holder, file = holder_of(run), run / LEASE / str(self._number)
        if not holder.number:  # Removed by hand.
            create(file, self._content())
        elif holder.facts.get("token") != self._facts["token"]:
            self.lost = LeaseLost(
                f"Another job has taken over {self._name}, since this one gave no sign of life for "
                f"{self._seconds:g} s. This one stops and writes nothing more there. Let the other continue the run."
            )
            raise self.lost
        return file

    def _content(self, **more: bool) -> bytes:
        return json.dumps({**self._facts, "renewals": self._renewals, **more}).encode()
