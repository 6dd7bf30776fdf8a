"""Machines on one computer: a network namespace each, joined by a switch that leads nowhere else."""

import json
import shutil
import subprocess

_UNSHARE = ("unshare", "--map-root-user", "--net")


def why_no_network() -> str | None:
    if missing := [each for each in ("unshare", "nsenter", "ip") if not shutil.which(each)]:
        return f"needs {missing[0]}, from util-linux or iproute2"
    trial = "ip link add switch type bridge && ip link add one type veth peer name other"
    if subprocess.run([*_UNSHARE, "sh", "-c", trial], capture_output=True, check=False).returncode:
        return "needs leave to make a network of its own"
    return None


def inside(machine: int) -> list[str]:
    """Put before a command."""
    return ["nsenter", f"--target={machine}", "--user", "--net", "--preserve-credentials"]


class Network:
    """`machines` has the id of a process in each namespace. Each has one interface, eth0."""

    def __init__(self, count: int) -> None:
        self._holders: list[subprocess.Popen[bytes]] = []
        switch = self._hold(*_UNSHARE)
        _ip(switch, "link add switch up type bridge")
        self.machines = [self._hold(*inside(switch), "unshare", "--net") for _ in range(count)]
        for number, machine in enumerate(self.machines, 1):
            _ip(switch, f"link add port{number} master switch up type veth peer name eth0 netns {machine}")
            _ip(machine, f"address add 10.0.0.{number}/24 dev eth0", "link set eth0 up", "link set lo up")

    def tf_config(self, index: int) -> str:
        workers = [f"10.0.0.{number + 1}:2222" for number in range(len(self.machines))]
        return json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}})

    def close(self) -> None:
        for holder in self._holders:
            holder.communicate()

    def _hold(self, *entering: str) -> int:
        holder = subprocess.Popen(
            [*entering, "sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._holders.append(holder)
        if not (holder.stdout and holder.stdout.readline()):
            raise OSError(f"{' '.join(entering)} failed")
        return holder.pid


def _ip(machine: int, *commands: str) -> None:
    subprocess.run([*inside(machine), "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
