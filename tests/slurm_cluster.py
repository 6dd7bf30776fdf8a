"""A real SLURM of two nodes, with its own network, processes, key and state. Closing it ends all that it started."""

import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

from processes import PATIENCE_SECONDS

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey", "ip", "unshare", "nsenter")
_APART = ("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
_HOSTS = "127.0.0.1 localhost\n10.0.0.100 head\n10.0.0.1 gpu01\n10.0.0.2 gpu02\n"

# The nodes claim processors, memory and GPUs that they lack, so that a script for a real cluster runs unchanged.
_CONFIG = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmctldPidFile={folder}/head.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillOnBadExit=1
GresTypes=gpu
NodeName=gpu[01-02] CPUs=32 RealMemory=256000 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""

_BOOT = """
hostname head
mount -t tmpfs -o mode=755 none /run
mount --bind hosts /etc/hosts
mkdir /run/munge state
ip link set lo up
ip link add switch type bridge
ip address add 10.0.0.100/24 dev switch
ip link set switch up
for number in 0 1 2 3; do mknod /run/gpu$number c 1 3; done
mungekey --create --keyfile "$PWD/munge.key"
munged --force --key-file "$PWD/munge.key" --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
slurmctld -D >head.log 2>&1 &
for number in 1 2; do
  node=gpu0$number
  ip netns add $node
  ip link add $node master switch up type veth peer name eth0 netns $node
  ip -n $node address add 10.0.0.$number/24 dev eth0
  ip -n $node link set eth0 up
  ip -n $node link set lo up
  nsenter --net=/run/netns/$node unshare --uts sh -c "hostname $node && exec slurmd -D" >$node.log 2>&1 &
done
until [ "$(sinfo --noheader --format '%D %T')" = "2 idle" ]; do sleep 0.2; done
echo up
read -r _
"""


def why_no_slurm():
    if missing := [each for each in _PROGRAMS if not shutil.which(each)]:
        return f"needs {missing[0]} on the PATH, from Debian's slurm-wlm, munge and iproute2"
    if os.geteuid() != 0 or subprocess.run([*_APART, "true"], capture_output=True).returncode:
        return "needs root, and leave to make namespaces"
    return None


class Slurm:
    def __init__(self, folder):
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-3]\n")
        (folder / "hosts").write_text(_HOSTS)
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "SRUN"))}
        path = f"{Path(sys.executable).parent}:{own['PATH']}"
        self._environment = own | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen([*_APART, "bash", "-euc", _BOOT], cwd=folder, env=self._environment, **pipes)
        if not (select.select([self._holder.stdout], [], [], 60)[0] and self._holder.stdout.readline()):
            self.close()
            raise AssertionError("".join(log.read_text() for log in folder.glob("*.log")))

    def run(self, *command, **environment):
        """In the current folder, on the head node."""
        inside = f"/proc/{self._holder.pid}/ns"
        spaces = [f"--net={inside}/net", f"--mount={inside}/mnt", f"--uts={inside}/uts"]
        done = subprocess.run(
            ["nsenter", *spaces, f"--pid={inside}/pid_for_children", "env", "-C", Path.cwd(), *map(str, command)],
            env=self._environment | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def job(self, number):
        words = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.partition("=")[::2] for word in words)

    def close(self):
        self._holder.kill()  # The kernel then ends every process of its namespace.
        self._holder.communicate()
