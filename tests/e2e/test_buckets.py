"""Runs in a real S3 server. KILLS=30 makes the first test kill that many jobs."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import threading
from contextlib import closing
from pathlib import Path

import pytest
from processes import RECIPES, Cluster, Command
from s3 import BUCKET, Relay, environment_for, free_ports, require_server, serving
from steps import checkpoints, ending, facts

from stepkit.store.commits import FILES, Commits
from stepkit.store.places.lease import LeaseLost
from stepkit.store.places.place import create, place_of

FLAGS = ["--epochs", 4, "--save-every", 4, "--log-every", 1, "--keep", 2, "--best", "max:loss", "--ballast", 300_000]
TRAIN = ["train", RECIPES / "small.py", *FLAGS, "--plan", "graph", "--run-dir"]
IMPATIENT = {"AWS_MAX_ATTEMPTS": "1"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment_for(*free_ports(1)).items():
            patch.setenv(name, value)
        with serving(tmp_path_factory.mktemp("s3")) as (port, client):
            patch.setenv("AWS_ENDPOINT_URL", environment_for(port)["AWS_ENDPOINT_URL"])
            yield port, client


@pytest.fixture
def relay(server):
    with closing(Relay(server[0])) as relay:
        yield relay


@pytest.fixture(scope="module")
def unbroken(server, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("unbroken"))
        Command(*TRAIN, "run").ends_with(0)
        return ending("run")


def on_an_empty_disk(*arguments):
    import tempfile

    from stepkit.cli.main import main

    tempfile.tempdir = tempfile.mkdtemp(dir=Path.cwd(), prefix="disk-")
    return main(list(map(str, arguments)))


def job(name, relay, *flags, **environment):
    return Command(on_an_empty_disk, *TRAIN, f"s3://{BUCKET}/{name}", *flags, **relay.environment | environment)


def fetched(server, name):
    shutil.rmtree(name, ignore_errors=True)
    for key in server[1].find(f"{BUCKET}/{name}"):
        (file := Path(key).relative_to(BUCKET)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(server[1].cat_file(key))
    return name


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def kill_at(relay, start, pattern, count):
    """Starts a job, and kills it at that piece of the uploads that match."""
    pieces, is_due = itertools.count(1), threading.Event()

    def on_request(line):
        if re.match(pattern, line) and next(pieces) == count:
            is_due.set()
            command.send(signal.SIGKILL)
            return False
        return True

    relay.on_request = on_request
    command = start()
    command.ends_with(-signal.SIGKILL)
    assert is_due.is_set()


@pytest.mark.parametrize("number", range(int(os.environ.get("KILLS", 2))))
def test_killed_in_mid_upload_it_ends_as_an_unbroken_run(server, relay, unbroken, number):
    name, rng = f"killed{number}", random.Random(number)
    file, most = [("state.data", 8), ("manifest.json", 5), ("state.index", 3)][number % 3]
    pattern = rf"PUT /{BUCKET}/{name}/checkpoints/\d+/{file}"
    kill_at(relay, lambda: job(name, relay, DAWDLE="0.15"), pattern, rng.randint(most - 2, most) + 6 * (most == 8))
    saved = checkpoints(fetched(server, name))
    assert any(Path(name, "checkpoints").glob("*.partial"))
    output = job(name, relay).ends_with(0)
    assert "Warning" not in output and "Waiting" not in output
    assert f"Resuming at step {saved[-1]}," in output if saved else "Resuming" not in output
    assert ending(fetched(server, name)) == unbroken and facts(name)["status"] == "finished"


def test_an_outage_delays_saves_and_the_exit_but_not_training(server, relay, unbroken):
    command = job("outage", relay, DAWDLE="0.1", **IMPATIENT)
    command.wait_until(lambda: "epoch 1/4" in command.output)
    relay.on_request = lambda line: False
    command.wait_until(lambda: "epoch 4/4" in command.output and "Saves are delayed" in command.output)
    assert facts(fetched(server, "outage"))["status"] == "running" and "Finished" not in command.output
    relay.on_request = lambda line: True
    assert "takes saves again" in command.ends_with(0)
    assert ending(fetched(server, "outage")) == unbroken and not list(Path().glob("disk-*/stepkit-*"))


def test_a_job_that_gives_up_on_the_store_fails_and_keeps_its_work(server, relay, unbroken):
    relay.on_request = lambda line: not re.match(r"PUT \S+/state", line)
    output = job("lost", relay, STEPKIT_OUTAGE_SECONDS="0.1", **IMPATIENT).ends_with(1)
    kept = re.search(r"it is kept in (\S+)\. ", output)[1]
    assert checkpoints(kept)[-1] == 24 and "Finished" not in output
    assert not checkpoints(fetched(server, "lost")) and not facts("lost")["has_saved"]


def test_a_live_job_is_refused_and_a_frozen_one_is_replaced_and_writes_no_more(server, relay, unbroken):
    first = job("two", relay, "--epochs", 10**6, DAWDLE="0.2", STEPKIT_LEASE_SECONDS="4")
    first.wait_until(lambda: "epoch 1/" in first.output)
    assert "in use by another process" in job("two", relay).ends_with(2)
    assert '"status": "running"' in Command("show", f"s3://{BUCKET}/two", "--json", **relay.environment).ends_with(0)
    first.send(signal.SIGSTOP)
    assert "Waiting up to 4 s" in job("two", relay, "--epochs", 30, "--max-time", "5s", DAWDLE="0.1").ends_with(75)
    before = contents(fetched(server, "two"))
    first.send(signal.SIGCONT)
    assert "Another job has taken over" in first.ends_with(1)
    after = contents(fetched(server, "two"))
    assert after.items() >= before.items() and facts("two")["status"] == "paused"
    assert len(after) <= len(before) + 2  # It may have been about to send a renewal, and a file of a new name.


def test_the_store_itself_refuses_a_second_creation_and_a_late_upload(server):
    create(file := place_of(f"s3://{BUCKET}/once"), b"first")
    with pytest.raises(FileExistsError):
        create(file, b"second")
    assert file.read_bytes() == b"first"

    def fence():
        if file.read_bytes() == b"successor":
            raise LeaseLost
        file.write_bytes(b"successor")  # Just after the check.

    Path("late").write_bytes(b"late")
    with pytest.raises(LeaseLost):
        file.update(Path("late"), fence)
    assert file.read_bytes() == b"successor"


def test_a_step_is_saved_twice_in_several_parts(server):
    commits = Commits(place_of(f"s3://{BUCKET}/twice"))
    for content in (b"first", b"second" * 18_000_000):
        for name in FILES:
            Path(name).write_bytes(content if name == FILES[-1] else content[:6])
        commits.commit(Path(), 3)
    assert sorted(commits.path.files()) == sorted(f"000000003/{name}" for name in FILES)
    (commits.folder_of(3) / FILES[-1]).download(Path("back"))
    assert Path("back").read_bytes() == content


def test_a_store_that_cannot_be_asked_is_never_taken_for_an_empty_one(server, relay):
    job("asked", relay, "--epochs", 1).ends_with(0)
    before, url = server[1].find(BUCKET), f"s3://{BUCKET}/asked"
    nowhere = environment_for(*free_ports(1))
    relay.on_request = lambda line: "prefix=asked%2Fcheckpoints" not in line
    direct = environment_for(server[0]) | IMPATIENT
    cases = [
        ("s3://absent/run", {}, 2, "no bucket that exists"),
        (url, {"AWS_SECRET_ACCESS_KEY": "wrong"}, 2, "refuses access"),
        (url, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, 2, "refuses access"),
        (f"s3://key:hunter2/hunter3@{BUCKET}/asked", {}, 2, "Keys belong in the environment"),
        (url, nowhere, 1, "cannot be reached"),
        (url, relay.environment, 1, "cannot be reached"),
    ]
    for place, changes, code, message in cases:
        output = Command(*TRAIN, place, **direct | changes).ends_with(code)
        assert message in output and "Traceback" not in output and "hunter" not in output
    assert server[1].find(BUCKET) == before and not server[1].exists("absent")


def test_the_other_commands_take_urls(server, relay):
    Path("job.toml").write_text(f"run-dir = 's3://{BUCKET}/tools'")
    Command(*TRAIN[:-1], "--config", "job.toml", **relay.environment).ends_with(0)
    url, out = f"s3://{BUCKET}/tools", f"s3://{BUCKET}/out"

    def command(*arguments, code=0):
        return Command(*arguments, **relay.environment).ends_with(code)

    shown = json.loads(command("show", url, "--json"))["runs"][0]
    assert (shown["run"], shown["checkpoints"]) == (url, checkpoints(fetched(server, "tools")))
    assert command("eval", url, "--best") == command("eval", "tools", "--best")
    assert f"Wrote {out}/model.keras" in command("export", f"{url}/checkpoints/000000024", "--out", out)
    assert "Restored from s3://" in command(*TRAIN, "second", "--epochs", 0, "--init-from", url)


def serve_the_workers():
    """In their own network."""
    Path("server").mkdir()
    os.environ.update(environment_for(*free_ports(1)))
    with serving(Path("server").absolute()) as (port, client):
        relay = Relay(port)
        relay.on_request = lambda line: not (line.startswith("PUT") and "12/state" in line and Path("down").exists())
        Path("port.partial").write_text(json.dumps(relay.environment))
        Path("port.partial").rename("port")
        while not Path("done").exists():
            threading.Event().wait(0.1)
        fetched((port, client), "run")


def test_workers_continue_from_the_bucket_and_only_the_chief_needs_keys():
    require_server()
    if not shutil.which("unshare") or not (cluster := Cluster()).is_up:
        pytest.skip("needs leave to make a network of its own")
    with closing(cluster):
        host = cluster.worker(0, serve_the_workers)
        try:
            host.wait_until(Path("port").exists)
            keys = json.loads(Path("port").read_text()) | IMPATIENT
            Path("down").touch()
            for run_dir, epochs in (("unbroken", 2), (f"s3://{BUCKET}/run", 1), (f"s3://{BUCKET}/run", 2)):
                arguments = [*TRAIN, run_dir, "--epochs", epochs, "--peer-timeout", 10]
                workers = [
                    cluster.worker(0, *arguments, **keys),
                    cluster.worker(1, *arguments, **keys | {"AWS_SECRET_ACCESS_KEY": "wrong"}),
                ]
                if epochs == 2 and run_dir != "unbroken":  # An outage at the end, for longer than peer_timeout.
                    workers[0].wait_until(lambda chief=workers[0]: "Saves are delayed" in chief.output)
                    threading.Event().wait(13)
                    Path("down").unlink()
                outputs = [each.ends_with(0) for each in workers]
        finally:
            Path("done").touch()
            host.ends_with(0)
    ours, right = ending("run"), ending("unbroken")
    assert "Resuming at step 6," in outputs[0] and ours | {"progress": None} == right | {"progress": None}
