"""The commit rule and the lease, on a disk, an object store and a remote file system with folders."""

import itertools
import json
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from stepkit import Options, StepkitError
from stepkit.base.urls import without_secrets, without_secrets_of
from stepkit.store.commits import FILES, Commits
from stepkit.store.places.holders import holder_of, is_held
from stepkit.store.places.lease import InUse, Lease, LeaseLost
from stepkit.store.places.place import create, files_in, overwrite, place_of
from stepkit.store.places.remote import Remote


@pytest.fixture(params=["disk", "objects", "folders"])
def place(request, tmp_path):
    if request.param == "disk":
        return tmp_path
    pytest.importorskip("fsspec")
    return Remote.at(f"{'memory' if request.param == 'objects' else 'file'}://{tmp_path}")


class Killed(Exception):
    pass


def save(commits, step, content):
    is_local = isinstance(commits.path, Path)
    source = Path(f"{commits.folder_of(step)}.partial") if is_local else Path("outbox")
    source.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (source / name).write_bytes(content)
    commits.commit(source, step)
    commits.rotate(1, spare=())


def newest(commits):
    return {(commits.folders()[-1] / name).read_bytes() for name in FILES}


@pytest.mark.parametrize("step", [3, 6])
def test_a_kill_before_any_change_leaves_a_whole_checkpoint_and_no_debris(place, step):
    outcomes = []
    for count in itertools.count():
        changes = itertools.count()

        def fence(changes=changes, count=count):
            if next(changes) == count:
                raise Killed

        commits = Commits(place / f"run{count}")
        save(commits, 3, b"old")
        with suppress(Killed):
            save(Commits(commits.path, fence), step, b"new")
        outcomes.append(found := newest(commits))
        commits.tidy()
        assert newest(commits) == found and commits.folders()[-1].name.isdigit()
        save(commits, 9, b"next")
        assert sorted(files_in(commits.path)) == sorted(f"000000009/{name}" for name in FILES)
        if next(changes) <= count:
            break
    assert [each for each, _ in itertools.groupby(outcomes)] == [{b"old"}, {b"new"}]


def from_another_machine(place, number, seconds):
    create(place / ".lease" / str(number), json.dumps({"machine": "other", "pid": 1, "seconds": seconds}).encode())


def test_a_lease_refuses_while_it_is_renewed_and_leaves_no_trace(place, monkeypatch):
    monkeypatch.setenv("STEPKIT_LEASE_SECONDS", "5")
    first = Lease(lambda: place, "run")
    with pytest.raises(InUse):
        Lease(lambda: place, "run")
    assert is_held(place)
    first.release()
    assert not is_held(place) and not files_in(place)
    with pytest.raises(LeaseLost):
        first.require()


@pytest.mark.slow(every_version=True)
def test_a_dead_lease_is_waited_out_by_one_of_many(place):
    from_another_machine(place, 1, seconds=0.3)
    assert not is_held(place)
    leases, began = [], time.monotonic()

    def contend():
        with suppress(InUse):
            leases.append(Lease(lambda: place, "run"))

    # A file system with folders has no conditional write to decide a tie.
    count = 1 if isinstance(place, Remote) and not place.is_object else 4
    threads = [threading.Thread(target=contend) for _ in range(count)]
    for call in (threading.Thread.start, threading.Thread.join):
        list(map(call, threads))
    assert len(leases) == 1 and time.monotonic() - began > 0.3 and files_in(place) == [".lease/2"]
    leases[0].release()
    assert holder_of(place).number == 2 and holder_of(place).has_left


def test_a_holder_that_was_replaced_changes_nothing_even_after_the_successor_has_left(place):
    lease = Lease(lambda: place, "run")
    from_another_machine(place, 2, seconds=1)
    (place / ".lease/1").unlink()
    overwrite(place / ".lease/2", b'{"released": true}')
    with pytest.raises(LeaseLost, match="taken over run"):
        lease.require(asking=True)
    lease.release()
    assert files_in(place) == [".lease/2"]


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("s3://bucket/runs/lr@2", "s3://bucket/runs/lr@2"),
        ("sftp://host:22/runs/a@b", "sftp://host:22/runs/a@b"),
        ("sftp://me:p@ssword@host:22/runs", "sftp://***@host:22/runs"),
        ("s3://AKIA:ab/cdefgh+ij@bucket/runs", "s3://***@bucket/runs"),
        ("https://a-token@host/model.keras?sig=abc&se=1", "https://***@host/model.keras?***"),
    ],
)
def test_secrets_are_hidden(url, public):
    assert without_secrets(f"Could not open {url}. Try again.") == f"Could not open {public}. Try again."
    assert without_secrets_of(url, f"run_dir={url!r}") == f"run_dir={public!r}"
    assert public in str(StepkitError(url))


def test_a_url_that_cannot_be_opened_says_why(monkeypatch):
    assert place_of(Path("a b").absolute().as_uri()) == Path("a b").absolute()
    with pytest.raises(StepkitError, match="lost a slash") as raised:
        Options(run_dir=Path("sftp://me:password@host/run"))
    assert "password" not in str(raised.value)
    pytest.importorskip("fsspec")
    for url, message in [("memroy://run", "Did you mean 'memory'"), ("simplecache::memory://run", "cache")]:
        with pytest.raises(StepkitError, match=message):
            place_of(url)
    monkeypatch.setitem(sys.modules, "paramiko", None)
    with pytest.raises(StepkitError, match=r'Run: pip install "fsspec\[sftp\]"'):
        place_of("sftp://127.0.0.1/run")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    for url, extra in [("s3://bucket/run", "s3"), ("memory://run", "remote")]:
        with pytest.raises(StepkitError, match=rf'Run: pip install "stepkit\[{extra}\]"'):
            place_of(url)
