"""`stepkit new NAME --from RECIPE`."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from stepkit.base.errors import StepkitError, listing, suggestion
from stepkit.cli import exits
from stepkit.tools.recipe_files import shipped_recipes


def main(arguments: Sequence[str]) -> int:
    shipped = shipped_recipes()
    parser = argparse.ArgumentParser(prog="stepkit new", description="Copy a shipped recipe, to make it your own.")
    parser.add_argument("name", metavar="NAME", help="the new file; .py is added")
    parser.add_argument("--from", dest="origin", default="gan", metavar="RECIPE", help=f"one of: {listing(shipped)}")
    asked = parser.parse_args(arguments)
    if asked.origin not in shipped:
        near = suggestion(asked.origin, shipped)
        raise StepkitError(f"There is no shipped recipe '{asked.origin}'.{near} Give one of: {listing(shipped)}.")
    target = Path(asked.name.removesuffix(".py") + ".py").expanduser()
    if target.name == ".py":
        raise StepkitError(f"'{asked.name}' names no file. Give a name such as my_{asked.origin}.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(shipped[asked.origin].read_bytes())
    except OSError as error:
        cause = "it already exists" if target.exists() else error.strerror
        raise StepkitError(f"{target} was not written: {cause}. Choose another name.") from None
    print(f"Wrote {target}. Train it with: stepkit train {shlex.quote(str(target))}")
    return exits.DONE
