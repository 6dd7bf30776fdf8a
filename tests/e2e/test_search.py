"""`stepkit sweep --trials N`, with the real Optuna."""

import sys
from pathlib import Path

import pytest
import sweeping
from sweeping import starts, statuses, val_loss

FOLDER = Path("runs/bowl-sweep")

sweep = sweeping.sweep


@pytest.fixture
def optuna():
    return pytest.importorskip("optuna", reason="needs the extra optuna")


def studies(optuna, folder=FOLDER):
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(folder / "study.journal")))
    return [optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)]


def test_without_optuna_the_error_names_the_extra(sweep, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    sweep("--lr 0..1 --trials 2", code=2)
    assert 'pip install "stepkit[optuna]"' in sweep.said and not FOLDER.exists()


@pytest.mark.extras
def test_a_search_prunes_and_is_the_same_if_it_is_cut_short(sweep, optuna):
    line = "--lr log:1e-3..0.4 --epochs 3 --trials"
    whole = sweep(f"{line} 8 --run-dir whole")
    (study,) = studies(optuna, Path("whole"))
    assert len(whole["trials"]) == 8 and {each.state.name for each in study.trials} == {"COMPLETE", "PRUNED"}
    lr = max(each["values"]["lr"] for each in whole["trials"])
    assert whole["best"]["value"] == val_loss(lr, 3) == study.best_value and f"--lr {lr} " in whole["command"]

    sweep(f"{line} 2")
    assert "paused" in statuses(sweep(f"{line} 8 --max-time 0.001s", code=75)).values()
    with (FOLDER / "study.journal").open("a") as journal:  # As a kill within a write leaves it.
        journal.write('{"op_code": 8, "wor')
    (FOLDER / "study.journal.lock").symlink_to("study.journal")
    sweep(f"{line} 8")
    (broken,) = studies(optuna)
    assert [(each.params, each.state, each.value) for each in broken.trials] == [
        (each.params, each.state, each.value) for each in study.trials
    ]
    before = len(starts())
    assert sweep(f"{line} 8")["best"]["name"] == whole["best"]["name"] and len(starts()) == before == 17


@pytest.mark.extras
def test_a_pruned_trial_is_ended_and_stays_so(sweep, optuna):
    """The edit makes the sixth trial lag behind."""
    sweep("--note a b c d e --trials 5 --epochs 12 --jobs 2")
    Path("bowl.py").write_text(Path("bowl.py").read_text().replace("SGD(config.lr)", "SGD(0.001)"))
    Path("dawdle").touch()
    for _ in range(2):
        last = sweep("--note a b c d e f --trials 6 --epochs 12")["trials"][-1]
        assert (last["name"], last["status"], last["rank"], len(starts())) == ("note=f", "pruned", None, 6)
        assert last["epochs"] < 12
    Path("dawdle").unlink()
    assert set(statuses(sweep("--note a b c d e f --trials 6 --epochs 12 --no-prune")).values()) == {"finished"}
    assert len(starts()) == 7


@pytest.mark.extras
def test_each_proposal_gets_every_seed_and_a_small_space_runs_out(sweep, optuna):
    report = sweep("--batches 1..2 --seed 0 4 --trials 9 --jobs 2 --epochs 1 --best max:val_loss")
    assert [(each["values"], each["count"]) for each in report["groups"]] == [({"batches": 1}, 2), ({"batches": 2}, 2)]
    assert studies(optuna)[0].best_value == val_loss(0.25, 1, seed=2) and len(starts()) == 4
    longer = sweep("--batches 2..9 --seed 0 4 --trials 1 --jobs 2 --epochs 2")
    assert [(each["values"], each["min"]) for each in longer["groups"]] == [({"batches": 2}, val_loss(0.25, 4))]
    assert sweep.said.count("continued") == 2
    sweep("--seed 0 4 --trials 9", code=2)
    assert "nothing to search" in sweep.said


@pytest.mark.extras
def test_a_failed_trial_is_tried_again_and_a_diverged_one_counts_as_the_worst(sweep, optuna):
    line = "--lr 0.1 1e30 --fault raise --trials 2 --jobs 2"
    assert set(statuses(sweep(line, code=1)).values()) == {"failed"}
    Path("mended").touch()
    for _ in range(2):
        assert statuses(sweep(line)) == {"lr=0.1": "finished", "lr=1e+30": "diverged"} and len(starts()) == 4
    told = {each.params["lr"]: each.value for each in studies(optuna)[0].trials}
    assert told == {"0.1": val_loss(0.1, 2), "1e+30": float("inf")}
