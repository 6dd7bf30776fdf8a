"""Runs `stepkit check` without its child processes."""

from pathlib import Path

from stepkit.checking.examine import examine, examine_resume
from stepkit.checking.verdict import results_of
from stepkit.children.setting import RecipeFile, Setting


def checked(source, config=None):
    """In this process, which saves seconds. The recipe is imported anew for the resume all the same."""
    setting = Setting(RecipeFile(source, config), {})
    *_, found = examine(setting, Path("scratch").absolute())
    if found.unbroken is not None:
        *_, found = examine_resume(setting, found)
    return results_of(found)


def findings_in(results):
    return [(each["name"], *finding.values()) for each in results for finding in each["findings"]]
