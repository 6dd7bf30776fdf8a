"""The SLURM script and the Kubernetes file of the docs, and the workers of a real `srun`."""

import json
import re
import time
from pathlib import Path

import pytest
from processes import PATIENCE_SECONDS, RECIPES, ROOT
from slurm_cluster import Slurm, why_no_slurm
from steps import ending, facts

from stepkit.distribute.clusters.cluster import find_cluster

SIGN_IN = f"python {RECIPES / 'signing_in.py'}"
# It cannot finish before the signal, which is ready for it once the file `training` is there.
WAITS_FOR_A_SIGNAL = """
import dataclasses, os, pathlib, signal, time

def wait(step, epoch):
    if epoch.number == 1 and os.environ["SLURM_JOB_NAME"] == "job.sh":
        heard, stepkits = [], signal.getsignal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, lambda *given: heard.append(stepkits(*given)))
        pathlib.Path(f"training{os.environ['SLURM_PROCID']}").write_text(os.environ["SLURM_CPUS_ON_NODE"])
        while not heard:
            time.sleep(0.1)

recipe = dataclasses.replace(recipe, hooks=[wait], options=stepkit.Options(epochs=3, plan="graph"))
"""


def documented(language):
    (text,) = re.findall(f"```{language}\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    return text


@pytest.fixture
def slurm(tmp_path_factory):
    if why := why_no_slurm():
        pytest.skip(why)
    made = Slurm(tmp_path_factory.mktemp("slurm"))
    yield made
    made.close()


def test_the_script_is_signalled_and_requeued_and_ends_as_an_unbroken_run(slurm):
    def wait_until(condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline and slurm.job(job)["JobState"] != "FAILED", log.read_text()
            time.sleep(0.5)

    Path("recipes").mkdir()
    Path("recipes/gan.py").write_text((RECIPES / "small.py").read_text() + WAITS_FOR_A_SIGNAL)
    Path("job.sh").write_text(documented("sh"))
    job = slurm.run("sbatch", "--parsable", "job.sh").strip()
    log = Path(f"slurm-{job}.out")
    wait_until(lambda: len(list(Path().glob("training?"))) == 2)
    slurm.run("scontrol", "update", f"job={job}", "EndTime=now+150")
    # SLURM looks at time limits twice a minute. Meanwhile a second job shares the nodes, with no script at all.
    unbroken = "srun --nodes=2 --ntasks-per-node=1 stepkit train recipes/gan.py --run-dir unbroken --save-every 10m"
    assert "cpu on each of 2 workers" in slurm.run(*unbroken.split())
    wait_until(lambda: slurm.job(job)["Restarts"] == "1")
    slurm.run("scontrol", "update", f"job={job}", "TimeLimit=240")
    wait_until(lambda: slurm.job(job)["JobState"] == "COMPLETED")

    assert re.search(r"Paused by SIGUSR1 at step 6\b.*Resuming at step 6,", log.read_text(), re.DOTALL), log.read_text()
    assert facts("runs/gan")["devices"] == "cpu on each of 2 workers" and Path("training1").read_text() == "16"
    assert ending("runs/gan") == ending("unbroken")


def test_tasks_find_each_other_however_srun_lays_them_out(slurm):
    def found(flags, job="same", **environment):
        output = slurm.run("srun", "--quiet", *flags.split(), "sh", "-c", f"{SIGN_IN} {job} 60", **environment)
        ranks, hosts, memberships = zip(*sorted(map(json.loads, output.splitlines())), strict=True)
        if not any(memberships):
            return None
        (addresses,) = {tuple(each["addresses"]) for each in memberships}
        assert tuple(each["index"] for each in memberships) == ranks and len(set(addresses)) == len(ranks)
        assert tuple(each.partition(":")[0] for each in addresses) == hosts
        return " ".join(
            "{}:{}/{}".format(host[-1], *each["gpu_share"]) for host, each in zip(hosts, memberships, strict=True)
        )

    Path("hosts").write_text("gpu02\ngpu01\ngpu02\n")
    assert found("-N2 -n3 --gpus-per-node=4") == "1:0/2 1:1/2 2:0/1"
    assert found("-N2 -n4 --distribution=cyclic --gpus-per-task=2") == "1:0/1 2:0/1 1:0/1 2:0/1"
    assert found("-n3 --distribution=arbitrary", SLURM_HOSTFILE="hosts") == "2:0/2 1:0/1 2:1/2"
    assert found("-n2 --nodelist=gpu02", "$SLURM_PROCID", STEPKIT_SRUN="together") == "2:0/2 2:1/2"
    assert found("-N2 -n4", "$SLURM_PROCID") is None and found("-n1") is None
    # A batch script is alone, even with the variables of a task that submitted it.
    slurm.run("srun", "-N2", "-n2", "sbatch", "--wait", "-N2", "-n4", "--output=%j.out", f"--wrap={SIGN_IN} same 5")
    assert [each.read_text() for each in Path().glob("*.out")] == ['[0, "gpu01", null]\n'] * 2


def test_the_kubernetes_file_fits_the_schema_and_a_faulty_one_does_not():
    schema, yaml = pytest.importorskip("kubernetes_validate.utils"), pytest.importorskip("yaml")
    text = documented("yaml")
    for version in ("1.31", schema.latest_version()):
        assert [each["kind"] for each in yaml.safe_load_all(text) if schema.validate(each, version, strict=True)] == [
            "Service",
            "Job",
        ]
    for right, wrong in [
        ("onPodConditions", "onPodCondition"),
        ("completions: 2", "completions: two"),
        ('"True"', "True"),
    ]:
        _, job = yaml.safe_load_all(text.replace(right, wrong))
        with pytest.raises(schema.ValidationError):
            schema.validate(job, "1.31", strict=True)


def test_the_kubernetes_file_names_its_own_pods_and_outlasts_evictions(monkeypatch):
    service, job = pytest.importorskip("yaml").safe_load_all(documented("yaml"))
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    assert pod["subdomain"] == service["metadata"]["name"] and service["spec"]["selector"] == {"job-name": name}
    indices = range(job["spec"]["completions"])
    for index in indices:
        monkeypatch.setenv("TF_CONFIG", pod["containers"][0]["env"][-1]["value"].replace("$(INDEX)", str(index)))
        cluster = find_cluster("auto", lambda: None, 0)
        assert (cluster.index, cluster.addresses) == (
            index,
            [f"{name}-{each}.{pod['subdomain']}:2222" for each in indices],
        )
    first = job["spec"]["podFailurePolicy"]["rules"][0]  # The first that matches counts.
    assert (first["action"], first["onPodConditions"][0]["type"]) == ("Ignore", "DisruptionTarget")
