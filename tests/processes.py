"""Runs the command in real child processes."""

import ctypes
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECIPES = Path(__file__).with_name("recipes")
PATIENCE_SECONDS = 180

# Children are forked from a server that has imported TensorFlow but not started it, which saves seconds each.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("stepkit.cli.main", "stepkit.cli.commands.train", "stepkit.training.train"),
        *("pytest", "typeguard", "tensorboard.backend.event_processing.event_accumulator"),
    ]
)


def _command(arguments, folder, output, environment, network):
    from stepkit.cli.main import main

    for kind in ("user", "net") if network else ():
        assert ctypes.CDLL(None).setns(os.open(f"/proc/{network}/ns/{kind}", os.O_RDONLY), 0) == 0
    multiprocessing.current_process().daemon = False  # bench has children of its own.
    gc.freeze()  # A collection would copy every page that it shares with the server.
    os.chdir(folder)
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for standard in (1, 2):
        os.dup2(descriptor, standard)
    sys.exit(arguments[0](*arguments[1:]) if callable(arguments[0]) else main(list(map(str, arguments))))


class Command:
    """`stepkit ARGUMENTS`, or a function and its arguments, started in the current folder."""

    def __init__(self, *arguments, folder=".", network=None, **environment):
        self._output = Path(f"output-{time.monotonic_ns()}.txt").absolute()
        self._output.touch()
        environment = {"STEPKIT_CACHE": str(self._output.with_suffix(".cache"))} | environment  # No earlier trials.
        target = (arguments, Path(folder).absolute(), self._output, environment, network)
        self._process = _FORKS.Process(target=_command, args=target, daemon=True)
        self._process.start()

    @property
    def output(self):
        return self._output.read_text()

    def wait_until(self, condition, every=0.01):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert (self._process.is_alive() and time.monotonic() < deadline) or condition(), self.output
            time.sleep(every)

    def send(self, number):
        os.kill(self._process.pid, number)

    def ends_with(self, code):
        self._process.join(PATIENCE_SECONDS)
        self._process.kill()
        assert self._process.exitcode == code, self.output
        return self.output


class Cluster:
    """A network with nothing but loopback, since TensorFlow's workers listen on every interface."""

    ADDRESSES = ("127.0.0.1:2001", "127.0.0.1:2002")
    _HOLD = (
        "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sh14x', b'lo', 1)); "
        "print(flush=True); input()"
    )

    def __init__(self):
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", self._HOLD]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.is_up = bool(self._holder.stdout.readline())
        self._workers = []

    def worker(self, index, *arguments, **environment):
        """Worker 1 runs in the folder `elsewhere`, as if on a machine that shares no disk."""
        folder = Path("elsewhere" if index else ".")
        folder.mkdir(exist_ok=True)
        config = json.dumps({"cluster": {"worker": self.ADDRESSES}, "task": {"type": "worker", "index": index}})
        environment = {"TF_CONFIG": config, "TF_NUM_INTRAOP_THREADS": "1", **environment}
        self._workers.append(Command(*arguments, folder=folder, network=self._holder.pid, **environment))
        return self._workers[-1]

    def start(self, *arguments, **environment):
        return [self.worker(index, *arguments, **environment) for index in range(2)]

    def close(self):
        for worker in self._workers:
            worker._process.kill()
        self._holder.communicate(b"\n")


def run(*arguments, check=True, **options):
    """A process from scratch, with the environment of a user who has set nothing."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "VIRTUAL_ENV"))}
    done = subprocess.run(
        list(map(str, arguments)), capture_output=True, text=True, env=environment, timeout=900, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
