"""Who holds the lease on a run, and whether they live. No two machines' clocks are ever compared."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stepkit.store.places.place import Place, names_in
from stepkit.store.places.processes import is_alive, machine

LEASE = ".lease"
SECONDS = 30
RENEWALS = 15  # In that time.


@dataclass(frozen=True)
class Holder:
    number: int = 0
    content: bytes | None = None

    @property
    def facts(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):  # A kill may have left it empty.
            return dict(json.loads(self.content or b""))
        return {}

    @property
    def seconds(self) -> float:
        return self.facts.get("seconds", SECONDS)

    @property
    def is_here(self) -> bool:
        return self.facts.get("machine") == machine()

    @property
    def has_left(self) -> bool:
        return not self.number or "released" in self.facts or (self.is_here and not is_alive(self.facts["pid"]))


def holder_of(run: Place) -> Holder:
    for _ in range(3):  # The highest may go between the listing and the reading.
        number = max((int(name) for name in names_in(run / LEASE) if name.isdecimal()), default=0)
        if not number or (holder := read_holder(run, number)).number:
            return holder if number else Holder()
    return Holder(number)


def watch(run: Place, holder: Holder, seconds: float) -> Holder:
    """Until the holder renews, leaves or is replaced, or for that long."""
    deadline = now() + seconds
    while True:
        is_late = now() > deadline  # Before the look, so that the last one is made after the whole time.
        if (seen := holder_of(run)) != holder or seen.has_left or is_late:
            return seen
        time.sleep(min(0.5, holder.seconds / RENEWALS))


def is_held(run: Place) -> bool:
    """It needs no leave to write. A holder on another machine is watched for three renewals."""
    if (holder := holder_of(run)).has_left or holder.is_here:
        return not holder.has_left
    return watch(run, holder, 3 * holder.seconds / RENEWALS) != holder


def read_holder(run: Place, number: int) -> Holder:
    with suppress(FileNotFoundError):
        return Holder(number, (run / LEASE / str(number)).read_bytes())
    return Holder()


def now() -> float:
    """It counts the time for which the machine slept, too."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
