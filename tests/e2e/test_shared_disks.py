"""Real jobs on a local disk, whose system calls answer as those of Lustre, NFS, GPFS or gcsfuse do."""

import errno
import fcntl
import os
import signal
import socket
import stat
import sys
import time
from pathlib import Path

import pytest
from processes import RECIPES, Command
from steps import checkpoints, ending

from stepkit.cli.main import main

TRAIN = ["train", RECIPES / "small.py", "--epochs", 3, "--save-every", 4, "--log-every", 1, "--keep", 1, "--run-dir"]
LOCK_ERRORS = {"lustre": errno.ENOSYS, "nfs": errno.EAGAIN, "gpfs": 0, "gcsfuse": 0}


def refuse(number):
    if number:
        raise OSError(number, os.strerror(number))


def on_a_node(node, disk, *arguments):
    """On NFS, the first node takes the lock and it is never given back."""
    socket.gethostname = lambda: node
    fcntl.flock = lambda *_: refuse(0 if (disk, node) == ("nfs", "first") else LOCK_ERRORS[disk])
    if disk == "gcsfuse":
        rename, fsync = os.rename, os.fsync
        os.rename = os.replace = lambda old, new: refuse(errno.EMFILE) if Path(old).is_dir() else rename(old, new)
        os.fsync = lambda each: refuse(errno.EINVAL) if stat.S_ISDIR(os.fstat(each).st_mode) else fsync(each)
    return main(list(map(str, arguments)))


def job(node, disk, *flags, **environment):
    return Command(on_a_node, node, disk, *TRAIN, "run", *flags, STEPKIT_LEASE_SECONDS="3", **environment)


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("unbroken"))
        Command(*TRAIN, "run").ends_with(0)
        return ending("run")


def hold_after_an_epoch(*arguments):
    """A job that lives, and trains no further until it is told to."""
    sleep = time.sleep

    def dawdle(seconds):
        while seconds == 0.125 and 6 in checkpoints("run") and not Path("go").exists():
            Path("held").touch()
            sleep(0.01)
        sleep(seconds)

    time.sleep = dawdle
    return on_a_node(*arguments)


def held_job(disk):
    command = Command(hold_after_an_epoch, "first", disk, *TRAIN, "run", STEPKIT_LEASE_SECONDS="3", DAWDLE="0.125")
    command.wait_until(lambda: Path("held").exists() and checkpoints("run") == [6])
    return command


@pytest.mark.parametrize("disk", ["lustre", "nfs", "gcsfuse"])
def test_a_job_is_requeued_after_its_node_has_died(disk, unbroken):
    first = held_job(disk)
    first.send(signal.SIGKILL)
    first.ends_with(-signal.SIGKILL)
    if disk == "gcsfuse":
        Path("run/checkpoints/000000007").mkdir()
        Path("run/checkpoints/000000007/state.index").touch()
    output = job("second", disk).ends_with(0)
    assert "Waiting up to 3 s" in output and "Resuming at step 6," in output
    if disk == "gcsfuse":
        Path("run/checkpoints/000000007.damaged/state.index").unlink()
        Path("run/checkpoints/000000007.damaged").rmdir()
    assert ending("run") == unbroken
    if disk == "gcsfuse":
        assert "Waiting" not in job("third", disk, "--fresh", "--epochs", 1).ends_with(0)
        assert ending("run.old1") == unbroken and checkpoints("run") == [6]


def test_with_locks_that_are_local_to_a_node_a_live_job_is_refused_and_a_frozen_one_is_fenced(unbroken):
    first = held_job("gpfs")
    assert "in use by another process" in job("second", "gpfs").ends_with(2)
    first.send(signal.SIGSTOP)
    job("second", "gpfs").ends_with(0)
    before = contents()
    Path("go").touch()
    first.send(signal.SIGCONT)
    assert "Another job has taken over run" in first.ends_with(1)
    assert {path: each for path, each in contents().items() if ".lease" not in path.parts}.items() <= before.items()
    assert ending("run") == unbroken


def hold_the_lock_alone():
    fcntl.flock(os.open("run/.lock", os.O_RDWR), fcntl.LOCK_EX)
    print("locked", file=sys.stderr, flush=True)
    signal.pause()


def test_a_release_without_leases_is_respected_while_it_lives_and_its_marker_is_not():
    Command(*TRAIN, "run", "--epochs", 1).ends_with(0)
    earlier = Command(hold_the_lock_alone)
    earlier.wait_until(lambda: "locked" in earlier.output)
    assert "in use by another process" in Command(*TRAIN, "run").ends_with(2)
    earlier.send(signal.SIGKILL)
    Path("run/.lock").write_text("4321\ndead-node\n")  # As filelock leaves it where there is no flock.
    assert "Waiting" not in job("second", "lustre").ends_with(0)
