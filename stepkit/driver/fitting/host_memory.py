"""How much of the memory that is free to this process a call takes. Linux kills one that takes more."""

import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_SAMPLE_SECONDS = 0.001
_PEAKS = {"VmRSS": "VmHWM", "VmSize": "VmPeak"}
_LIMITS = {"VmSize": "Max address space", "VmData": "Max data size"}
# For each version of cgroups: its controller and folder, and the names of the limit, the use and the spare cache.
_CGROUPS = (
    ("", "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def is_measurable() -> bool:
    return Path("/proc/self/status").is_file()


class HostMemory:
    """It counts from its making on, since an allocator keeps much of what one call has freed for the next."""

    def __init__(self, processes: int = 1) -> None:
        self._first = _sizes("/proc/self/status")
        limits = Path("/proc/self/limits").read_text()
        self._free = {"VmRSS": free_bytes() // processes} | {
            size: int(found[1]) - self._first[size]
            for size, limit in _LIMITS.items()
            if (found := re.search(rf"^{limit} +(\d+)", limits, re.MULTILINE))
        }
        self.free = min(self._free.values())

    def share_taken_by(self, call: Callable[[], None]) -> float:
        peaks = _peaks_during(call)
        return max((peaks[size] - self._first[size]) / max(1, free) for size, free in self._free.items())


def free_bytes(root: Path = Path("/")) -> int:
    """On the machine, and in each cgroup that this process is in. Swap does not count."""
    return min([_sizes(root / "proc/meminfo")["MemAvailable"], *_free_in_cgroups(root)])


def _free_in_cgroups(root: Path) -> Iterator[int]:
    listed = root / "proc/self/cgroup"
    memberships = [line.split(":", 2) for line in listed.read_text().splitlines()] if listed.is_file() else []
    for controller, mount, limit, used, spare in _CGROUPS:
        for own in (Path(path.lstrip("/")) for _, names, path in memberships if controller in names.split(",")):
            # A container sees its own cgroup at the top, whatever its path is said to be.
            for folder in (root / mount / each for each in (own, *own.parents)):
                if (folder / limit).is_file() and (most := (folder / limit).read_text().strip()).isdigit():
                    statistics = (folder / "memory.stat").read_text() if (folder / "memory.stat").is_file() else ""
                    cache = sum(map(int, re.findall(rf"^{spare} (\d+)", statistics, re.MULTILINE)))
                    yield int(most) - int((folder / used).read_text()) + cache


def _peaks_during(call: Callable[[], None]) -> dict[str, int]:
    """The kernel's own record is exact, but tells nothing unless the call breaks it."""
    before = _sizes("/proc/self/status")
    peaks, is_over = dict(before), threading.Event()

    def sample() -> None:
        peaks.update({name: max(size, peaks.get(name, 0)) for name, size in _sizes("/proc/self/status").items()})

    def keep_sampling() -> None:
        while not is_over.wait(_SAMPLE_SECONDS):
            sample()

    sampler = threading.Thread(target=keep_sampling, name="stepkit-memory", daemon=True)
    sampler.start()
    try:
        call()
    finally:
        is_over.set()
        sampler.join()
    sample()
    return peaks | {size: peaks[record] for size, record in _PEAKS.items() if peaks.get(record) != before.get(record)}


def _sizes(path: Path | str) -> dict[str, int]:
    found = re.findall(r"^(\w+):\s+(\d+) kB", Path(path).read_text(errors="replace"), re.MULTILINE)
    return {name: 1024 * int(size) for name, size in found}
