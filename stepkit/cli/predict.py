"""`stepkit predict RUN`."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.cli import exits
from stepkit.cli.stored_runs import data_of, opened, parser_for
from stepkit.store.files import replace_file, writing_to


def main(arguments: Sequence[str]) -> int:
    description = "Write what a run's step predicts, or the pictures of a step that only has samples."
    parser = parser_for("predict", description, with_data=True)
    parser.add_argument("--out", type=Path, help="default: predictions.npz, or for pictures the folder samples")
    asked, flags = parser.parse_known_args(arguments)
    with opened(asked) as loaded:
        from stepkit.tools.inference import predict

        record = loaded.trainee.record
        if record.method("predict") is not None or record.samples is None:
            part = "data" if loaded.recipe.eval_data is None else "eval_data"
            data, names = data_of(loaded, part, flags, needs_labels=False)
            outputs = predict(loaded.step, data, loaded.eval_steps if asked.steps is None else asked.steps)
            files = {asked.out or Path("predictions.npz"): _archive(outputs, names)}
        elif flags:
            raise StepkitError(f"{record.name} only has samples, which take no data. Leave out {flags[0]}.")
        else:
            files = _pictures(loaded.trainee.samples(), asked.out or Path("samples"))
    for path, content in files.items():
        with writing_to(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
        print(f"Wrote {path}")
    return exits.DONE


def _archive(outputs: Any, names: list[str]) -> bytes:
    import numpy as np

    arrays: dict[str, Any] = _by_name(outputs, "")
    # Strings as such, so that reading them needs no pickle.
    arrays = {key: np.char.decode(each.astype(bytes)) if each.dtype == object else each for key, each in arrays.items()}
    if names:
        arrays.setdefault("files", np.array(names[: len(next(iter(arrays.values())))]))
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:  # np.savez cannot take the name 'file'.
        for key, array in arrays.items():
            with file.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return archive.getvalue()


def _by_name(outputs: Any, name: str) -> dict[str, Any]:
    outputs = outputs._asdict() if hasattr(outputs, "_asdict") else outputs
    if not isinstance(outputs, Mapping | list | tuple):
        return {name or "predictions": outputs}
    items = outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)
    return {path: each for key, item in items for path, each in _by_name(item, f"{name}.{key}".lstrip(".")).items()}


def _pictures(samples: Any, out: Path) -> dict[Path, bytes]:
    from stepkit.report.grids import grids_of
    from stepkit.report.records import file_name

    grids = grids_of(samples)
    if out.suffix.lower() != ".png":
        return {out / f"{file_name(name)}.png": grid.png for name, grid in grids.items()}
    stems = {name: out.stem if len(grids) == 1 else f"{out.stem}-{file_name(name)}" for name in grids}
    return {out.with_stem(stems[name]): grid.png for name, grid in grids.items()}
