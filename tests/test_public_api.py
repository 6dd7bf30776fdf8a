"""What users' programs rely on. Add to these lists; never change or drop an entry."""

import inspect
import re

import pytest
from processes import ROOT

import stepkit
from stepkit.base.recipe_files import shipped_recipes
from stepkit.checking.findings import CHECKS
from stepkit.cli import exits
from stepkit.cli.main import COMMANDS, main

SIGNATURES = {
    "Arrays": "(arrays, batch_size, *, shuffle=True, drop_remainder=False)",
    "EachPass": "(make)",
    "Epoch": "(number, iteration, metrics, history, run_dir)",
    "Mean": "(scalar)",
    "Options": (
        "(*, epochs=None, steps=None, steps_per_epoch=None, eval_steps=None, seed=0, run_dir=None, devices='auto', "
        "plan='auto', threads=None, precision=None, deterministic=False, batch_norm='synced', restore=None, "
        "init_from=None, save_every=None, log_every=None, keep=5, best=None, patience=None, max_time=None, "
        "peer_timeout='5m', fresh=False, allow_changes=False, fused_kernels=True, prefetch=None, watch=False, "
        "silence=None, log=None)"
    ),
    "OwnRows": "(batches, load)",
    "Recipe": "(step, data, config=None, eval_data=None, hooks=(), loggers=(), options=<factory>, callbacks=())",
    "Run": "(step, dir, status, history)",
    "RunInfo": "(id, name, dir, config, options, iteration, earlier)",
    "Stop": "(reason='a hook asked to stop')",
    "TrainStep": "()",
    "Weighted": "(values, weights)",
    "Writer": "()",
    "averaged": "(step)",
    "bench": (
        "(recipe, *, plan=None, devices=None, precision=None, threads=None, batch_size=None, rounds=5, seconds=1.0, "
        "profile=None, **options)"
    ),
    "check": "(recipe, **options)",
    "endless": "(source, seed)",
    "evaluate": "(step, data, steps=None)",
    "export": "(step, out, *, format='keras', models=None, raw=False, which='last', recipe=None)",
    "fit": (
        "(model, x=None, y=None, batch_size=None, epochs=1, verbose='auto', callbacks=None, validation_split=0.0, "
        "validation_data=None, shuffle=True, class_weight=None, sample_weight=None, initial_epoch=0, "
        "steps_per_epoch=None, validation_steps=None, validation_batch_size=None, validation_freq=1, **options)"
    ),
    "gather": "(x)",
    "images": (
        "(name, batch_size, *, split='train', labels=False, size=None, channels=None, classes=None, holdout=0.0, "
        "drop_remainder=False, shuffle=None, masks=None)"
    ),
    "load": "(run, which='last', *, recipe=None, averaged=False)",
    "minimize": "(forward, batch, updates, *, micro_batches=1)",
    "predict": "(step, data, steps=None, *, seed=None)",
    "sample": (
        "(step, count=None, *, seed=None, out=None, data=None, draw_with=None, pixel_range=None, which='last', "
        "recipe=None, config=None)"
    ),
    "share": "(x)",
    "train": "(recipe, **options)",
}
FLAGS = {
    "train": (
        "config epochs steps steps-per-epoch eval-steps seed run-dir devices plan threads precision deterministic "
        "batch-norm restore init-from save-every log-every keep best patience max-time peer-timeout fresh "
        "allow-changes fused-kernels prefetch watch silence log"
    ),
    "check": "json",
    "bench": "plan devices precision threads batch-size rounds seconds json profile",
    "sweep": "jobs trials prune json",
    "eval": "which best recipe steps devices json data",
    "predict": "which best recipe steps devices out seed data",
    "sample": "which best recipe count seed out draw-with pixel-range devices label",
    "export": "which best recipe out format raw models",
    "show": "json sort reverse html",
    "new": "from",
}


def without_types(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def test_names_and_signatures():
    assert set(stepkit.__all__) == {*SIGNATURES, "StepkitError", "RunFailed", "Diverged", "metrics"}
    plain, near = "(extractor, *, real=None, name='{}')", "(extractor, *, k=3, real=None, name='{}')"
    assert {name: without_types(getattr(stepkit.metrics, name)) for name in stepkit.metrics.__all__} == {
        name: form.format(name.lower())
        for name, form in [("FID", plain), ("KID", plain), ("Precision", near), ("Recall", near)]
    }
    assert stepkit.Diverged.__mro__[1:4] == (stepkit.RunFailed, stepkit.StepkitError, Exception)
    assert {name: without_types(getattr(stepkit, name)) for name in SIGNATURES} == SIGNATURES


def test_the_members_of_a_step_and_of_arrays():
    def public(value):
        return " ".join(name for name in dir(value) if not name.startswith("_"))

    assert public(stepkit.TrainStep()) == "every iteration losses metrics models optimizers rng total_steps train"
    assert public(stepkit.Arrays([1], 1)) == "arrays batch_size drop_remainder shuffle"


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    listed = {each.removeprefix("no-") for each in re.findall(r"--([a-z][a-z-]*)", capsys.readouterr().out)}
    assert listed - {"help"} == set(FLAGS[command].split())


def test_commands_exit_codes_checks_and_recipes():
    assert list(COMMANDS) == list(FLAGS)
    assert (exits.DONE, exits.FAILED, exits.BAD_INPUT, exits.PAUSED, exits.INTERRUPTED) == (0, 1, 2, 75, 130)
    assert " ".join(CHECKS) == "runs resume replicas frozen learning finite evaluation retracing gpu"
    recipes = "adaptation cgan classifier cyclegan denoiser diffusion distill finetune gan text vae wgan_gp"
    assert " ".join(shipped_recipes()) == recipes


def test_the_docs_list_all_of_it():
    reference, checks = ((ROOT / "docs" / page).read_text() for page in ("reference.md", "check.md"))
    expected = [f"| `{name}" for name in stepkit.__all__] + [f"| `stepkit {command} " for command in COMMANDS]
    assert [each for each in expected if each not in reference] == []
    assert [name for name in CHECKS if f"| `{name}` |" not in checks] == []
