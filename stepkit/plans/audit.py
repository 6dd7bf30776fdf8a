"""Looks through a traced step for what no checkpoint can hold."""

import re

from stepkit.base.errors import listing
from stepkit.base.notices import notices
from stepkit.plans.task import Task
from stepkit.plans.traced import TracedStep
from stepkit.step.inventory import replica_parts

_STATEFUL_RANDOM_OP = re.compile(
    r"Random(?!Dataset|IndexShuffle).*|(Parameterized)?TruncatedNormal|Multinomial|.*CandidateSampler|SampleDistortedBoundingBox.*"
)


def audit(task: Task, traced: TracedStep) -> None:
    if not task.setup.is_saved:
        return
    where = f"{task.record.name}.{task.name}"
    ops = traced.op_types
    if random_ops := set(filter(_STATEFUL_RANDOM_OP.fullmatch, ops)):
        notices.warning(
            f"{where} draws from raw tf.random ops ({listing(random_ops)}), whose state cannot be saved, so a "
            "resumed run will not be exact. Draw from self.rng, or from a tf.random.Generator kept on the step."
        )
    if any(op.startswith(("LookupTableInsert", "LookupTableRemove")) for op in ops):
        notices.warning(f"{where} changes a tf.lookup table, which no checkpoint holds. Keep that state in variables.")
    listed = [*task.setup.inventory.distinct_variables(), task.seeder.fallback_state]
    saved = {id(each) for variable in listed for each in (variable, *replica_parts(variable))}
    if unsaved := {each.name for each in traced.variables.values() if id(each) not in saved}:
        notices.warning(
            f"{where} uses variables that the step does not hold ({listing(sorted(unsaved)[:3])}), so no "
            "checkpoint has them. If they change, keep them, or their model, in an attribute of the step."
        )
