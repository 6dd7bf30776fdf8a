"""One draw of so many samples from a step: which method gave them, and their rows block by block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepkit.base.errors import StepkitError, listing
from stepkit.base.log import logger, with_progress
from stepkit.compat.advice import explaining_tensorflow
from stepkit.compat.global_rng import IsolatedRng
from stepkit.compat.numerics import computing_with
from stepkit.inference.prediction_files import Named
from stepkit.inference.sampling.drawing import Drawer
from stepkit.inference.sampling.request import DEFAULT_COUNT, Request
from stepkit.inference.sampling.sources import Inputs, Source, find_source
from stepkit.step.origin import origin_of
from stepkit.step.record import record_of
from stepkit.step.state.averaging import averaged_weights, averages
from stepkit.step.state.inventory import Inventory


@dataclass(frozen=True)
class Draw:
    title: str  # Of the method, as in `GAN.samples`.
    source: Source
    count: int
    is_averaged: bool

    def blocks(self) -> Iterator[tuple[int, str, np.ndarray]]:
        """Rows by their name, with the number of the first. Every block is drawn whole, and the last is cut."""
        done, rows = dict.fromkeys(self.source.trial, 0), min(map(len, self.source.trial.values()))
        for block in with_progress("sampling", self.source.blocks, self.count, rows):
            self._require_like_the_trial(block)
            for name, first in done.items():
                if first < self.count:
                    yield first, name, block[name][: self.count - first]
                    done[name] += len(block[name])
            if min(done.values()) >= self.count:
                return

    def _require_like_the_trial(self, block: Named) -> None:
        if (before := _form(self.source.trial)) != (now := _form(block)):
            raise StepkitError(
                f"{self.title} returns {before} in one call and {now} in another. Pad or cast them alike."
            )


@contextmanager
def drawing(step: Any, request: Request, inputs: Inputs | None) -> Iterator[Draw]:
    with _drawer_of(step, request.seed) as drawer, ExitStack() as cleanup:
        source = find_source(drawer, inputs, request.draw_with, cleanup)
        title, is_averaged = f"{drawer.record.name}.{source.method}", any(averages(drawer.inventory))
        if source.is_collapsed:
            logger.warning(
                f"{title} draws, but returns the same whatever it draws. Its generator may have collapsed: try an "
                "earlier checkpoint."
            )
        yield Draw(title, source, _count(request.count, source, title), is_averaged)


def first_block(step: Any, seed: int) -> Named:
    """One call of `samples()`, with which a draw of that seed begins."""
    with _drawer_of(step, seed) as drawer:
        return drawer.block(0, "samples")


@contextmanager
def _drawer_of(step: Any, given: int | None) -> Iterator[Drawer]:
    """Meanwhile the step has its averaged weights. Afterwards it is as it was."""
    inventory, origin = Inventory(record_of(step)), origin_of(step)
    seed = origin.seed if given is None else int(given)
    with (
        IsolatedRng(seed, "sample"),
        computing_with(origin.precision),
        explaining_tensorflow(),
        averaged_weights(inventory),
    ):
        yield Drawer(inventory, seed)


def _count(asked: int | None, source: Source, title: str) -> int:
    if source.draws or source.method == "predict":
        return DEFAULT_COUNT if asked is None else int(asked)
    most = min(map(len, source.trial.values()))
    if asked is not None and asked > most:
        raise StepkitError(
            f"{title} returns the same {most:,} each time, so it cannot give {asked:,}. Ask for at most {most:,}, or "
            "draw its noise from self.rng in each call. A stored run takes the new code with --recipe FILE."
        )
    return most if asked is None else int(asked)


def _form(block: Named) -> str:
    kinds = {name: "text" if rows.dtype.kind in "US" else rows.dtype.name for name, rows in block.items()}
    return listing(f"{name} as {kinds[name]}{list(rows.shape[1:])}" for name, rows in block.items())
