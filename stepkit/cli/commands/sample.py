"""`stepkit sample RUN`: draws new pictures or rows from a stored run's step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from tyro.conf import DisallowNone, arg

from stepkit.base.typed.limits import check_path
from stepkit.cli import exits
from stepkit.cli.stored_runs import RunFlags, opened, parse_for_run
from stepkit.inference.sampling.request import Request

_NO_HINT = arg(help_behavior_hint="")


@dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Draw samples from a run's step: a PNG for each picture, and an .npz file for other rows.

    The step is built with the flags of the recipe's config, such as --label 3.
    """

    # how many; the first 100 of 200 are the same 100 (default: 64)
    count: Annotated[DisallowNone[int | None], _NO_HINT] = None
    # of the draws (default: the run's)
    seed: Annotated[DisallowNone[int | None], _NO_HINT] = None
    # a folder, or an .npz, .npy or .csv file
    out: Annotated[str, arg(metavar="PATH")] = "samples"
    # the step's method (default: the one that draws)
    draw_with: Annotated[DisallowNone[Literal["predict", "samples"] | None], _NO_HINT] = None
    # the values of black and white (default: 0 1, -1 1 or 0 255, as the values suggest)
    pixel_range: Annotated[DisallowNone[tuple[float, float] | None], _NO_HINT, arg(metavar="LOW HIGH")] = None
    # as for train; the first of them draws
    devices: str = "auto"


def main(arguments: Sequence[str]) -> int:
    asked, flags = parse_for_run(Flags, arguments, prog="stepkit sample", never_yielded=("count", "seed"))
    request = Request(asked.count, asked.seed, asked.draw_with, asked.pixel_range)
    check_path("--out", asked.out)
    with opened(asked, flags) as loaded:
        from stepkit.inference.outputs import paths_in
        from stepkit.inference.sampling.draw import drawing
        from stepkit.inference.sampling.files import write_samples
        from stepkit.inference.sampling.stored import inputs_of

        paths = paths_in(loaded.recipe.config) + paths_in(loaded.config)
        with drawing(loaded.step, request, inputs_of(loaded)) as draw:
            written = write_samples(draw, asked.out or "samples", request.pixel_range, paths)
    for each in written:
        print(f"Wrote {each} ({draw.title}, {'averaged' if draw.is_averaged else 'raw'} weights)")
    return exits.DONE
