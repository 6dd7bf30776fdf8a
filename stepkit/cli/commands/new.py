"""`stepkit new NAME --from RECIPE`: copies a recipe to start one's own from."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from stepkit.base.errors import StepkitError, listing, suggestion
from stepkit.base.recipe_files import shipped_recipes
from stepkit.base.typed.limits import check_path_length
from stepkit.cli import exits
from stepkit.cli.parsing import parse_all


@dataclass(frozen=True)
class Flags:
    """Copy a shipped recipe, to make it your own."""

    # the new file; .py is added
    name: Annotated[Positional[str], arg(metavar="NAME")]
    from_: Annotated[str, arg(name="from", metavar="RECIPE", help=f"one of: {listing(shipped_recipes())}")] = "gan"


def main(arguments: Sequence[str]) -> int:
    asked, shipped = parse_all(Flags, arguments, prog="stepkit new", abbreviated=True), shipped_recipes()
    if asked.from_ not in shipped:
        near = suggestion(asked.from_, shipped)
        raise StepkitError(f"There is no shipped recipe '{asked.from_}'.{near} Give one of: {listing(shipped)}.")
    target = Path(asked.name.removesuffix(".py") + ".py").expanduser()
    check_path_length("NAME", target)
    if target.name == ".py":
        raise StepkitError(f"'{asked.name}' names no file. Give a name such as my_{asked.from_}.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(shipped[asked.from_].read_bytes())
    except OSError as error:
        cause = "it already exists" if target.exists() else error.strerror
        raise StepkitError(f"{target} was not written: {cause}. Choose another name.") from None
    print(f"Wrote {target}. Train it with: stepkit train {shlex.quote(str(target))}")
    return exits.DONE
