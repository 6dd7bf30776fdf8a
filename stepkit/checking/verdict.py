"""Runs the checks in child processes, and sums up what they found."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.checking.examine import Examination, examine, examine_resume
from stepkit.checking.findings import CHECKS, fault
from stepkit.children.child import Child, ChildFailed, Report
from stepkit.children.setting import Setting
from stepkit.distribute import devices

_CUT_SHORT = "Another fault keeps this check from running. Mend that, and check again."


def run_checks(setting: Setting, tell: Callable[[str], None]) -> list[dict[str, Any]]:
    """One after the other, since two readers of one data set may not fit in memory, or would share a cache file."""
    with tempfile.TemporaryDirectory(prefix="stepkit-check-") as scratch:
        found = _follow(Child(_work, examine, setting, Path(scratch)), Examination(), "runs", tell)
        if found.refusal is not None:
            raise StepkitError(found.refusal)
        if found.unbroken is not None and "runs" in found.done:
            found.now("resuming in a new process")
            found = _follow(Child(_work, examine_resume, setting, found, from_scratch=True), found, "resume", tell)
    return results_of(found)


def results_of(found: Examination) -> list[dict[str, Any]]:
    """A result for each check. What a run only warns of is left out where a check calls it a fault."""
    faults = {each.message for each in found.findings if each.severity == "fault"}
    distinct = dict.fromkeys(found.findings)
    findings = [each for each in distinct if each.severity == "fault" or each.message not in faults]
    results = []
    for name, title in CHECKS.items():
        own = sorted((each for each in findings if each.check == name), key=lambda each: each.severity)
        status = own[0].severity if own else "ok" if name in found.done else "skipped"
        listed = [{"severity": each.severity, "message": each.message} for each in own]
        results.append({"name": name, "title": title, "status": status, "findings": listed})
        if status == "skipped":
            results[-1]["reason"] = found.idle.get(name, _CUT_SHORT)
    return results


def _follow(child: Child, found: Examination, check: str, tell: Callable[[str], None]) -> Examination:
    with closing(child):
        try:
            tell(found.doing)
            while (later := child.turn()) is not None:
                found = later
                tell(found.doing)
        except ChildFailed as error:
            found.findings.append(fault(check, f"The process failed while {found.doing}. {error}"))
    return found


def _work(report: Report, examiner: Callable[..., Iterator[Examination]], setting: Setting, given: Any) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # A GPU may be busy with a run.
    devices.start("cpu:2", setting.options.get("threads"))  # Before the recipe's import can start TensorFlow.
    for found in examiner(setting, given):
        report(found)
    report(None)
