"""`stepkit.load`."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.recipe import Recipe, make_part
from stepkit.base.selection import parse_selection
from stepkit.data.specs import decode_spec
from stepkit.data.stream import Stream
from stepkit.driver.changes import source_digest
from stepkit.driver.progress import Progress
from stepkit.driver.restoring import build_and_restore
from stepkit.driver.trainee import Trainee
from stepkit.plans.task import Setup
from stepkit.step.inventory import Inventory
from stepkit.step.randomness import OwnRandomness
from stepkit.step.record import record_of
from stepkit.step.train_step import Provisions, providing
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.config import with_recorded
from stepkit.store.folder import RECIPE_COPY, is_run, read_facts
from stepkit.store.restore import Restore
from stepkit.store.shelf import Shelf, find_checkpoint, read_whole
from stepkit.tools.recipe_files import import_recipe


def load(run: str | Path, which: Literal["last", "best"] = "last", *, recipe: Recipe | None = None) -> Any:
    """The step of a run, or of one checkpoint folder, with all its state. It needs no data.

    It imports the run's recipe, and so runs its code, unless `recipe` is given, as it must be for a run
    that was started from Python. It builds in the current scope, and leaves the global seeds alone.
    """
    where, checkpoint = _choose(Path(run).expanduser(), which)
    run_dir = where.resolve().parents[1]
    facts = read_facts(run_dir) if is_run(run_dir) else {}
    seed = facts.get("options", {}).get("seed", 0)
    with OwnRandomness(seed, "load"):
        recipe = recipe or _recipe_of(run_dir, facts, run)
        recipe = dataclasses.replace(recipe, config=with_recorded(recipe.config, facts.get("config")))
        progress = Progress.from_json(checkpoint.progress)
        trainee = _trainee(recipe, progress, seed)
        restore = Restore(
            checkpoint,
            trainee.inventory,
            parse_selection("all"),
            where=str(where),
            continues_run=True,
            needs_same_parts=True,
        )
        epoch = max(1, progress.epochs + (progress.epoch_steps > 0))
        build_and_restore(trainee, restore, epoch, epoch_has_begun=True)
    return trainee.record.step


def _choose(path: Path, which: str) -> tuple[Path, Checkpoint]:
    if which not in ("last", "best"):
        raise StepkitError(f"which is {which!r}. Give 'last' or 'best', or the folder of one checkpoint as the run.")
    where, checkpoint = find_checkpoint(path)
    if which == "last":
        return where, checkpoint
    if (iteration := checkpoint.progress["best_iteration"]) is None:
        raise StepkitError(f"{path} has no best checkpoint. Train with best set, as in min:val_loss, or load 'last'.")
    best = Shelf(where.parent).folder_of(iteration)
    if not best.exists():
        raise StepkitError(f"The best checkpoint, {best}, is no longer there. Load 'last', or another by its folder.")
    return best, checkpoint if best == where else read_whole(best)


def _recipe_of(run_dir: Path, facts: dict[str, Any], asked: str | Path) -> Recipe:
    if not facts.get("recipe") or not (run_dir / RECIPE_COPY).is_file():
        raise StepkitError(f"{asked} holds no recipe file, as when it was started from Python. Pass recipe= to load.")
    original = Path(facts["recipe"]["path"])
    # The original can find files beside it, but only the copy is sure to be the code that trained.
    if original.is_file() and source_digest(original) == facts["recipe"]["sha256"]:
        return import_recipe(original)
    return import_recipe(run_dir / RECIPE_COPY, siblings=original.parent)


def _trainee(recipe: Recipe, progress: Progress, seed: int) -> Trainee:
    with providing(Provisions(progress.total_steps)):
        record = record_of(make_part(recipe, "step"))
    setup = Setup(Inventory(record), tf.distribute.get_strategy(), seed, syncs_batch_norm=False)
    no_data = Stream([], seed, for_training=False)  # Never opened: the plans trace from the saved specs.
    evaluates = record.evaluate is not None and "evaluate" in progress.specs
    trainee = Trainee(setup, "graph", no_data, no_data if evaluates else None)
    for plan in trainee.plans:
        plan.specs.known = list(map(decode_spec, progress.specs[plan.task.name]))
    return trainee
