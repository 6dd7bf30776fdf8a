"""Finds and imports a recipe's file."""

import importlib.machinery
import importlib.util
import itertools
import re
import sys
from pathlib import Path
from types import CodeType

from stepkit.base.errors import StepkitError, kind_of, listing, suggestion
from stepkit.base.recipe import Recipe
from stepkit.base.typed.limits import check_path_length


def shipped_recipes() -> dict[str, Path]:
    # A wheel holds them inside the package, and a checkout beside it.
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def find_recipe(name: str) -> Path:
    """A file, or else a shipped recipe."""
    path, shipped = Path(name).expanduser(), shipped_recipes()
    if path.is_file():
        return path
    if name in shipped:
        return shipped[name]
    nearby = [*path.parent.glob("*.py"), *Path().glob("*.py"), *Path().glob("recipes/*.py")]
    near = suggestion(name, [*shipped, *map(str, nearby)]) or suggestion(path.stem, shipped)
    raise StepkitError(
        f"There is no recipe '{name}'.{near} Give the path of a Python file, or a shipped recipe: {listing(shipped)}."
    )


def import_named_recipe(name: str) -> Recipe:
    check_path_length("The recipe", name)
    return import_recipe(find_recipe(name))


def import_recipe(path: Path, siblings: Path | None = None) -> Recipe:
    """Runs the file, which can import those beside it, or those in `siblings`."""
    path = path.resolve()
    if (folder := str(siblings or path.parent)) not in sys.path:
        sys.path.insert(0, folder)
    # Not under its own name, which may be that of a library: text.py, random.py.
    stem = "recipe_" + re.sub(r"\W", "_", path.stem)
    name = next(each for count in itertools.count() if (each := f"{stem}{count or ''}") not in sys.modules)
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(_compiled(path), vars(module))
    recipe = vars(module).get("recipe")
    if isinstance(recipe, Recipe):
        return recipe
    others = [key for key, value in vars(module).items() if isinstance(value, Recipe)]
    if others:
        raise StepkitError(f"{path} calls its recipe '{others[0]}'. Name it 'recipe'.")
    cause = "has no value named 'recipe'" if recipe is None else f"sets 'recipe' to {kind_of(recipe)}"
    raise StepkitError(f"{path} {cause}. End the file with: recipe = stepkit.Recipe(step=..., data=...)")


def _compiled(path: Path) -> CodeType:
    """From the source, since cached bytecode misses an edit within the same second."""
    source = path.read_bytes()
    if b"\0" in source:
        raise StepkitError(f"{path} is not Python source, or was saved as UTF-16. Save it as UTF-8.")
    return compile(source, str(path), "exec", dont_inherit=True)
