"""What SLURM's variables say, with no SLURM and no network."""

import os
from pathlib import Path

import pytest
from steps import Line, fit, floats

import stepkit
from stepkit import StepkitError
from stepkit.distribute.clusters import srun
from stepkit.distribute.clusters.slurm import expand_counts, expand_hosts, read_task
from stepkit.driver.startup.same_job import name_job
from stepkit.training.resolving import resolve

BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "7", "SLURM_PROCID": "0", "SLURM_JOB_NODELIST": "n[1-4]"}
STEP = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "n[1-4]",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
}


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("one", "one"),
        ("b2,a1", "b2 a1"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[098-100,007],big", "n098 n099 n100 n007 big"),
        ("a[8-010] b[1,03]", "a8 a9 a10 b1 b03"),
        ("r[1-2]n[08-09],c", "r1n08 r1n09 r2n08 r2n09 c"),
        ("gpu-a_[1,3]-ib.site", "gpu-a_1-ib.site gpu-a_3-ib.site"),
        ("10.0.0.[1-2],[5-6]", "10.0.0.1 10.0.0.2 5 6"),
    ],
)
def test_host_lists(text, hosts):
    assert expand_hosts(text) == hosts.split()


def test_tasks_fill_the_hosts_in_blocks_unless_slurm_says_where_they_are():
    assert expand_counts("2(x3),1,12(x2)") == [2, 2, 2, 1, 12, 12]
    tasks = [read_task(STEP | {"SLURM_PROCID": str(rank)}) for rank in range(7)]
    assert [each.host for each in tasks] == ["n1", "n1", "n2", "n2", "n3", "n3", "n4"]
    assert [each.rank for each in tasks if each.is_first_on_host] == [0, 2, 4, 6]
    cyclic = read_task(STEP | {"SLURM_PROCID": "1", "SLURM_NODEID": "1", "SLURM_LOCALID": "0"})
    assert (cyclic.host, cyclic.first_host, cyclic.is_first_on_host) == ("n2", "n1", True)
    assert read_task(STEP | {"SLURM_NODEID": "0", "SLURMD_NODENAME": "n3"}).host == "n3"  # A heterogeneous job.


def test_each_job_step_and_restart_has_its_own_name():
    changes = [{}, {"SLURM_JOB_ID": "8"}, {"SLURM_STEP_ID": "1"}, {"SLURM_RESTART_COUNT": "1"}]
    assert len({read_task(STEP | each).step for each in changes}) == 4


@pytest.mark.parametrize(
    "variables",
    [
        BATCH,
        STEP | {"SLURM_STEP_NUM_TASKS": "1"},
        STEP | {"SLURM_STEP_ID": "4294967290"},
        STEP | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "1"},
        STEP | {"STEPKIT_SRUN": " Apart", "SLURM_PROCID": "odd"},
        STEP | {"STEPKIT_SRUN": "together", "TF_CONFIG": "{}"},
    ],
)
def test_these_train_alone_and_say_nothing(monkeypatch, caplog, variables):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.setattr(srun, "roll", None)
    assert fit(Line, [floats(1, 3)], run_dir="run", plan="eager").step.w.numpy() == -2
    assert "srun" not in caplog.text


def test_with_no_folder_each_task_trains_alone_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", os.environ | STEP)
    monkeypatch.setattr(srun, "roll", None)
    monkeypatch.setattr(srun, "_settled", {})
    assert [fit(Line, [floats(1, 3)], plan="eager").step.w.numpy() for _ in range(2)] == [-2, -2]
    assert caplog.text.count("Each of srun's 7 tasks trains by itself") == 1


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *(("SLURM_STEP_NODELIST", each, "no list of hosts") for each in ("n[1-4", "n[4-1]", "n[a-d]", "n[]", ",")),
        *(("SLURM_STEP_NODELIST", each, "no list of hosts") for each in ("n[0-999999999999]", "[0-9999]" * 4)),
        *(("SLURM_STEP_TASKS_PER_NODE", each, "no list of counts") for each in ("2(3),1", "2(x0)", "0", "2,,1")),
        ("SLURM_STEP_TASKS_PER_NODE", "4,3", "the number of hosts in SLURM_STEP_NODELIST is 4"),
        ("SLURM_STEP_NUM_TASKS", "8", "adds up to 7"),
        ("SLURM_STEP_NODELIST", "", "not set"),
        ("SLURM_PROCID", "", "not set"),
        ("SLURM_PROCID", "-1", "no whole number"),
        ("SLURM_PROCID", "7", "the step has 7 tasks"),
        ("SLURM_NODEID", "4", "the number of hosts in SLURM_STEP_NODELIST is 4"),
        ("STEPKIT_SRUN", "yes", "Give together"),
    ],
)
def test_odd_variables_are_named(monkeypatch, name, value, message):
    monkeypatch.setattr(os, "environ", os.environ | STEP | {name: value})
    monkeypatch.setattr(srun, "roll", None)
    with pytest.raises(StepkitError, match=f"^{name} is .*{message}"):
        fit(Line, [floats(1)], run_dir="run")
    assert not Path("run").exists()


def test_a_job_is_named_by_what_all_its_workers_share(monkeypatch):
    def name(config=None, source=None, **options):
        parts = resolve(stepkit.Recipe(Line, [], config), source)
        return name_job(parts, stepkit.Options(**{"run_dir": "run", **options}))

    assert name() == name(run_dir=Path("run").absolute()) == name(devices="gpu:1", threads=3)
    names = [name(), name(run_dir="other"), name(seed=1), name({"rate": 1}), name(source=Path("gan.py"))]
    monkeypatch.chdir("..")
    assert len({*names, name()}) == 6 and name(run_dir=None) is None


@pytest.mark.parametrize(
    ("gpus", "shares"), [(4, [[0, 1, 2, 3]]), (4, [[0, 1], [2, 3]]), (4, [[0], [1], [2]]), (2, [[0], [1], [0]])]
)
def test_tasks_that_see_the_same_gpus_divide_them(gpus, shares):
    assert [srun.share_of(list(range(gpus)), place, len(shares)) for place in range(len(shares))] == shares
