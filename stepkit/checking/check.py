"""`check`, for Python and for the command."""

from pathlib import Path
from typing import Any

from stepkit.base.options import override
from stepkit.base.recipe import Recipe
from stepkit.checking.report import CheckReport
from stepkit.checking.verdict import run_checks
from stepkit.children.request import Request, request_for
from stepkit.children.setting import Setting
from stepkit.report.status import telling


def check(recipe: Recipe | str | Path, **options: Any) -> CheckReport:
    """Looks for silent faults in a recipe's step, as `stepkit check` does: on the CPU, in child processes.

    Args:
        recipe: A `Recipe`, the path of a recipe's file, or the name of a shipped recipe. A `Recipe` is copied to the
            children, with the classes, functions and data that it refers to.
        **options: Any field of `Options`, or else of the recipe's config, such as `batch_size`.

    Returns:
        A dict of what `--json` prints: `recipe`, `ok` and `checks`, which are also attributes. It prints and displays
        as a line for each check. A fault makes `ok` false, and raises nothing.

    Raises:
        StepkitError: An option is wrong, the recipe cannot be made, or it refers to something that cannot be copied.

    Example:
        >>> report = stepkit.check(stepkit.Recipe(Line, data))
        >>> report.ok, report.checks[0]["status"]
        (True, 'ok')
    """
    return check_request(request_for("check", recipe, options))


def check_request(request: Request) -> CheckReport:
    threads = override(request.recipe.options, **request.options).threads
    with telling(refreshes_per_second=4) as tell, request.source() as source:
        results = run_checks(Setting(source, {**request.options, "threads": threads, "devices": "cpu"}), tell)
    return CheckReport(recipe=request.name, ok=all(each["status"] != "fault" for each in results), checks=results)
