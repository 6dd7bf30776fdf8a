"""The data from which a stored run's `predict` draws."""

from contextlib import ExitStack, suppress
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.compat.global_rng import IsolatedRng, keeping_global_randomness, set_random_seed
from stepkit.data.batches import fingerprint
from stepkit.data.sources.nothing import NoData
from stepkit.inference.load import Loaded
from stepkit.inference.other_code import changes_between
from stepkit.inference.recipe_data import recipe_data
from stepkit.inference.sampling.sources import Inputs, batches_of


def inputs_of(loaded: Loaded) -> Inputs:
    """They count as chosen if the config's changes give another first batch, as a label's flag may."""
    recipe = loaded.recipe

    def make(config: Any) -> Any:
        with keeping_global_randomness():
            set_random_seed(loaded.seed)
            data, _ = recipe_data(recipe, "eval_data", config, needs_labels=False)
        return NoData() if data is None else data

    def first_batch(config: Any) -> str:
        with ExitStack() as cleanup, IsolatedRng(loaded.seed):
            return fingerprint(next(batches_of(make(config), loaded.step, loaded.seed, cleanup)))

    def are_chosen() -> bool:
        if changes_between(recipe.config, loaded.config):
            with suppress(StepkitError, OSError):  # `samples()` needs no data, so it may not be at hand.
                return first_batch(recipe.config) != first_batch(loaded.config)
        return False

    return Inputs(lambda: make(loaded.config), are_chosen)
