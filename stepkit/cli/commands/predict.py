"""`stepkit predict RUN`: writes what a stored run's step predicts, or its sample pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import DisallowNone, arg

from stepkit.base.errors import StepkitError
from stepkit.base.typed.limits import check_path
from stepkit.cli import exits
from stepkit.cli.stored_runs import DataFlags, config_with, data_of, opened, parse_for_run
from stepkit.inference.seeds import check_seed
from stepkit.store.places.place import Place, place_of

if TYPE_CHECKING:
    from stepkit.inference.load import Loaded

_DEFAULT_FILE = "predictions.npz"
_OUT_HELP = f"an .npz, .npy or .csv file, or a folder (default: {_DEFAULT_FILE}); for pictures, a folder or a .png"


@dataclass(frozen=True, kw_only=True)
class Flags(DataFlags):
    """Write what a run's step predicts, or the pictures of a step that only has samples.

    The flags of the recipe's config, such as --data, choose other data.
    """

    out: Annotated[str, arg(metavar="PATH", help=_OUT_HELP, help_behavior_hint="")] = ""
    # of what the step draws (default: the run's)
    seed: Annotated[DisallowNone[int | None], arg(help_behavior_hint="")] = None


def main(arguments: Sequence[str]) -> int:
    asked, flags = parse_for_run(Flags, arguments, prog="stepkit predict")
    check_seed(asked.seed)
    check_path("--out", asked.out)
    with opened(asked, flags, only_marked=True) as loaded:
        seed = None if asked.seed == loaded.seed else asked.seed
        record = loaded.runner.record
        if record.method("predict") is not None or record.samples is None:
            written = [_write_predictions(loaded, asked, flags, seed)]
        elif flags:
            raise StepkitError(
                f"{record.name} only has samples, which take no data. Leave out {flags[0]}, or use: stepkit sample"
            )
        else:
            written = list(_write_pictures(loaded, asked.out or "samples", seed))
    for path in written:
        print(f"Wrote {path}")
    return exits.DONE


def _write_predictions(loaded: "Loaded", asked: Flags, flags: Sequence[str], seed: int | None) -> Place:
    from stepkit.inference.outputs import names_folder, paths_in, require_free, staged
    from stepkit.inference.prediction_files import by_name, writer_for
    from stepkit.inference.running import predict

    typed, steps = asked.out or _DEFAULT_FILE, loaded.eval_steps if asked.steps is None else asked.steps
    out = place_of(typed) / (_DEFAULT_FILE if names_folder(typed) else "")
    write = writer_for(Path(out.name).suffix)
    inputs = paths_in(loaded.recipe.config) + paths_in(config_with(loaded, flags))
    require_free(out, inputs)  # Before the work, which may be long.
    data, names = data_of(loaded, "eval_data", flags, needs_labels=False)
    arrays = by_name(predict(loaded.step, data, steps, seed=seed))
    require_free(out, inputs)
    with staged(out) as aside:
        write(aside, arrays, names)
    return out


def _write_pictures(loaded: "Loaded", typed: str, seed: int | None) -> Iterator[Place]:
    from stepkit.inference.outputs import paths_in, require_free, staged
    from stepkit.inference.sampling.draw import first_block

    pictures = _pictures(loaded.runner.samples() if seed is None else first_block(loaded.step, seed), typed)
    for path in pictures:
        require_free(path, paths_in(loaded.recipe.config))
    for path, png in pictures.items():
        with staged(path) as aside:
            aside.write_bytes(png)
        yield path


def _pictures(samples: Any, typed: str) -> dict[Place, bytes]:
    from stepkit.inference.outputs import is_file_type, names_folder
    from stepkit.report.grids import grids_of
    from stepkit.report.records import file_name

    out, grids = place_of(typed), grids_of(samples)
    file = Path(out.name)
    suffix = "" if names_folder(typed) else file.suffix.lower()
    if suffix == ".png":
        stems = {name: file.stem if len(grids) == 1 else f"{file.stem}-{file_name(name)}" for name in grids}
        return {out.parent / (stems[name] + file.suffix): grid.png for name, grid in grids.items()}
    if is_file_type(suffix):
        raise StepkitError(f"Pictures cannot be written as {suffix}. End --out with .png, or for a folder with /.")
    return {out / f"{file_name(name)}.png": grid.png for name, grid in grids.items()}
