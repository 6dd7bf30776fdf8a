"""Tasks that have SLURM's variables, on loopback and with no SLURM: those that are late, absent or independent."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing

import tensorflow as tf
from processes import PATIENCE_SECONDS, RECIPES, Command
from steps import facts

from stepkit.children.child import Child
from stepkit.distribute import devices
from stepkit.distribute.clusters import cluster as clusters
from stepkit.distribute.clusters import roll, srun


def variables(rank, count=2, step=0, host="127.0.0.1"):
    of_step = {"ID": step, "NUM_TASKS": count, "TASKS_PER_NODE": count, "NODELIST": host}
    named = {"JOB_ID": 7, "PROCID": rank} | {f"STEP_{name}": value for name, value in of_step.items()}
    return {f"SLURM_{name}": str(value) for name, value in named.items()}


def task(rank, job="same", patience=PATIENCE_SECONDS, mode="", **layout):
    command = [sys.executable, RECIPES / "signing_in.py", job, str(patience)]
    environment = os.environ | variables(rank, **layout) | {"STEPKIT_SRUN": mode}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def said(process):
    return process.communicate(timeout=PATIENCE_SECONDS)[0]


def steps_share_a_host_and_its_ports():
    """One port of the first step has a program that says nothing, and the next has the roll of another step."""
    silent, taken, *_ = roll.ports_of("7.0.0")
    with socket.create_server(("127.0.0.1", silent)):
        roll.ports_of = lambda step: [taken]
        roll.keep_roll(srun.Task("6.0.0", 0, 2, "127.0.0.1", "127.0.0.1", True, ""))
        found = [json.loads(said(each))[2] for each in [task(rank, step=step) for rank in (1, 0) for step in (0, 1)]]
    assert [each["index"] for each in found] == [1, 1, 0, 0]
    first, second, first_again, second_again = (each["addresses"] for each in found)
    assert (first, second) == (first_again, second_again) and len({*first, *second}) == 4


def nobody_waits_for_ever():
    alone = [task(0, patience=1, step=2), task(1, patience=1, step=3)]
    demanding = [task(0, patience=1, mode="together", step=4), task(1, patience=1, mode="together", step=5)]
    two_of_three = [task(rank, patience=10, count=3, step=6) for rank in (0, 1)]
    for each, why in zip(alone, ("nothing was heard from task 1", "answers at none of the ports"), strict=True):
        assert "trains by itself" in (output := said(each)) and why in output and each.returncode == 0
    for each in demanding + two_of_three:
        assert "RunFailed: The workers of srun did not all connect" in said(each)


def the_roll_is_called():
    nobody_waits_for_ever()
    steps_share_a_host_and_its_ports()


def test_the_roll_outlasts_taken_ports_and_absent_tasks(cluster):
    cluster.worker(0, the_roll_is_called).ends_with(0)


def test_tasks_with_their_own_folders_train_their_own_runs(cluster):
    arguments = ["train", RECIPES / "small.py", "--epochs", 1, "--plan", "eager", "--run-dir"]
    tasks = [cluster.worker(0, *arguments, f"run{rank}", TF_CONFIG="", **variables(rank)) for rank in (0, 1)]
    for rank, each in enumerate(tasks):
        assert "srun" not in each.ends_with(0)
        assert (facts(f"run{rank}")["devices"], facts(f"run{rank}")["status"]) == ("cpu", "finished")


def report_the_cluster(report):
    report(clusters.find_cluster("auto", lambda: "same", 0))


def a_child_is_alone():
    with closing(Child(report_the_cluster)) as child:
        assert child.turn() is None


def test_a_child_of_a_tool_joins_no_cluster(cluster):
    cluster.worker(0, a_child_is_alone, TF_CONFIG="", STEPKIT_SRUN="together", **variables(0)).ends_with(0)


def start_on_pretended_gpus():
    """In a process that has not started TensorFlow."""
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(4)]
    shown = []
    tf.config.get_visible_devices = lambda kind: gpus
    tf.config.get_logical_device_configuration = lambda device: None
    tf.config.experimental.set_memory_growth = lambda gpu, on: None
    tf.config.set_visible_devices = lambda chosen, kind: shown.append(chosen)
    devices.connect = lambda cluster, seconds: None
    srun.find_workers = lambda name_job, seconds: srun.Membership(["127.0.0.1:1", "127.0.0.1:2"], 1, (1, 2))
    for asked in ("auto", "gpu:0,1"):
        devices.start(asked, 1, cluster=clusters.find_cluster(asked, lambda: "same", 0))
    assert shown == [gpus[2:], gpus[:2]]


def test_a_task_takes_its_share_of_the_gpus_unless_it_names_some():
    Command(start_on_pretended_gpus).ends_with(0)
