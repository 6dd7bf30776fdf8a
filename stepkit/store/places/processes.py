"""What this machine knows of the process that holds a run."""

import os
import socket
from contextlib import suppress
from pathlib import Path


def machine() -> str:
    """The same for two processes only if each can see the other by its id."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    with suppress(OSError):  # A zombie has died, and its parent has not asked yet.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][:1] != "Z"
    return True


def is_locked_from_here(descriptor: int) -> bool:
    """Of a file that is locked: whether by a live process of this machine. Yes where the system does not tell."""
    try:
        locks = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    except OSError:
        return True
    inode = f":{os.fstat(descriptor).st_ino}"
    return any(each[-3].endswith(inode) and int(each[-4]) > 0 and is_alive(int(each[-4])) for each in locks)
