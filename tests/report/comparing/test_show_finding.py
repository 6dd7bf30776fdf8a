"""Which runs the names on the command line lead to."""

import json
import threading
from pathlib import Path

import pytest
from made_runs import make_grid, make_run, shade

from stepkit.cli.main import main
from stepkit.report import overview
from stepkit.report.comparing import finding
from stepkit.store.places.place import files_in, place_of


@pytest.fixture
def found(capsys):
    def shown(*arguments, code=0):
        assert main(["show", *map(str, arguments), "--json"]) == code
        out, err = capsys.readouterr()
        return [run["run"] for run in json.loads(out)["runs"]] if out else None, err

    return shown


@pytest.fixture(autouse=True)
def runs(in_scratch_folder):
    make_run("runs/gan", {"loss": [1.0]}, samples={"fake": {1: shade(7)}})
    make_grid("runs/sweep", 11)
    Path("runs/sweep/sweep.json").write_text("{}")
    Path("runs/notes.txt").touch()
    Path("runs/empty").mkdir()


TRIALS = [f"runs/sweep/trial-{index}" for index in range(11)]


def test_a_glob_may_match_files_and_folders_of_runs(found):
    Path("runs/gone").symlink_to("nowhere")
    Path("runs/loop").symlink_to("loop")
    names, said = found(*sorted(Path("runs").iterdir()))
    assert names == ["runs/gan", *TRIALS]
    assert said == "Left out what is no run: runs/empty, runs/gone, runs/loop, runs/notes.txt\n"


def test_a_folder_stands_for_the_runs_inside_it(found):
    make_run("runs/.hidden", {})
    make_run("runs/gan/inner", {})
    assert found("runs/sweep") == found("runs/sweep/") == (TRIALS, "")
    assert found("./*") == found("runs/gan", "runs") == (["runs/gan", *TRIALS], "")
    assert found("runs/sweep/*-1*") == (["runs/sweep/trial-1", "runs/sweep/trial-10"], "")


def test_alone_a_folder_of_runs_is_an_error_however_deep_they_lie(found):
    said = found("runs", code=2)[1]
    assert "These inside it are: runs/gan, runs/sweep/trial-0, " in said and "2 more. To see all, give runs/*" in said
    make_run("projects/faces/gan", {})
    assert "These inside it are: projects/faces/gan. To see all, give projects/*" in found("projects", code=2)[1]


def test_a_sweep_with_no_run_yet_is_named_as_a_sweep(found):
    Path("runs/empty/sweep.json").write_text("{}")
    assert "No trial of the sweep runs/empty has begun to train" in found("runs/empty", code=2)[1]


def test_a_mistyped_name_and_a_lack_of_runs_are_errors(found):
    for names, message in [
        (["runs/gan", "runs/swep"], "runs/swep does not exist"),
        (["~no-such-user/gan"], "~no-such-user/gan does not exist"),
        (["runs/gan", "runs/x*"], "runs/x* does not exist"),
        (["runs/notes.txt", "runs/empty"], "runs/notes.txt is not a stepkit run"),
    ]:
        printed, said = found(*names, code=2)
        assert printed is None and message in said


def test_a_run_that_cannot_be_read_is_an_error_that_hides_no_other(found):
    Path("runs/gan/run.json").write_text('{"stepkit"')
    names, said = found("runs/gan", "runs/sweep", code=2)
    assert names == TRIALS and "runs/gan/run.json cannot be read" in said
    assert found("runs/gan", code=2) == (None, said)


def test_a_folder_that_may_not_be_read_is_told_of(found, monkeypatch):
    def refusing(read):
        def guarded(place):
            if place.name in ("gan", "lost+found"):
                raise PermissionError(13, "Permission denied")
            return read(place)

        return guarded

    Path("runs/lost+found").mkdir()
    monkeypatch.setattr(finding, "is_run", refusing(finding.is_run))
    monkeypatch.setattr(finding, "overview_of", refusing(finding.overview_of))
    names, said = found("runs/gan", "runs", code=2)
    assert names == TRIALS and "runs/gan cannot be read" in said and "lost+found" not in said


def test_the_leases_of_live_runs_are_watched_at_the_same_time(found, monkeypatch):
    for index in range(10):
        make_run(f"live/{index}", {}, status="running")
    meeting = threading.Barrier(10, timeout=60)
    monkeypatch.setattr(overview, "is_in_use", lambda run: meeting.wait() >= 0)
    assert len(found("live/*")[0]) == 10


def test_runs_and_their_page_at_a_url(found, tmp_path):
    pytest.importorskip("fsspec")
    store = place_of(url := f"memory:/{tmp_path}")
    for name in files_in(Path("runs")):
        (store / "runs" / name).upload(Path("runs", name))
    expected = [f"{url}/{name}" for name in ("runs/gan", *TRIALS)]
    assert found(f"{url}/runs/gan", f"{url}/runs") == (expected, "") and found(f"{url}/runs/*")[0] == expected
    assert "does not exist" in found(f"{url}/rnus", code=2)[1]
    for _ in range(2):
        assert "Wrote" in found(f"{url}/runs/*", "--html", f"{url}/report.html")[1]
    assert b"data:image/png" in (store / "report.html").read_bytes()
    assert "is not a page" in found(f"{url}/runs/*", "--html", f"{url}/runs/gan/run.json", code=2)[1]
