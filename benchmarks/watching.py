"""What `watch` costs: the speed of a GAN with it, against the same run without, in interleaved rounds.

Both runs have a folder, so that the histograms count. The watched one takes the plan that the other has chosen.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from racers.workloads import WORKLOADS, Workload
from verdicts import print_hardware, silently, verdict

from stepkit.children.child import Child, Report
from stepkit.store.metadata import read_metadata

TARGETS = {"conv": 0.05}
LEAST_STEPS = 128  # In a turn. Under XLA, so many hold a measured step or two.


def run_turns(report: Report, workload: Workload, options: dict[str, Any]) -> None:
    from racers import in_stepkit

    began, steps = time.perf_counter(), 0

    def lap() -> None:
        nonlocal began, steps
        if (steps := steps + workload.steps) >= LEAST_STEPS:
            report(steps / (time.perf_counter() - began))
            began, steps = time.perf_counter(), 0

    with silently():
        in_stepkit.run(workload, lap, **options)


def costs_of_watching(workload: Workload, plan: str, rounds: int) -> tuple[str, list[float]]:
    """The plan, and for each round the share by which a step takes longer."""
    with ExitStack() as stack:
        folder, children = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for watch in (False, True):
            options = {"watch": watch, "plan": plan, "run_dir": folder / str(watch)}
            children[watch] = stack.enter_context(closing(Child(run_turns, workload, options)))
            children[watch].turn()  # It compiles.
            plan = read_metadata(folder / str(watch))["plan"]
        orders = ((number % 2 == 0, number % 2 == 1) for number in range(rounds))
        speeds = [{watch: children[watch].turn() for watch in order} for order in orders]
    return plan, sorted(each[False] / each[True] - 1 for each in speeds)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TARGETS), help=f"of: {' '.join(WORKLOADS)}")
    parser.add_argument("--plan", default="auto")
    parser.add_argument("--rounds", type=int, default=11)
    asked, met = parser.parse_args(), []
    print_hardware()
    for name in asked.workloads:
        plan, costs = costs_of_watching(WORKLOADS[name], asked.plan, asked.rounds)
        cost = statistics.median(costs)
        figure = f"{name}, plan {plan}: watch adds {cost:.1%} to the time ({costs[0]:.1%} to {costs[-1]:.1%})"
        if name in TARGETS:
            met.append(verdict(figure, f"under {TARGETS[name]:.0%}", cost < TARGETS[name]))
        else:
            print(f"        {figure}")
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
